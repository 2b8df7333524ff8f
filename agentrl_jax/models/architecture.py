"""The shape of a decoder."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Rotary:
  """Rotary frequencies, optionally slowed by `factor` for long contexts."""

  theta: float = 10_000.0
  factor: float = 1.0
  # Llama 3 slows only waves that turn under `low` times in the original context, leaves those
  # that turn over `high` times, and blends between. Holds (original context, low, high).
  ramp: tuple[int, float, float] | None = None

  def frequencies(self, head_dim: int) -> np.ndarray:
    """[head_dim / 2] float32, in radians per position."""
    base = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
    kept = np.zeros_like(base)
    if self.ramp is not None:
      context, low, high = self.ramp
      kept = np.clip((context * base / (2 * np.pi) - low) / (high - low), 0, 1)
    return (base * (kept + (1 - kept) / self.factor)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Architecture:
  vocab_size: int  # Rows of the embedding.
  token_count: int  # Ids that the tokenizer knows. Any rows past these are never predicted.
  layers: int
  width: int
  heads: int
  kv_heads: int
  head_dim: int
  mlp_width: int
  rotary: Rotary = Rotary()
  norm_eps: float = 1e-5
  tied_embeddings: bool = True
  # The rest are the ways in which other families differ from Llama.
  query_key_value_bias: bool = False
  query_key_norms: bool = False
  output_norms: bool = False  # On what attention and the MLP add to the residual stream.
  norm_offset: float = 0.0  # Added to each norm's weight.
  scaled_embedding: bool = False  # By the square root of the width.
  activation: str = "silu"  # Or "gelu", in its tanh form.
  score_size: float | None = None  # Scores are divided by its root, and by default head_dim's.
  window: int = 0  # Positions that a local layer sees, its own included.
  local_layers: tuple[int, ...] = ()
  local_rotary: Rotary | None = None  # If local layers have their own.
