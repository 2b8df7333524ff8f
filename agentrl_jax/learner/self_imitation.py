"""This module holds SPEAR's self-imitation, which replays good episodes (Qin et al. 2025)."""

import collections
import dataclasses
import json
import math
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from agentrl_jax.algos.experience import AdvantageEstimate
from agentrl_jax.algos.refinements import clip_cov
from agentrl_jax.core.records import Episode, Task
from agentrl_jax.core.roles import role_of
from agentrl_jax.core.serialization import episode_from_json, episode_to_json, forget_unused_images
from agentrl_jax.core.step import Step, to_json
from agentrl_jax.learner import batches
from agentrl_jax.learner.gradients import LossInputs
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.learner.update import Batch, Learner
from agentrl_jax.models.decoder import Params

_BASELINE_GROUPS = 10_240
_CLIP_COV = 0.02, 1.0, 40.0


@dataclasses.dataclass(frozen=True)
class SelfImitation:
  """This update hook adds a second loss, on recent episodes that beat the usual reward."""

  learner: Learner  # It has the clipped loss alone, and one minibatch.
  weight: float
  warmup: float  # The weight rises from 0 over this share of the run.
  max_age: int  # An episode leaves the buffer after this many steps.
  capacity: int  # The buffer holds at most this many episodes.

  def __call__(self, plan: UpdatePlan, params: Params, step: Step) -> UpdatePlan:
    buffer = [e for e in step.memory.get("_wins", []) if step.number - e["step"] <= self.max_age]
    step.memory["_wins"] = [*buffer, *_buffer_entries(plan.batch, step)][-self.capacity :]
    baselines = _baselines(plan.batch, step)
    weight = self.weight * (1 - math.cos(math.pi * min(step.progress / self.warmup, 1))) / 2
    better = [x for x in buffer if x["reward"] > baselines[x.get("role", "")] and weight]
    chosen = step.rng("wins").sample(better, min(len(better), self.learner.batch_size))
    step.metrics.update({"self_imitation/weight": weight, "self_imitation/episodes": len(chosen)})
    replayed = chosen and (self.learner, self._batch(chosen, baselines, weight, step))
    forget_unused_images(step.memory)
    if not replayed:
      return plan
    return dataclasses.replace(plan, auxiliary_losses=(*plan.auxiliary_losses, replayed))

  def _batch(
    self, entries: list[dict[str, Any]], baselines: Mapping[str, float], weight: float, step: Step
  ) -> Batch:
    """This builds the batch to replay, in which A = R - baseline.

    The importance ratio is taken against the policy that sampled each episode.
    """
    episodes = [episode_from_json(entry["episode"], Task(""), step.memory) for entry in entries]
    experience = batches.experience(episodes, range(len(episodes)), self.learner.max_policy_tokens)
    old, gains, trained = np.zeros((3, *experience.mask.shape), np.float32)
    for row, entry in enumerate(entries):
      count = episodes[row].policy_tokens
      old[row, :count], trained[row, :count] = json.loads(entry["tokens"])
      gains[row, :count] = entry["reward"] - baselines[entry.get("role", "")]
    experience = dataclasses.replace(experience, logprobs=old)
    estimate = clip_cov(*_CLIP_COV, experience, AdvantageEstimate(gains, trained=trained > 0), step)
    return Batch(
      episodes, LossInputs(estimate.advantages, old, old), estimate.trained, weight=weight
    )


def _buffer_entries(batch: Batch, step: Step) -> list[dict[str, Any]]:
  """This returns an entry for each episode with a positive advantage.

  It skips those with a token that has no importance ratio, such as replayed and guided ones.
  """
  assert batch.trained is not None

  def entry(episode: Episode, trained: np.ndarray) -> dict[str, Any]:
    logprobs = [logprob for turn in episode.turns for logprob in turn.action.logprobs]
    return {
      "step": step.number,
      "reward": episode.reward,
      **({"role": role_of(episode.agent)} if episode.agent else {}),
      "episode": episode_to_json(episode, step.memory),
      "tokens": to_json([logprobs, trained[: len(logprobs)]]),  # Text is quick to copy.
    }

  totals = np.asarray(batch.targets.advantages).sum(-1)
  rows = zip(batch.episodes, batch.trained, totals, strict=True)
  has_ratio = ~np.isnan(np.asarray(batch.targets.sampler_logprobs)).any(-1)
  return [
    entry(e, mask) for (e, mask, total), ok in zip(rows, has_ratio, strict=True) if total > 0 and ok
  ]


def _baselines(batch: Batch, step: Step) -> dict[str, float]:
  """This records each group's mean reward, and returns the median of recent ones for each role."""
  rewards = collections.defaultdict(list)
  for group, episode in zip(batch.groups, batch.episodes, strict=True):
    rewards[role_of(episode.agent), group].append(episode.reward)
  roles = {role for role, _ in rewards} | {x.get("role", "") for x in step.memory["_wins"]}

  def median(role: str) -> float:
    name = f"_group_means/{role}" if role else "_group_means"
    new = (statistics.fmean(own) for (whose, _), own in rewards.items() if whose == role)
    step.memory[name] = [*step.memory.get(name, []), *new][-_BASELINE_GROUPS:]
    return statistics.median(step.memory[name] or [0])

  return collections.defaultdict(float, {role: median(role) for role in sorted(roles)})
