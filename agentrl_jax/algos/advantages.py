"""This module holds the advantage estimators that need no critic.

In the formulas R is an episode's return, Z is `group_normalized`, mean_g is a mean over the group
and std_B is a standard deviation over the batch.
"""

import jax
import jax.numpy as jnp

from agentrl_jax.algos import normalization
from agentrl_jax.algos.critics import discounted_returns
from agentrl_jax.algos.experience import AdvantageEstimate, Experience, compiled
from agentrl_jax.algos.normalization import EPSILON, group_centred, group_normalized, whiten
from agentrl_jax.algos.turns import over_tokens, turn_starts, turn_sums


def _to_tokens(experience: Experience, x: jax.Array) -> jax.Array:
  """This copies each episode's value to its tokens, [E] -> [E, L]."""
  return jnp.where(experience.mask, x[:, None], 0)


def _per_episode(experience: Experience, advantages: jax.Array) -> AdvantageEstimate:
  """This returns an estimate in which every token has its episode's advantage, from [E]."""
  return AdvantageEstimate(_to_tokens(experience, advantages))


def _z(experience: Experience, by_turn: bool) -> jax.Array:
  """This returns Z(R), [E].

  With `by_turn`, an episode counts in the statistics once for each of its turns.
  """
  counts = jnp.where(by_turn, turn_starts(experience).sum(-1), 1)
  return group_normalized(experience.returns, experience.group, counts)


@compiled
def grpo(experience: Experience, by_turn: bool = False) -> AdvantageEstimate:
  """GRPO standardizes each return within its group (Shao et al. 2024).

  A = Z(R). With `by_turn`, an episode counts in the statistics once for each of its turns.
  """
  return _per_episode(experience, _z(experience, by_turn))


@compiled
def dr_grpo(experience: Experience) -> AdvantageEstimate:
  """Dr. GRPO subtracts the group's mean return, and does not rescale (Liu et al. 2025).

  A = R - mean_g.
  """
  return _per_episode(experience, group_centred(experience.returns, experience.group))


@compiled
def rloo(experience: Experience) -> AdvantageEstimate:
  """RLOO subtracts the mean return of the group's other episodes (Ahmadian et al. 2024).

  A_i = R_i - mean_{j != i} R_j.
  """
  return _per_episode(experience, normalization.leave_one_out(experience.returns, experience.group))


@compiled
def reinforce(experience: Experience) -> AdvantageEstimate:
  """REINFORCE uses the return itself, A = R, with no baseline (Williams 1992)."""
  return _per_episode(experience, experience.returns)


@compiled
def immediate(experience: Experience) -> AdvantageEstimate:
  """This uses each turn's own reward as its advantage, A_t = r_t, for when a critic has paid it."""
  return AdvantageEstimate(over_tokens(experience, turn_sums(experience, experience.rewards)))


@compiled
def none(experience: Experience) -> AdvantageEstimate:
  """This gives A = 0, so that all the learning signal comes from a teacher or a PRM."""
  return AdvantageEstimate(jnp.zeros(experience.mask.shape))


@compiled
def reinforce_pp(experience: Experience, gamma: float = 1.0) -> AdvantageEstimate:
  """REINFORCE++ whitens each token's discounted return over the batch (Hu 2025).

  The return runs on across observations, which do not interrupt it.
  """
  mask = experience.mask
  return AdvantageEstimate(whiten(discounted_returns(experience.rewards, mask, gamma), mask))


@compiled
def reinforce_pp_baseline(experience: Experience) -> AdvantageEstimate:
  """This subtracts the group's mean return, and whitens over the batch's tokens (Hu 2025).

  A = whiten(R - mean_g).
  """
  centred = group_centred(experience.returns, experience.group)
  return AdvantageEstimate(whiten(_to_tokens(experience, centred), experience.mask))


@compiled
def lite_ppo(experience: Experience) -> AdvantageEstimate:
  """Lite PPO centres returns within the group, and scales them over the batch (Liu et al. 2025).

  A = (R - mean_g) / std_B(R).
  """
  returns = experience.returns
  spread = jnp.sqrt(normalization.batch_variance(returns, experience.mask.any(-1))) + EPSILON
  return _per_episode(experience, group_centred(returns, experience.group) / spread)


@compiled
def bn_gspo(experience: Experience) -> AdvantageEstimate:
  """BN-GSPO standardizes returns within the group, then over the batch (SenseNova-MARS 2025).

  A = Z(R) / std_B(Z(R)), where std_B has ddof 0. The batch's mean is 0 already.
  """
  scores = _z(experience, False)
  spread = jnp.sqrt(normalization.batch_variance(scores, experience.mask.any(-1), ddof=0)) + 1e-9
  return _per_episode(experience, scores / spread)


@compiled
def dgrpo(experience: Experience) -> AdvantageEstimate:
  """DGRPO weights GRPO's advantage by the task's difficulty (VITAL, Zhang et al. 2025).

  A = (1 - mean_g / 2) Z(R), so a hard task counts up to twice as much as an easy one. This is the
  weight in the paper's code, for rewards from 0 to 1.
  """
  means = experience.returns - group_centred(experience.returns, experience.group)
  return _per_episode(experience, (1 - jnp.clip(means, 0, 1) / 2) * _z(experience, False))


@compiled
def stratified(
  experience: Experience, alpha: float, by_tool_calls: bool = True
) -> AdvantageEstimate:
  """Stratified GRPO compares an episode with those that made as many calls (Zhu et al. 2025).

  A = alpha SAN + (1 - alpha) Z(R). SAN is Z, with ddof 0, among the group's episodes that have as
  many tool calls, or as many turns if `by_tool_calls` is false.
  """
  key = jnp.where(by_tool_calls, experience.tool_calls, turn_starts(experience).sum(-1))
  strata = experience.group * (key.max() + 1) + key
  within = group_normalized(experience.returns, strata, ddof=0)
  return _per_episode(experience, alpha * within + (1 - alpha) * _z(experience, False))


@compiled
def gigpo(
  experience: Experience, gamma: float, omega: float, by_turn: bool = False
) -> AdvantageEstimate:
  """GiGPO adds a turn-level advantage to GRPO's (Feng et al. 2025).

  A = Z(R) + omega Z(Q), where Q is a turn's discounted return. The second Z is taken among all of a
  group's turns that start from the same observation.
  """
  rewards, taken = (turn_sums(experience, x) for x in (experience.rewards, experience.mask))
  turn_returns = over_tokens(experience, discounted_returns(rewards, taken > 0, gamma))
  flat = (x.ravel() for x in (turn_returns, experience.state, turn_starts(experience)))
  steps = turn_sums(experience, normalization.cluster_normalized(*flat).reshape(turn_returns.shape))
  episodes = _to_tokens(experience, _z(experience, by_turn))
  return AdvantageEstimate(episodes + omega * over_tokens(experience, steps))


@compiled
def by_turn(experience: Experience, gamma: float = 1.0) -> AdvantageEstimate:
  """This compares each turn with the same turn of the group's other episodes (Rank-GRPO).

  A_k = Z(sum_{j >= k} gamma^(j - k) r_j). An episode that ended earlier counts with a return of 0.
  """
  rewards = turn_sums(experience, experience.rewards)
  returns = discounted_returns(rewards, jnp.ones(rewards.shape, bool), gamma)
  scores = jax.lax.map(lambda x: group_normalized(x, experience.group), returns.T, batch_size=16)
  return AdvantageEstimate(over_tokens(experience, scores.T))
