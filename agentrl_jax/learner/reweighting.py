"""These update hooks change advantages or importance ratios by what the episodes hold."""

import dataclasses
import math
import re
import statistics
from collections.abc import Sequence

import numpy as np

from agentrl_jax.core.records import Episode, Source
from agentrl_jax.core.step import Step
from agentrl_jax.learner import batches
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.models.decoder import Params
from agentrl_jax.rewards.terms import reported
from agentrl_jax.text.spans import in_matches

_THOUGHT = re.compile(rb"\A.*</think>", re.DOTALL)  # The template may have opened it.


def add_thought_entropy(
  pieces: Sequence[bytes], weight: float, plan: UpdatePlan, params: Params, step: Step
) -> UpdatePlan:
  """This hook adds min(weight H, |A| / 2) to each advantage A (FunRL).

  H is the mean entropy of the episode's thoughts, or of all its tokens if it has no thought.
  """

  def entropy(episode: Episode) -> float:
    own = [
      (t.action.entropies, in_matches(pieces, t.action.tokens, _THOUGHT)) for t in episode.turns
    ]
    marked = [pair for entropies, marks in own for pair in zip(entropies, marks, strict=False)]
    return statistics.fmean([h for h, is_in in marked if is_in] or [h for h, _ in marked] or [0])

  advantages = np.asarray(plan.batch.targets.advantages)
  entropies = np.array(list(map(entropy, plan.batch.episodes)), np.float32)
  bonus = np.minimum(weight * entropies[:, None], np.abs(advantages) / 2)
  step.metrics["entropy_bonus"] = float(
    bonus.sum() / max(np.sum(np.asarray(plan.batch.trained)), 1)
  )
  return plan.with_advantages(advantages + bonus)


def weight_by_duration(plan: UpdatePlan, params: Params, step: Step) -> UpdatePlan:
  """This hook multiplies an episode's advantages by its duration over the batch's mean duration.

  An episode that reports none counts as taking the mean.
  """
  seconds = np.array([sum(reported(e, "seconds")) for e in plan.batch.episodes], np.float32)
  if not seconds.any():
    return plan
  mean = step.metrics["duration/mean"] = float(seconds[seconds > 0].mean())
  weights = np.where(seconds > 0, seconds / mean, 1)[:, None]
  return plan.with_advantages(np.asarray(plan.batch.targets.advantages) * weights)


def mixture_logprobs(
  old: np.ndarray,
  tokens: Sequence[int],
  hint: range,
  pool: Sequence[Sequence[int]],
  rates: Sequence[float],
) -> np.ndarray:
  """This returns log((1 - a) old + a q) for a probe's policy tokens, [n] (REX-RAG).

  `rates` are a, the share of probes, and z, the failure rate. Before the `hint`, q is old / z^(1/n)
  for n copied tokens. In it, q is the token's frequency among the `pool`'s hints that start in the
  same way, and after it q is old.
  """
  (share, failures), probe = rates, np.exp(old)
  probe[: hint.start] /= (failures or 1) ** (1 / max(hint.start, 1))
  for place in hint:
    written = tokens[hint.start : place + 1]
    alike = [own for own in pool if list(own[: len(written) - 1]) == list(written[:-1])]
    probe[place] = sum(list(own[: len(written)]) == list(written) for own in alike) / len(alike)
  return np.log((1 - share) * np.exp(old) + share * probe)


def correct_for_probes(
  pool: Sequence[Sequence[int]], plan: UpdatePlan, params: Params, step: Step
) -> UpdatePlan:
  """This hook takes each ratio against the mixture of the policy and its probes (REX-RAG)."""
  batch = plan.batch
  probes = [row for row, episode in enumerate(batch.episodes) if episode.source is Source.PROBE]
  own = [episode for episode in batch.episodes if episode.source is not Source.PROBE]
  if not (probes and own):
    return plan
  rates = len(probes) / len(batch.episodes), statistics.fmean(not e.success for e in own)
  old = _old_logprobs(plan, params)
  mixed = old + math.log(1 - rates[0])
  for row in probes:
    tokens = [token for turn in batch.episodes[row].turns for token in turn.action.tokens]
    hint = np.flatnonzero(np.isnan(np.asarray(batch.targets.sampler_logprobs)[row]))
    places, count = range(hint[0], hint[-1] + 1), len(tokens)
    mixed[row, :count] = mixture_logprobs(old[row, :count], tokens, places, pool, rates)
  mixed *= batches.policy_mask(batch.episodes, old.shape)
  sampler = np.asarray(batch.targets.sampler_logprobs) + mixed - old  # Their gap stays the same.
  corrected = batch.with_targets(old_logprobs=mixed, sampler_logprobs=sampler)
  return dataclasses.replace(plan, batch=corrected)


def blend_demonstrations(plan: UpdatePlan, params: Params, step: Step) -> UpdatePlan:
  """This hook weights the demonstration in each group of G other episodes (RED).

  Its ratio is policy / (a old + 1 - a), where a is the others' success rate. Its advantage is
  multiplied by clip(dH_demonstrations / dH_others, 1, G), where dH is the size of the relative
  change in their entropy since the last step.
  """
  batch, groups = plan.batch, np.array(plan.batch.groups)
  shown = np.array([episode.source is Source.OFFLINE for episode in batch.episodes], bool)
  if shown.all() or not shown.any():
    return plan
  scores = plan.learner.score(params, batch.episodes, as_sampled=True, with_entropy=True)
  old, advantages = np.array(scores.logprobs), np.array(batch.targets.advantages)
  mask, won = batches.policy_mask(batch.episodes, old.shape), [e.success for e in batch.episodes]
  now = [float(scores.entropies[rows][mask[rows]].mean()) for rows in (shown, ~shown)]
  before, step.memory["_red_entropies"] = step.memory.get("_red_entropies", now), now
  changes = [abs(new / last - 1) if last else 0 for new, last in zip(now, before, strict=True)]
  weights = []
  for row in np.flatnonzero(shown):
    others = np.array(won)[(groups == groups[row]) & ~shown]
    others = others if len(others) else np.zeros(1)  # A filter may have dropped them all.
    old[row] = np.log(others.mean() * np.exp(old[row]) + 1 - others.mean() + 1e-30) * mask[row]
    weights.append(np.clip(changes[0] / changes[1] if changes[1] else 1, 1, len(others)))
    advantages[row] *= weights[-1]
  step.metrics["demonstration/weight"] = float(np.mean(weights))
  return dataclasses.replace(
    plan, batch=batch.with_targets(old_logprobs=old, advantages=advantages)
  )


def _old_logprobs(plan: UpdatePlan, params: Params) -> np.ndarray:
  if (old := plan.batch.targets.old_logprobs) is None:
    old = plan.learner.score(params, plan.batch.episodes, as_sampled=True).logprobs
  return np.array(old)
