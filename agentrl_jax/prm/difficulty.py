"""This update hook scales advantages by how hard each sample is, as DR-IRL does."""

import collections
import dataclasses
from collections.abc import Callable

import numpy as np
import scipy.stats

from agentrl_jax.core.records import MEMBER, Episode, Task
from agentrl_jax.core.step import Step
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.models.decoder import Params
from agentrl_jax.prm.protocol import Models, sigmoid
from agentrl_jax.prm.reward_models import RewardModel
from agentrl_jax.rewards.answers import word_f1

_TRIMMED = 0.1  # This share of a batch's gaps is left out at each end.


@dataclasses.dataclass(frozen=True)
class DifficultyScaling:
  """A *= s(d) / s(mean d) * s(the batch's trimmed mean gap) / s(mean gap), for the sigmoid s.

  d is 1 less the word F1 of a sample and its task's demonstration, and the gap is how much higher
  the reward model scores the demonstration. The means are over the run so far. Each category has
  its own, and a category is a mixture's member or a `data_source`.
  """

  model: RewardModel
  expert: Callable[[Task], Episode]

  def __call__(self, plan: UpdatePlan, params: Params, step: Step) -> UpdatePlan:
    if not (episodes := plan.batch.episodes):
      return plan
    tasks = dict(zip(plan.batch.groups, (episode.task for episode in episodes), strict=True))
    experts = {group: self.expert(task) for group, task in tasks.items()}
    shown = [experts[group] for group in plan.batch.groups]
    scores = self.model.read(Models({}, {}, step.models["prm"].params), [*shown, *episodes])[:, 0]
    gaps = scores[: len(shown)] - scores[len(shown) :]
    distances = 1 - np.array(list(map(word_f1, map(_text, shown), map(_text, episodes))))
    categories, scales = collections.defaultdict(list), np.ones(len(episodes), np.float32)
    for index, data in enumerate(episode.task.data for episode in episodes):
      categories[str(data.get(MEMBER) or data.get("data_source") or "")].append(index)
    totals = step.memory.setdefault("_difficulty", {})
    for name, own in categories.items():
      new = len(own), distances[own].sum(), gaps[own].sum()
      count, *sums = totals[name] = np.add(totals.get(name, 0), new).tolist()
      scales[own] = scales_of(distances[own], gaps[own], *np.divide(sums, count))
    step.metrics.update({"prm/gap": float(gaps.mean()), "prm/scale": float(scales.mean())})
    return plan.with_advantages(np.asarray(plan.batch.targets.advantages) * scales[:, None])


def scales_of(
  distances: np.ndarray, gaps: np.ndarray, mean_distance: float, mean_gap: float
) -> np.ndarray:
  """This returns the factors of one category's episodes. The arrays are [E]."""
  hardness = sigmoid(distances) / sigmoid(np.array(mean_distance))
  return hardness * sigmoid(scipy.stats.trim_mean(gaps, _TRIMMED)) / sigmoid(np.array(mean_gap))


def _text(episode: Episode) -> str:
  return " ".join(turn.text for turn in episode.turns)
