"""This module defines rotary position embeddings (RoPE), and their scalings for long contexts."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Rotary:
  """These settings define RoPE. For long contexts, the frequencies are divided by `factor`."""

  theta: float = 10_000.0
  factor: float | tuple[float, ...] = 1.0  # YaRN and LongRoPE have one for each frequency.
  # Llama 3's scaling, as (original context, low, high). It scales the frequencies with fewer than
  # `low` periods in the original context, keeps those with over `high`, and interpolates between.
  ramp: tuple[int, float, float] | None = None
  amplitude: float = 1.0  # It multiplies the cosines and sines.
  fraction: float = 1.0  # This leading share of a head rotates.
  # Under M-RoPE, so many of the frequencies in turn follow a token's time, row and column.
  sections: tuple[int, ...] = ()

  def frequencies(self, head_dim: int) -> np.ndarray:
    """This returns the frequencies in radians per position, as [rotated features / 2] float32."""
    size = int(head_dim * self.fraction)
    base = self.theta ** -(np.arange(0, size, 2) / size)
    kept = np.zeros_like(base)
    if self.ramp is not None:
      context, low, high = self.ramp
      kept = np.clip((context * base / (2 * np.pi) - low) / (high - low), 0, 1)
    return (base * (kept + (1 - kept) / np.array(self.factor))).astype(np.float32)


NO_ROTATION = Rotary(factor=np.inf)


def yarn_factors(
  theta: float, size: int, factor: float, context: int, periods: tuple[float, float], rounds: bool
) -> tuple[float, ...]:
  """This returns YaRN's divisor for each frequency of `size` features (Peng et al. 2023).

  A frequency with more than `periods[0]` periods in the original `context` is kept, and one with
  fewer than `periods[1]` is divided by `factor`. Between them, the mix is linear in its index.
  """
  first, last = size / 2 * np.log(context / (2 * np.pi * np.array(periods))) / np.log(theta)
  if rounds:
    first, last = np.floor(first), np.ceil(last)
  first, last = max(first, 0), min(last, size - 1)
  scaled = np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)
  return tuple((1 / (1 - scaled + scaled / factor)).tolist())
