"""Centring and scaling, within groups or over a batch. Equal values give exactly 0."""

import chex
import jax
import jax.numpy as jnp

EPSILON = 1e-6


def _peers(group: jax.Array, counts: jax.Array | int = 1) -> jax.Array:
  """[E, E] how often episode j counts in the statistics of episode i."""
  return (group[:, None] == group) * counts


def group_centred(returns: jax.Array, group: jax.Array, counts: jax.Array | int = 1) -> jax.Array:
  """R_i - mean_g. [E] each."""
  chex.assert_equal_shape([returns, group])
  peers = _peers(group, counts)
  # Differences first: a rounded mean of equal numbers need not equal them.
  return (peers * (returns[:, None] - returns)).sum(-1) / jnp.maximum(peers.sum(-1), 1)


def group_normalized(
  returns: jax.Array, group: jax.Array, counts: jax.Array | int = 1, ddof: int = 1
) -> jax.Array:
  """(R_i - mean_g) / (std_g + 1e-6). [E] each.

  A group of one gets 0, where verl gives the raw reward.
  """
  centred, peers = group_centred(returns, group, counts), _peers(group, counts)
  variance = (peers * centred**2).sum(-1) / jnp.maximum(peers.sum(-1) - ddof, 1)
  return centred / (jnp.sqrt(variance) + EPSILON)


def leave_one_out(returns: jax.Array, group: jax.Array) -> jax.Array:
  """R_i - mean_{j != i} R_j, or 0 if alone. [E] each."""
  size = _peers(group).sum(-1)
  return group_centred(returns, group) * size / jnp.maximum(size - 1, 1)


def cluster_normalized(x: jax.Array, cluster: jax.Array, counted: jax.Array) -> jax.Array:
  """`group_normalized` for too many entries to pair up. [N] each, with clusters below N."""

  def total(y: jax.Array) -> jax.Array:
    return jax.ops.segment_sum(jnp.where(counted, y, 0), cluster, len(x))[cluster]

  highest = jax.ops.segment_max(jnp.where(counted, x, -jnp.inf), cluster, len(x))[cluster]
  shifted, size = jnp.where(counted, x - highest, 0), total(jnp.ones_like(x))
  centred = jnp.where(counted, shifted - total(shifted) / jnp.maximum(size, 1), 0)
  return centred / (jnp.sqrt(total(centred**2) / jnp.maximum(size - 1, 1)) + EPSILON)


def _batch_centred(x: jax.Array, mask: jax.Array) -> jax.Array:
  return jnp.where(mask, x - jnp.where(mask, x, 0).sum() / jnp.maximum(mask.sum(), 1), 0)


def batch_variance(x: jax.Array, mask: jax.Array, ddof: int = 1) -> jax.Array:
  return (_batch_centred(x, mask) ** 2).sum() / jnp.maximum(mask.sum() - ddof, 1)


def whiten(x: jax.Array, mask: jax.Array) -> jax.Array:
  """Zero mean and unit variance over all masked-in entries; 0 elsewhere."""
  return _batch_centred(x, mask) * jax.lax.rsqrt(batch_variance(x, mask) + 1e-8)
