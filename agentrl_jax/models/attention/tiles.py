"""What the Pallas kernels share: a tile's arithmetic, and the sizes that suit each device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.models.attention.softmax import MASKED

Ref = Any  # A block of an array, inside a kernel.
LOG2_E = math.log2(math.e)  # Scores are kept in base 2, whose exponential is one instruction.


class Tiling(NamedTuple):
  own: int  # Tokens that a program computes results for,
  other: int  # and that it visits at a time.
  warps: int = 4
  stages: int = 2

  def for_triton(self) -> Any:
    from jax.experimental.pallas import triton  # Later versions of JAX may lack it.

    return triton.CompilerParams(num_warps=self.warps, num_stages=self.stages)


class Tilings(NamedTuple):
  forward: Tiling
  query_gradient: Tiling
  key_gradient: Tiling
  cached: Tiling


HOPPER = Tilings(
  Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3), Tiling(64, 64, 4, 3)
)


def tilings(platform: str, q: jax.Array) -> Tilings:
  if platform == "tpu":
    return Tilings(*[Tiling(256, 256)] * 4)
  if platform == "gpu" and q.shape[-1] * q.dtype.itemsize > 256:  # For shared memory's sake.
    return Tilings(*[Tiling(32, 16)] * 4)
  if platform == "gpu" and getattr(jax.devices()[0], "compute_capability", "") == "9.0":
    return HOPPER
  return Tilings(*[Tiling(64, 32)] * 4)


def product(a: jax.Array, b: jax.Array, *, transposed: bool = False) -> jax.Array:
  """a @ b, or a @ b.T"""
  axes = (((1,), (int(transposed),)), ((), ()))
  return jax.lax.dot_general(a.astype(b.dtype), b, axes, preferred_element_type=jnp.float32)


def scores(rows: jax.Array, columns: jax.Array, visible: jax.Array | None) -> jax.Array:
  """[R, D] and [C, D] -> [R, C], in base 2."""
  scaled = product(rows, columns, transposed=True) * LOG2_E
  return scaled if visible is None else jnp.where(visible, scaled, MASKED)


def no_sums(queries: jax.Array) -> Sequence[jax.Array]:
  column = (len(queries), 1)
  return jnp.full(column, MASKED, jnp.float32), jnp.zeros(column), jnp.zeros(queries.shape)


def added(sums: Sequence[jax.Array], scores: jax.Array, values: jax.Array) -> Sequence[jax.Array]:
  """`softmax.Softmax.add`, in base 2 and in the operations that a kernel has."""
  old_peak, total, weighted = sums
  peak = jnp.maximum(old_peak, scores.max(1, keepdims=True))
  weights, decay = jnp.exp2(scores - peak), jnp.exp2(old_peak - peak)
  total = total * decay + weights.sum(1, keepdims=True)
  return peak, total, weighted * decay + product(weights, values)
