"""Attention over a packed tree and over a KV cache. Both visit keys a block at a time.

Shapes: B rows, T tokens, H key-value heads, G query heads for each, D head size, N blocks of
K tokens. Queries arrive as [B, T, H, G, D], already scaled; keys and values as [B, T, H, D].
"""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

BLOCK = 64  # Packed rows and caches are multiples of this.
_MASKED = -1e30
_barrier = jax.lax.optimization_barrier
_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Softmax(NamedTuple):
  """A softmax-weighted sum that takes its keys in blocks (Milakov and Gimelshein 2018)."""

  peak: jax.Array  # [..., queries, 1] the largest score so far.
  total: jax.Array  # [..., queries, 1] the sum of exp(score - peak).
  weighted: jax.Array  # [..., queries, D]

  @classmethod
  def start(cls, queries: jax.Array) -> "_Softmax":
    zeros = jnp.zeros((*queries.shape[:-1], 1))
    return cls(zeros + _MASKED, zeros, jnp.zeros(queries.shape))

  def add(self, scores: jax.Array, values: jax.Array) -> "_Softmax":
    peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
    weights, decay = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
    weighted = _einsum("...qk,...kd->...qd", weights.astype(values.dtype), values)
    total = self.total * decay + weights.sum(-1, keepdims=True)
    return _Softmax(peak, total, self.weighted * decay + weighted)


