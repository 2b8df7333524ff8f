"""Tree attention as FlashAttention-2 (Dao 2023) in Pallas: Mosaic on a TPU, Triton on a GPU.

A row is N blocks of K tokens. A program owns one block of one query head, and loops over just the
blocks that it shares a visible pair with. On a CPU the kernels are interpreted, for testing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pallas_tpu

from agentrl_jax.models.attention.softmax import MASKED, NO_WINDOW

Ref = Any  # A block of an array, inside a kernel.
_BLOCK = {"tpu": 256, "gpu": 64, "cpu": 64}


class _Mask(NamedTuple):
  """[B, N, K] each. A key is visible from its own index until `end`, and before `horizon`."""

  position: jax.Array
  end: jax.Array
  horizon: jax.Array

  def visits(self, *, by_key: bool) -> tuple[jax.Array, jax.Array]:
    """For each block, the blocks that it meets first in [B, N*N], and how many in [B, N]."""
    rows, blocks, size = self.end.shape
    first = size * jnp.arange(blocks)[:, None]
    meets = (first.T <= first) & (first < self.end.max(-1)[:, None, :])  # [B, query N, key N]
    meets &= self.position.min(-1)[..., None] < self.horizon.max(-1)[:, None, :]
    meets = meets.mT if by_key else meets
    return jnp.argsort(~meets, axis=-1).reshape(rows, -1), meets.sum(-1)


def attend(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  positions: jax.Array,
  subtree_end: jax.Array,
  window: jax.Array | None,
  platform: str,
) -> jax.Array:
  (rows, length), size = positions.shape, _BLOCK[platform]
  padded = length + -length % size

  def blocked(array: jax.Array) -> jax.Array:
    """[B, T, ..., D] -> [B, heads, N, K, D]"""
    array = array.reshape(rows, length, -1, array.shape[-1]).swapaxes(1, 2)
    array = jnp.pad(array, ((0, 0), (0, 0), (0, padded - length), (0, 0)))
    return array.reshape(rows, -1, padded // size, size, array.shape[-1])

  position, end = (jnp.pad(x, ((0, 0), (0, padded - length))) for x in (positions, subtree_end))
  end = jnp.maximum(end, jnp.arange(padded) + 1)  # Padding sees itself.
  horizon = position + (NO_WINDOW if window is None else window)
  mask = _Mask(*(x.reshape(rows, -1, size) for x in (position, end, horizon)))
  out = _attention(platform, blocked(q), blocked(k), blocked(v), mask)
  return out.reshape(rows, -1, padded, q.shape[-1])[:, :, :length].swapaxes(1, 2).reshape(q.shape)


def _product(a: jax.Array, b: jax.Array, *, transposed: bool = False) -> jax.Array:
  """a @ b, or a @ b.T"""
  axes = (((1,), (int(transposed),)), ((), ()))
  return jax.lax.dot_general(a.astype(b.dtype), b, axes, preferred_element_type=jnp.float32)


def _indices(block: jax.Array, size: int, axis: int) -> jax.Array:
  return block * size + jax.lax.broadcasted_iota(jnp.int32, (size, size), axis)


def _visible(
  query: jax.Array, key: jax.Array, position: jax.Array, end: jax.Array, horizon: jax.Array
) -> jax.Array:
  return (key <= query) & (query < end) & (position < horizon)


def _sweep(order: Ref, counts: Ref, visit: Callable[..., Any], start: Any) -> Any:
  """Folds visit(own block, other block, carry) over the blocks that this program's meets."""
  row, own = pl.program_id(0), pl.program_id(2)

  def step(index: jax.Array, carry: Any) -> Any:
    return visit(own, order[row, own * counts.shape[1] + index], carry)

  return jax.lax.fori_loop(0, counts[row, own], step, start)


def _forward_kernel(*refs: Ref) -> None:
  order, counts, q, position, k, v, end, horizon, out, log_total = refs
  size, queries, position = q.shape[0], q[...], position[...]

  def visit(own: jax.Array, n: jax.Array, carry: Sequence[jax.Array]) -> Sequence[jax.Array]:
    old_peak, total, weighted = carry
    visible = _visible(_indices(own, size, 0), _indices(n, size, 1), position, end[n], horizon[n])
    scores = jnp.where(visible, _product(queries, k[n], transposed=True), MASKED)
    peak = jnp.maximum(old_peak, scores.max(1, keepdims=True))
    weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
    total = total * decay + weights.sum(1, keepdims=True)
    return peak, total, weighted * decay + _product(weights, v[n])

  start = jnp.full((size, 1), MASKED, jnp.float32), jnp.zeros((size, 1)), jnp.zeros(q.shape)
  peak, total, weighted = _sweep(order, counts, visit, start)
  out[...] = (weighted / total).astype(out.dtype)
  log_total[...] = peak + jnp.log(total)


def _query_gradient_kernel(*refs: Ref) -> None:
  order, counts, *own_refs, k, v, end, horizon, dq = refs
  q, position, d_out, log_total, mean = (ref[...] for ref in own_refs)

  def visit(own: jax.Array, n: jax.Array, total: jax.Array) -> jax.Array:
    query, key = _indices(own, len(q), 0), _indices(n, len(q), 1)
    visible, keys = _visible(query, key, position, end[n], horizon[n]), k[n]
    weights = jnp.exp(jnp.where(visible, _product(q, keys, transposed=True), MASKED) - log_total)
    return total + _product(weights * (_product(d_out, v[n], transposed=True) - mean), keys)

  dq[...] = _sweep(order, counts, visit, jnp.zeros(q.shape)).astype(dq.dtype)


