"""This module chooses the sizes, the mesh and the tolerances of the checks, by platform."""

import dataclasses
import math
from typing import NamedTuple

import jax

from agentrl_jax.doctor.synthetic import SMALL, Shape
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.shapes import SHAPES


class Finding(NamedTuple):
  """A finding is what one check measured. `holds` is None if the check could not apply."""

  holds: bool | None
  text: str
  figures: dict[str, float | str]


@dataclasses.dataclass(frozen=True)
class Sizes:
  """These sizes are large enough to span several blocks, chunks and pages in every kernel."""

  model: Architecture  # Speed is measured on it. The checks take its first two layers.
  dtype: str  # The short run and the measurement of speed compute in this.
  episodes: Shape
  row_tokens: int  # A packed row has this many tokens,
  head_tokens: int  # and the head gets this many at once,
  vocab_size: int  # with this vocabulary.
  mesh: tuple[int, int, int] = (1, 1, 1)  # data, fsdp, tensor


_CPU = Sizes(
  dataclasses.replace(SMALL, layers=2), "float32", Shape(2, 4, 300, 4, 32, 100), 2048, 768, 16_384
)
# A quarter of Qwen3-0.6B's layers and vocabulary has the same mix of operations, and fits in 16 GB.
_QUARTER = dataclasses.replace(
  SHAPES["Qwen/Qwen3-0.6B"], layers=7, vocab_size=37_888, token_count=37_800
)
_ACCELERATOR = Sizes(_QUARTER, "bfloat16", Shape(2, 8, 640, 14, 128, 128), 8192, 2048, 151_936)


def for_devices() -> Sizes:
  """This returns the platform's sizes, on a mesh that takes every device."""
  sizes, count = _CPU if jax.default_backend() == "cpu" else _ACCELERATOR, jax.device_count()
  tensor = 1 if count % 4 else 2
  fsdp = math.gcd(count // tensor, 8)
  return dataclasses.replace(sizes, mesh=(count // tensor // fsdp, fsdp, tensor))


def within(what: str, error: float, dtype: str, exact: float, rounded: float) -> Finding:
  """This compares an error with its limit. An error that is not a number fails.

  The limit is `exact` for float32 on a CPU. It is `rounded` for bfloat16 and on an accelerator,
  where JAX rounds the operands of float32 products too.
  """
  limit = exact if dtype == "float32" and jax.default_backend() == "cpu" else rounded
  figures: dict[str, float | str] = {"error": float(error), "limit": limit}
  return Finding(bool(error <= limit), f"{what} {error:.1e}, limit {limit:.0e}", figures)