def _scores(queries: jax.Array, keys: jax.Array, visible: jax.Array) -> jax.Array:
  """[..., H, G*Q, D], [..., H, K, D] and [..., Q, K] -> [..., H, G*Q, K]."""
  visible = jnp.tile(visible, (queries.shape[-2] // visible.shape[-2], 1))
  if queries.shape[-2] <= 8:  # When decoding, the keys are the larger operand: see products.py.
    scores = _barrier(_einsum("...kd,...dq->...kq", keys, _barrier(queries.mT))).mT
  else:
    scores = _einsum("...qd,...kd->...qk", queries, keys)
  return jnp.where(visible[..., None, :, :], scores, _MASKED)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
  keys: jax.Array  # [layers, B, H, capacity, D]
  values: jax.Array  # [layers, B, H, capacity, D]

  def attend(
    self, layer: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array
  ) -> tuple[jax.Array, Self]:
    """Writes at `positions` [B, T], then attends. Position -1 is padding and is not written."""
    rows, length, heads, groups, size = q.shape
    slots = jnp.where(positions < 0, self.keys.shape[3], positions)[..., None]
    index = (layer, jnp.arange(rows)[:, None, None], jnp.arange(heads), slots)
    keys = self.keys.at[index].set(k, mode="drop")
    values = self.values.at[index].set(v, mode="drop")
    q = q.transpose(0, 2, 3, 1, 4).reshape(rows, heads, groups * length, size)

    def visit(block: jax.Array, softmax: _Softmax) -> _Softmax:
      start, shape = (layer, 0, 0, block * BLOCK, 0), (1, rows, heads, BLOCK, size)
      k, v = (jax.lax.dynamic_slice(array, start, shape)[0] for array in (keys, values))
      visible = block * BLOCK + jnp.arange(BLOCK) <= positions[..., None]
      return softmax.add(_scores(q, k, visible), v)

    blocks = jnp.maximum(positions.max(), 0) // BLOCK + 1  # Unused capacity costs nothing.
    softmax = jax.lax.fori_loop(0, blocks, visit, _Softmax.start(q))
    out = (softmax.weighted / softmax.total).reshape(rows, heads, groups, length, size)
    return out.transpose(0, 3, 1, 2, 4), dataclasses.replace(self, keys=keys, values=values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TreeMask:
  """Trees in depth-first order: token j sees token i when i <= j < subtree_end[i]."""

  subtree_end: jax.Array  # [B, T] int32

  def attend(
    self, layer: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array
  ) -> tuple[jax.Array, Self]:
    rows, length, heads, groups, size = q.shape
    block = math.gcd(length, BLOCK if size > 32 else BLOCK // 2)
    blocked = (rows, length // block, block)
    q = q.reshape(*blocked, heads, groups, size).transpose(0, 1, 3, 4, 2, 5)
    k, v = (x.reshape(*blocked, heads, size).swapaxes(2, 3) for x in (k, v))
    out = _tree_attention(
      q.reshape(*q.shape[:3], -1, size), k, v, self.subtree_end.reshape(blocked)
    )
    out = out.reshape(q.shape).transpose(0, 1, 4, 2, 3, 5)
    return out.reshape(rows, length, heads, groups, size), self


class _Visits:
  """Pairs each query block with one key block a round, and skips those that it cannot see."""

  def __init__(self, ends: jax.Array) -> None:
    _, blocks, size = ends.shape
    self._ends, self._index = ends, jnp.arange(blocks * size).reshape(blocks, size)
    first = self._index[:, :1]
    seen = (first.T <= first) & (first < ends.max(-1)[:, None, :])  # [B, query N, key N]
    self._order = jnp.argsort(~seen, axis=-1)
    self.rounds = seen.sum(-1).max()

  def take(self, array: jax.Array, round_: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, blocks: row[blocks])(array, self._order[..., round_])

  def add_to(self, array: jax.Array, round_: jax.Array, update: jax.Array) -> jax.Array:
    add = jax.vmap(lambda row, blocks, new: row.at[blocks].add(new))
    return add(array, self._order[..., round_], update)

  def scores(self, q: jax.Array, k: jax.Array, round_: jax.Array) -> jax.Array:
    key = self._index[self._order[..., round_]][:, :, None, :]
    end, query = self.take(self._ends, round_)[:, :, None, :], self._index[..., None]
    return _scores(q, self.take(k, round_), (key <= query) & (query < end))


@jax.custom_vjp
def _tree_attention(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array) -> jax.Array:
  """q [B, N, H, G*K, D], k and v [B, N, H, K, D], ends [B, N, K] -> float32, shaped like q."""
  return _forward(q, k, v, ends)[0]


def _forward(
  q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
  visits = _Visits(ends)

  def visit(round_: jax.Array, softmax: _Softmax) -> _Softmax:
    return softmax.add(visits.scores(q, k, round_), visits.take(v, round_))

  softmax = jax.lax.fori_loop(0, visits.rounds, visit, _Softmax.start(q))
  out = checkpoint_name(softmax.weighted / softmax.total, "attention")
  log_total = checkpoint_name(softmax.peak + jnp.log(softmax.total), "attention")
  return out, (q, k, v, ends, out, log_total)


def _backward(saved: tuple[jax.Array, ...], d_out: jax.Array) -> tuple[jax.Array | None, ...]:
  """Recomputes the weights, as FlashAttention does, so memory stays linear in the row."""
  q, k, v, ends, out, log_total = saved
  visits = _Visits(ends)
  mean = (d_out * out).sum(-1, keepdims=True)
  d_out = d_out.astype(v.dtype)
  # dk and dv are summed transposed, so that no product in the loop transposes its left operand.
  q_t, d_out_t = _barrier((q.mT, d_out.mT))

  def visit(round_: jax.Array, grads: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    dq, dk, dv = grads
    weights = jnp.exp(visits.scores(q, k, round_) - log_total)
    d_weights = _einsum("...qd,...kd->...qk", d_out, visits.take(v, round_))
    d_scores = (weights * (d_weights - mean)).astype(q.dtype)
    return (
      dq + _einsum("...qk,...kd->...qd", d_scores, visits.take(k, round_)),
      visits.add_to(dk, round_, _einsum("...dq,...qk->...dk", q_t, d_scores)),
      visits.add_to(dv, round_, _einsum("...dq,...qk->...dk", d_out_t, weights.astype(v.dtype))),
    )

  zeros = tuple(jnp.zeros(x.shape) for x in (q, k.mT, v.mT))
  dq, dk, dv = jax.lax.fori_loop(0, visits.rounds, visit, zeros)
  return (*(grad.astype(q.dtype) for grad in (dq, dk.mT, dv.mT)), None)


_tree_attention.defvjp(_forward, _backward)
