"""Advantage estimators: functions from `Experience` to `Credit`."""

import dataclasses
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experience:
  mask: jax.Array  # [E, L] bool, true on the policy's tokens.
  rewards: jax.Array  # [E, L] float32; a turn's reward is on its last token.
  returns: jax.Array  # [E] float32, each episode's total reward.
  group: jax.Array  # [E] int32, equal for the episodes of one group.
  turn: jax.Array  # [E, L] int32, counted from 0.
  values: jax.Array | None = None  # [E, L] float32, before each token; None without a critic.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Credit:
  advantages: jax.Array  # [E, L] float32
  value_targets: jax.Array | None = None  # [E, L] float32, needed to train the critic.


Estimator = Callable[[Experience], Credit]


def group_normalized(returns: jax.Array, group: jax.Array) -> jax.Array:
  """A_i = (R_i - mean_g) / (std_g + 1e-6), with Bessel's correction. [E], [E] -> [E].

  GRPO (Shao et al. 2024). A tied group gets exactly 0, and so does a group of one, where verl
  gives the raw reward.
  """
  chex.assert_equal_shape([returns, group])
  peers = group[:, None] == group
  size = peers.sum(-1)
  # Differences first: a rounded mean of equal numbers need not equal them.
  centred = jnp.where(peers, returns[:, None] - returns, 0).sum(-1) / size
  variance = jnp.where(peers, centred**2, 0).sum(-1) / jnp.maximum(size - 1, 1)
  return centred / (jnp.sqrt(variance) + 1e-6)


def discounted_advantages(
  rewards: jax.Array, values: jax.Array, mask: jax.Array, gamma: float, lam: float
) -> jax.Array:
  """GAE (Schulman et al. 2016) for one episode, [L] each. Time passes only on masked-in tokens.

  A_t = r_t + gamma V_{t+1} - V_t + gamma lam A_{t+1}. V and A are 0 past the last token, also
  when a budget cut the episode short.
  """
  chex.assert_rank([rewards, values, mask], 1)

  def step(later: jax.Array, now: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    (next_value, next_advantage), (reward, value, acted) = later, now
    advantage = reward + gamma * next_value - value + gamma * lam * next_advantage
    return jnp.where(acted, jnp.stack([value, advantage]), later), jnp.where(acted, advantage, 0)

  return jax.lax.scan(step, jnp.zeros(2), (rewards, values, mask), reverse=True)[1]


def whiten(x: jax.Array, mask: jax.Array) -> jax.Array:
  """Zero mean and unit variance over all masked-in entries; 0 elsewhere."""
  count = mask.sum()
  centred = jnp.where(mask, x - jnp.where(mask, x, 0).sum() / jnp.maximum(count, 1), 0)
  return centred * jax.lax.rsqrt((centred**2).sum() / jnp.maximum(count - 1, 1) + 1e-8)


@jax.jit
def grpo(experience: Experience) -> Credit:
  advantages = group_normalized(experience.returns, experience.group)
  return Credit(jnp.where(experience.mask, advantages[:, None], 0))


@jax.jit
def gae(experience: Experience, gamma: float, lam: float) -> Credit:
  """Whitened advantages for the policy, and A + V before whitening for the critic."""
  rewards, values, mask = experience.rewards, experience.values, experience.mask
  assert values is not None
  advantages = jax.vmap(discounted_advantages, (0, 0, 0, None, None))(
    rewards, values, mask, gamma, lam
  )
  return Credit(whiten(advantages, mask), jnp.where(mask, advantages + values, 0))