def _key_gradient_kernel(*refs: Ref) -> None:
  """Here keys run down and queries across."""
  order, counts, *own_refs, q, position, d_out, log_total, mean, dk, dv = refs
  k, v, end, horizon = (ref[...] for ref in own_refs)

  def visit(own: jax.Array, n: jax.Array, totals: Sequence[jax.Array]) -> Sequence[jax.Array]:
    query, key = _indices(n, len(k), 1), _indices(own, len(k), 0)
    visible, queries, d_outs = _visible(query, key, position[n], end, horizon), q[n], d_out[n]
    scores = jnp.where(visible, _product(k, queries, transposed=True), MASKED)
    weights = jnp.exp(scores - log_total[n])
    d_scores = weights * (_product(v, d_outs, transposed=True) - mean[n])
    return totals[0] + _product(d_scores, queries), totals[1] + _product(weights, d_outs)

  totals = _sweep(order, counts, visit, (jnp.zeros(k.shape), jnp.zeros(v.shape)))
  dk[...], dv[...] = totals


def _launch(
  platform: str,
  kernel: Callable[..., None],
  visits: Sequence[jax.Array],
  own: Sequence[jax.Array],
  others: Sequence[jax.Array],
  outputs: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
  """A program gets its block of `own` and of `outputs`, and every block of `others`.

  Arrays are [B, heads, N, K, D], or one number a token, [B, heads, N, K] or [B, N, K]. Those
  arrive as a column if they are the program's own and as rows if not, so that they broadcast.
  """
  rows, heads, blocks = outputs[0].shape[:3]

  def shaped(array: jax.Array, new_axis: int) -> jax.Array:
    array = array[:, None] if array.ndim == 3 else array
    return jnp.expand_dims(array, new_axis) if array.ndim == 4 else array

  def spec(shape: Sequence[int], *, whole: bool) -> pl.BlockSpec:
    group = heads // shape[1]
    return pl.BlockSpec(
      (None, None, blocks if whole else None, *shape[3:]),
      lambda b, h, n: (b, jax.lax.div(h, group), 0 if whole else n, 0, 0),
    )

  own, others = [shaped(x, 4) for x in own], [shaped(x, 3) for x in others]
  scalars = pl.BlockSpec()
  settings: Any = None
  if platform == "tpu":
    scalars = pl.BlockSpec(memory_space=pallas_tpu.SMEM)
    resident = sum(x.size // (rows * x.shape[1]) * x.dtype.itemsize for x in others)
    settings = pallas_tpu.CompilerParams(vmem_limit_bytes=3 * resident + (8 << 20))
  elif platform == "gpu":
    from jax.experimental.pallas import triton  # Later versions of JAX may lack it.

    settings = triton.CompilerParams(num_warps=4, num_stages=2)
  return pl.pallas_call(
    kernel,
    out_shape=outputs,
    grid=(rows, heads, blocks),
    in_specs=[
      *(scalars for _ in visits),
      *(spec(x.shape, whole=False) for x in own),
      *(spec(x.shape, whole=True) for x in others),
    ],
    out_specs=[spec(x.shape, whole=False) for x in outputs],
    compiler_params=settings,
    interpret=platform == "cpu",
    name=f"tree_attention{kernel.__name__}",
  )(*visits, *own, *others)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(platform: str, q: jax.Array, k: jax.Array, v: jax.Array, mask: _Mask) -> jax.Array:
  return _forward(platform, q, k, v, mask)[0]


_Saved = tuple[jax.Array, jax.Array, jax.Array, _Mask, jax.Array, jax.Array]


def _forward(
  platform: str, q: jax.Array, k: jax.Array, v: jax.Array, mask: _Mask
) -> tuple[jax.Array, _Saved]:
  outputs = [jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((*q.shape[:4], 1), "f4")]
  keys, visits = (k, v, mask.end, mask.horizon), mask.visits(by_key=False)
  out, log_total = _launch(platform, _forward_kernel, visits, (q, mask.position), keys, outputs)
  out, log_total = (checkpoint_name(x, "attention") for x in (out, log_total[..., 0]))
  return out, (q, k, v, mask, out, log_total)


def _backward(platform: str, saved: _Saved, d_out: jax.Array) -> tuple[jax.Array | None, ...]:
  q, k, v, mask, out, log_total = saved
  queries = q, mask.position, d_out, log_total, (d_out.astype(jnp.float32) * out).sum(-1)
  keys, launch = (k, v, mask.end, mask.horizon), functools.partial(_launch, platform)
  like_q, per_head = (jax.ShapeDtypeStruct(q.shape, dtype) for dtype in (q.dtype, jnp.float32))
  [dq] = launch(_query_gradient_kernel, mask.visits(by_key=False), queries, keys, [like_q])
  grads = launch(_key_gradient_kernel, mask.visits(by_key=True), keys, queries, [per_head] * 2)
  dk, dv = (x.reshape(*k.shape[:2], -1, *k.shape[2:]).sum(2).astype(k.dtype) for x in grads)
  return dq, dk, dv, None


_attention.defvjp(_forward, _backward)
