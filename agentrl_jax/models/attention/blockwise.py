"""Tree attention in plain XLA, for any device.

In depth-first order, a block of Q queries sees only itself and its first token's ancestors. So each
of a row's N blocks gathers just those keys, K a round, and time follows the longest episode.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from agentrl_jax.models.attention.softmax import Softmax, einsum, masked_scores


class Plan(NamedTuple):
  keys: jax.Array  # [rounds or more, B, N, K] indices into the row, the visible ones first.
  rounds: jax.Array  # []


def plan(subtree_end: jax.Array, head_dim: int) -> Plan:
  """The same for every layer. `subtree_end` is [B, T]."""
  rows, length = subtree_end.shape
  queries, keys = (64, 128) if head_dim > 32 else (32, 32)
  queries = math.gcd(length, queries)
  first = jnp.arange(0, length, queries)[:, None]
  seen = (jnp.arange(length) < first + queries) & (first < subtree_end[:, None, :])  # [B, N, T]
  order = jnp.argsort(~seen, axis=-1)
  order = jnp.pad(order, ((0, 0), (0, 0), (0, -length % keys)), constant_values=length)
  order = order.reshape(rows, len(first), -1, keys).transpose(2, 0, 1, 3)
  return Plan(order, -(-seen.sum(-1).max() // keys))


class _Mask(NamedTuple):
  plan: Plan
  positions: jax.Array  # [B, T]
  subtree_end: jax.Array  # [B, T]
  window: jax.Array | None

  def take(self, array: jax.Array, round_: jax.Array) -> jax.Array:
    """[B, T, ...] -> [B, N, K, ...]"""
    return jax.vmap(lambda row, keys: row.at[keys].get(mode="clip"))(array, self.plan.keys[round_])

  def heads(self, array: jax.Array, round_: jax.Array) -> jax.Array:
    """[B, T, H, D] -> [B, N, H, K, D]"""
    return self.take(array, round_).swapaxes(2, 3)

  def add_to(self, array: jax.Array, round_: jax.Array, update: jax.Array) -> jax.Array:
    """Adds [B, N, H, D, K] to [B, T, H, D]."""
    add = jax.vmap(lambda row, keys, new: row.at[keys].add(new, mode="drop"))
    return add(array, self.plan.keys[round_], update.transpose(0, 1, 4, 2, 3))

  def visible(self, round_: jax.Array) -> jax.Array:
    """[B, N, Q, K]"""
    key = self.plan.keys[round_][:, :, None, :]
    query = jnp.arange(self.positions.shape[1]).reshape(key.shape[1], -1, 1)
    visible = (key <= query) & (query < self.take(self.subtree_end, round_)[:, :, None, :])
    if self.window is not None:
      horizon = self.take(self.positions, round_)[:, :, None, :] + self.window
      visible &= self.positions.reshape(-1, *query.shape) < horizon
    return visible


def attend(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  positions: jax.Array,
  subtree_end: jax.Array,
  window: jax.Array | None,
  planned: Plan,
) -> jax.Array:
  rows, _, heads, groups, size = q.shape
  blocked = q.reshape(rows, planned.keys.shape[2], -1, heads, groups, size)
  blocked = blocked.transpose(0, 1, 3, 4, 2, 5)
  mask = _Mask(planned, positions, subtree_end, window)
  out = _attention(blocked.reshape(*blocked.shape[:3], -1, size), k, v, mask)
  return out.reshape(blocked.shape).transpose(0, 1, 4, 2, 3, 5).reshape(q.shape)


@jax.custom_vjp
def _attention(q: jax.Array, k: jax.Array, v: jax.Array, mask: _Mask) -> jax.Array:
  """q [B, N, H, G*Q, D], k and v [B, T, H, D] -> shaped like q."""
  return _forward(q, k, v, mask)[0]


_Saved = tuple[jax.Array, jax.Array, jax.Array, _Mask, jax.Array, jax.Array]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: _Mask) -> tuple[jax.Array, _Saved]:
  def visit(round_: jax.Array, softmax: Softmax) -> Softmax:
    scores = masked_scores(q, mask.heads(k, round_), mask.visible(round_))
    return softmax.add(scores, mask.heads(v, round_))

  softmax = jax.lax.fori_loop(0, mask.plan.rounds, visit, Softmax.start(q))
  out = checkpoint_name((softmax.weighted / softmax.total).astype(q.dtype), "attention")
  log_total = checkpoint_name((softmax.peak + jnp.log(softmax.total))[..., 0], "attention")
  return out, (q, k, v, mask, out, log_total)


def _backward(saved: _Saved, d_out: jax.Array) -> tuple[jax.Array | None, ...]:
  """Recomputes the weights, as FlashAttention does."""
  q, k, v, mask, out, log_total = saved
  mean = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
  # dk and dv are made transposed, so that no product in the loop transposes its left operand.
  q_t, d_out_t = jax.lax.optimization_barrier((q.mT, d_out.mT))

  def visit(round_: jax.Array, grads: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    (dq, dk, dv), keys = grads, mask.heads(k, round_)
    weights = jnp.exp(masked_scores(q, keys, mask.visible(round_)) - log_total[..., None])
    d_weights = einsum("...qd,...kd->...qk", d_out, mask.heads(v, round_))
    d_scores = (weights * (d_weights - mean)).astype(q.dtype)
    return (
      dq + einsum("...qk,...kd->...qd", d_scores, keys),
      mask.add_to(dk, round_, einsum("...dq,...qk->...dk", q_t, d_scores)),
      mask.add_to(dv, round_, einsum("...dq,...qk->...dk", d_out_t, weights.astype(v.dtype))),
    )

  grads = jax.lax.fori_loop(
    0, mask.plan.rounds, visit, tuple(jnp.zeros(x.shape) for x in saved[:3])
  )
  return (*(grad.astype(q.dtype) for grad in grads), None)


_attention.defvjp(_forward, _backward)
