"""Advantage estimators: functions from `Experience` to `Credit`."""

import dataclasses
import functools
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
  boundary: jax.Array  # [E, L] bool, true on the last token of each episode in a block.
  values: jax.Array | None = None  # [E, L] float32, before each token; None without a critic.
  process_rewards: jax.Array | None = None  # [E, L] float32, a PRM's; 0 without one.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Credit:
  advantages: jax.Array  # [E, L] float32
  value_targets: jax.Array | None = None  # [E, L] float32, needed to train the critic.


Estimator = Callable[[Experience], Credit]


def _centred(returns: jax.Array, group: jax.Array) -> tuple[jax.Array, jax.Array]:
  """R_i - mean_g [E], and which episodes share a group [E, E]."""
  chex.assert_equal_shape([returns, group])
  peers = group[:, None] == group
  # Differences first: a rounded mean of equal numbers need not equal them.
  return jnp.where(peers, returns[:, None] - returns, 0).sum(-1) / peers.sum(-1), peers


def group_normalized(returns: jax.Array, group: jax.Array) -> jax.Array:
  """A_i = (R_i - mean_g) / (std_g + 1e-6), with Bessel's correction. [E], [E] -> [E].

  GRPO (Shao et al. 2024). A tied group gets exactly 0, and so does a group of one, where verl
  gives the raw reward.
  """
  centred, peers = _centred(returns, group)
  variance = jnp.where(peers, centred**2, 0).sum(-1) / jnp.maximum(peers.sum(-1) - 1, 1)
  return centred / (jnp.sqrt(variance) + 1e-6)


def leave_one_out(returns: jax.Array, group: jax.Array) -> jax.Array:
  """A_i = R_i - mean_{j != i} R_j (RLOO, Ahmadian et al. 2024), or 0 if alone. [E], [E] -> [E]."""
  centred, peers = _centred(returns, group)
  return centred * peers.sum(-1) / jnp.maximum(peers.sum(-1) - 1, 1)


def discounted_advantages(
  rewards: jax.Array, values: jax.Array, mask: jax.Array, gamma: jax.Array | float, lam: float
) -> jax.Array:
  """GAE (Schulman et al. 2016) for one episode, [L] each. Time passes only on masked-in tokens.

  A_t = r_t + gamma_t V_{t+1} - V_t + gamma_t lam A_{t+1}. V and A are 0 past the last token, also
  when a budget cut the episode short.
  """
  chex.assert_rank([rewards, values, mask], 1)

  def step(later: jax.Array, now: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    (next_value, next_advantage), (reward, value, acted, gamma) = later, now
    advantage = reward + gamma * next_value - value + gamma * lam * next_advantage
    return jnp.where(acted, jnp.stack([value, advantage]), later), jnp.where(acted, advantage, 0)

  inputs = rewards, values, mask, jnp.broadcast_to(gamma, mask.shape)
  return jax.lax.scan(step, jnp.zeros(2), inputs, reverse=True)[1]


def whiten(x: jax.Array, mask: jax.Array) -> jax.Array:
  """Zero mean and unit variance over all masked-in entries; 0 elsewhere."""
  count = mask.sum()
  centred = jnp.where(mask, x - jnp.where(mask, x, 0).sum() / jnp.maximum(count, 1), 0)
  return centred * jax.lax.rsqrt((centred**2).sum() / jnp.maximum(count - 1, 1) + 1e-8)


def turn_sums(experience: Experience, x: jax.Array) -> jax.Array:
  """[E, L] by token -> [E, L] by turn."""
  mask, rows = experience.mask, jnp.arange(len(x))[:, None]
  masked = jnp.where(mask, x, 0).astype(jnp.float32)
  return jnp.zeros(mask.shape).at[rows, experience.turn].add(masked)


def over_tokens(experience: Experience, x: jax.Array) -> jax.Array:
  """[E, L] by turn -> [E, L], in which each token has its turn's."""
  return jnp.where(experience.mask, jnp.take_along_axis(x, experience.turn, axis=1), 0)


@jax.jit
def grpo(experience: Experience) -> Credit:
  advantages = group_normalized(experience.returns, experience.group)
  return Credit(jnp.where(experience.mask, advantages[:, None], 0))


@jax.jit
def rloo(experience: Experience) -> Credit:
  advantages = leave_one_out(experience.returns, experience.group)
  return Credit(jnp.where(experience.mask, advantages[:, None], 0))


_batched_gae = jax.vmap(discounted_advantages, (0, 0, 0, 0, None))


@jax.jit
def gae(experience: Experience, gamma: float, lam: float, boundary_gamma: float = 1.0) -> Credit:
  """Whitened advantages for the policy, and A + V before whitening for the critic."""
  values, mask = experience.values, experience.mask
  assert values is not None
  discounts = gamma * jnp.where(experience.boundary, boundary_gamma, 1)
  advantages = _batched_gae(experience.rewards, values, mask, discounts, lam)
  return Credit(whiten(advantages, mask), jnp.where(mask, advantages + values, 0))


@jax.jit
def turn_gae(
  experience: Experience, gamma: float, lam: float, boundary_gamma: float = 1.0
) -> Credit:
  """GAE in which a turn is one step, valued before its first token (ERA, Chen et al. 2025).

  A turn's tokens share its advantage, and its value target too, where ERA trains only the first.
  """
  values, mask, turn = experience.values, experience.mask, experience.turn
  assert values is not None

  by_turn, by_token = (functools.partial(f, experience) for f in (turn_sums, over_tokens))
  starts = by_turn(jnp.where(jnp.diff(turn, prepend=-1) != 0, values, 0))
  discounts = gamma * jnp.where(by_turn(experience.boundary) > 0, boundary_gamma, 1)
  advantages = _batched_gae(by_turn(experience.rewards), starts, by_turn(mask) > 0, discounts, lam)
  return Credit(whiten(by_token(advantages), mask), by_token(advantages + starts))
