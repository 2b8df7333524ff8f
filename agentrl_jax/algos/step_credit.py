"""This module combines a PRM's step rewards with any advantage estimator.

When the PRM's weight is 0, each combination equals that estimator.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.algos.experience import AdvantageEstimate, Estimator, Experience, compiled
from agentrl_jax.algos.turns import over_tokens, turn_sums

# The number is the PRM's weight.
StepCredit = Callable[[Estimator, float, Experience], AdvantageEstimate]

# Step rewards that differ by less are rounding errors, as when an implicit PRM equals the policy.
_NOISE = 1e-5


def _group_mean(x: jax.Array, counted: jax.Array, group: jax.Array) -> jax.Array:
  """This averages the `counted` entries of each episode's group, [E, L] -> [E, 1]."""
  peers = group[:, None] == group
  total, count = (jnp.where(peers, y.sum(-1), 0).sum(-1) for y in (x * counted, counted))
  return (total / jnp.maximum(count, 1))[:, None]


def _standard_scores(steps: jax.Array, counted: jax.Array, group: jax.Array) -> jax.Array:
  """This returns z-scores within groups, with Bessel's correction. Arrays are [E, L] by turn."""
  centred = jnp.where(counted, steps - _group_mean(steps, counted, group), 0)
  count = jnp.where(group[:, None] == group, counted.sum(-1), 0).sum(-1, keepdims=True)
  spread = jnp.sqrt(_group_mean(centred**2, counted, group) * count / jnp.maximum(count - 1, 1))
  return jnp.where(spread > _NOISE, centred / (spread + 1e-6), 0)


def _suffix_sums(x: jax.Array) -> jax.Array:
  return jax.lax.cumsum(x, axis=1, reverse=True)


def _added(step_advantages: Callable[[Experience], jax.Array]) -> StepCredit:
  """This decorator adds a function's step advantages, weighted, to those of any estimator."""

  def combined(estimator: Estimator, weight: float, experience: Experience) -> AdvantageEstimate:
    outcome = estimator(experience)
    advantages = np.asarray(outcome.advantages) + weight * np.asarray(step_advantages(experience))
    return dataclasses.replace(outcome, advantages=advantages)

  return combined


@_added
@compiled
def direct(experience: Experience) -> jax.Array:
  """This uses each turn's reward as its advantage, A_t = r_t (PAV, Setlur et al. 2024).

  It suits a PRM whose rewards are advantages already.
  """
  return over_tokens(experience, turn_sums(experience, experience.process_rewards))


@_added
@compiled
def normalized(experience: Experience) -> jax.Array:
  """This standardizes each turn's reward among all the group's turns (OPRL, Liu et al. 2025).

  A_t = z(r_t).
  """
  steps, taken = (turn_sums(experience, x) for x in (experience.process_rewards, experience.mask))
  return over_tokens(experience, _standard_scores(steps, taken > 0, experience.group))


@_added
@compiled
def accumulated(experience: Experience) -> jax.Array:
  """This sums the standardized rewards from each turn onward (IGPO, Wang et al. 2025).

  A_t = sum_{k >= t} z(r_k). The last turn gets no step reward, and so has only its outcome.
  """
  steps, taken = (turn_sums(experience, x) for x in (experience.process_rewards, experience.mask))
  has_next = _suffix_sums((taken > 0).astype(jnp.int32)) > 1
  return over_tokens(experience, _suffix_sums(_standard_scores(steps, has_next, experience.group)))


@_added
@compiled
def accumulated_by_episode(experience: Experience) -> jax.Array:
  """This sums the standardized rewards from each turn onward (AgentEvolver, Zhai et al. 2025).

  A_t = sum_{k >= t} z(r_k). In the group's mean and deviation, each episode has the same weight.
  """
  steps, taken = (turn_sums(experience, x) for x in (experience.process_rewards, experience.mask))
  weights = (taken > 0) / jnp.maximum((taken > 0).sum(-1, keepdims=True), 1)
  centred = jnp.where(taken > 0, steps - _group_mean(steps, weights, experience.group), 0)
  spread = jnp.sqrt(_group_mean(centred**2, weights, experience.group))
  scores = jnp.where(spread > _NOISE, centred / (spread + 1e-6), 0)
  return over_tokens(experience, _suffix_sums(scores))


@_added
@compiled
def token_returns(experience: Experience) -> jax.Array:
  """This sums the token rewards to come, less a leave-one-out baseline (PRIME, Cui et al. 2025).

  A_k = sum_{j >= k} (G r_j - sum_i mean r^i) / (G - 1), in a group of G episodes. As in the paper's
  code, r is first divided by the batch's largest suffix sum. A group of one has no baseline.
  """
  mask, rewards = experience.mask, experience.process_rewards
  largest = jnp.abs(_suffix_sums(rewards)).max(initial=0)
  rewards = jnp.where(largest > _NOISE, rewards / (largest + 1e-6), 0)
  peers = experience.group[:, None] == experience.group
  means = jnp.where(peers, rewards.sum(-1) / jnp.maximum(mask.sum(-1), 1), 0).sum(-1, keepdims=True)
  size = peers.sum(-1, keepdims=True)
  left_out = jnp.where(size > 1, (size * rewards - means) / jnp.maximum(size - 1, 1), rewards)
  return _suffix_sums(left_out * mask) * mask


@compiled
def _mixed(experience: Experience, outcome: float, process: float) -> Experience:
  steps = process * experience.process_rewards
  rewards, returns = outcome * experience.rewards, outcome * experience.returns
  return dataclasses.replace(experience, rewards=rewards + steps, returns=returns + steps.sum(-1))


def reward(estimator: Estimator, weight: float, experience: Experience) -> AdvantageEstimate:
  """This adds the weighted step rewards to the environment's, and estimates from the sum."""
  return estimator(_mixed(experience, 1.0, weight))


def blend(estimator: Estimator, weight: float, experience: Experience) -> AdvantageEstimate:
  """This estimates from a mixture of the two rewards, in which `weight` is the PRM's share."""
  return estimator(_mixed(experience, 1 - weight, weight))
