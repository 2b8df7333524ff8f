"""This module adjusts any estimator's advantages, using statistics of the whole batch.

The functions run on the host, before the batch is split. They use the sampler's entropies and
log-probabilities, so they leave alone a replayed or guided episode, which has no log-probabilities.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from agentrl_jax.algos.experience import AdvantageEstimate, Experience
from agentrl_jax.core.step import Step

Refinement = Callable[[Experience, AdvantageEstimate, Step], AdvantageEstimate]


def refine(
  refinements: Sequence[Refinement], step: Step, experience: Experience, estimate: AdvantageEstimate
) -> AdvantageEstimate:
  """This applies the refinements in order. `estimate.trained` must hold the filters' masks."""
  for refinement in refinements:
    if _sampled(experience, estimate).any():
      estimate = refinement(experience, estimate, step)
  return estimate


def _sampled(experience: Experience, estimate: AdvantageEstimate) -> np.ndarray:
  """This returns an [E, L] mask of the trained tokens that have a sampler's log-probability."""
  return estimate.trained & ~np.isnan(np.asarray(experience.logprobs))


def _without(dropped: np.ndarray, estimate: AdvantageEstimate) -> AdvantageEstimate:
  return dataclasses.replace(estimate, trained=estimate.trained & ~dropped)


def scale_by_entropy(
  weight: float, experience: Experience, estimate: AdvantageEstimate, step: Step
) -> AdvantageEstimate:
  """This scales up the advantages of tokens with a high entropy (AEPO, Dong et al. 2025).

  A becomes A (1 + weight z(H)), where z(H) is the entropy's z-score in the batch. Unlike the
  paper's code, it never flips the sign of A.
  """
  entropies, known = np.asarray(experience.entropies), _sampled(experience, estimate)
  scores = (entropies - entropies[known].mean()) / (entropies[known].std() or 1)
  factors = np.where(known, np.maximum(1 + weight * scores, 0), 1)
  return dataclasses.replace(estimate, advantages=np.asarray(estimate.advantages) * factors)


def drop_small(
  least: float, experience: Experience, estimate: AdvantageEstimate, step: Step
) -> AdvantageEstimate:
  """This leaves out the episodes in which every |A| is below `least` (LOOP, Chen et al. 2025)."""
  sizes = np.abs(np.where(experience.mask, estimate.advantages, 0))
  return _without(sizes.max(-1, keepdims=True) < least, estimate)


def top_entropy_tokens(
  share: float, experience: Experience, estimate: AdvantageEstimate, step: Step
) -> AdvantageEstimate:
  """This keeps the tokens whose entropy is in the batch's top `share` (Wang et al. 2025).

  Tokens that tie at the threshold are kept.
  """
  entropies, known = np.asarray(experience.entropies), _sampled(experience, estimate)
  return _without(known & (entropies < np.quantile(entropies[known], 1 - share)), estimate)


def top_entropy_turns(
  share: float, experience: Experience, estimate: AdvantageEstimate, step: Step
) -> AdvantageEstimate:
  """This keeps the turns whose mean entropy is in the batch's top `share` (DART, Li et al. 2025).

  Turns that tie at the threshold are kept.
  """
  entropies, turn = np.asarray(experience.entropies), np.asarray(experience.turn)
  known = _sampled(experience, estimate)
  rows = np.arange(len(turn))[:, None]
  _, turns = np.unique((rows * turn.shape[1] + turn)[known], return_inverse=True)
  means, dropped = np.bincount(turns, entropies[known]) / np.bincount(turns), np.zeros_like(known)
  dropped[known] = means[turns] < np.quantile(means, 1 - share)
  return _without(dropped, estimate)


def _covariances(
  experience: Experience, estimate: AdvantageEstimate, share: float
) -> tuple[np.ndarray, int]:
  """This returns each token's covariance, and the number of tokens that make up `share`.

  The covariances are (A - mean A)(log p - mean log p), flattened to [E L], and -inf where there is
  no token.
  """
  known = _sampled(experience, estimate)
  covariances = np.full(known.shape, -np.inf)
  a, logprobs = (np.asarray(x)[known] for x in (estimate.advantages, experience.logprobs))
  covariances[known] = (a - a.mean()) * (logprobs - logprobs.mean())
  return covariances.ravel(), max(int(share * known.sum()), 1)


def clip_cov(
  share: float,
  low: float,
  high: float,
  experience: Experience,
  estimate: AdvantageEstimate,
  step: Step,
) -> AdvantageEstimate:
  """Clip-Cov zeroes the advantages of a random `share` of the tokens (Cui et al. 2025).

  It draws them from the tokens whose covariance of A and log p is between `low` and `high`.
  """
  covariances, count = _covariances(experience, estimate, share)
  candidates = np.flatnonzero((low < covariances) & (covariances < high)).tolist()
  chosen = step.rng("clip_cov").sample(candidates, min(count, len(candidates)))
  advantages = np.array(estimate.advantages)
  advantages.flat[chosen] = 0
  step.metrics["cov_tokens"] = step.metrics.get("cov_tokens", 0) + len(chosen)
  return dataclasses.replace(estimate, advantages=advantages)


def kl_cov(
  share: float, coef: float, experience: Experience, estimate: AdvantageEstimate, step: Step
) -> AdvantageEstimate:
  """KL-Cov keeps a `share` of the tokens near the old policy with a penalty (Cui et al. 2025).

  It chooses the tokens with the largest covariance of A and log p.
  """
  covariances, count = _covariances(experience, estimate, share)
  kl_weights = np.zeros(experience.mask.shape, np.float32)
  kl_weights.flat[np.argsort(-covariances, kind="stable")[:count]] = coef
  step.metrics["cov_tokens"] = count
  return dataclasses.replace(estimate, kl_weights=kl_weights)


def within_budget(
  tokens: int, experience: Experience, estimate: AdvantageEstimate, step: Step
) -> AdvantageEstimate:
  """C3PO trains on only so many tokens, from episodes in a random order (Ling Team 2025)."""
  order = step.rng("budget").sample(range(count := len(estimate.trained)), count)
  dropped = np.zeros_like(estimate.trained)
  dropped[order] = np.cumsum(estimate.trained[order]).reshape(dropped.shape) > tokens
  step.metrics["budget_share"] = min(tokens / int(estimate.trained.sum()), 1)
  return _without(dropped, estimate)
