"""This stage weights the parts of a reward by how slowly each is rising (DW-GRPO)."""

import math
import statistics
from collections.abc import Sequence

from agentrl_jax.core.records import Episode, Group, replaced
from agentrl_jax.core.step import Step
from agentrl_jax.rewards.terms import with_scored


def rise(means: Sequence[float]) -> float:
  """This returns how far a fitted line rises over some values, as a share of their range."""
  if not (spread := max(means) - min(means)):
    return 0
  return statistics.linear_regression(range(len(means)), means).slope * (len(means) - 1) / spread


def balanced(window: int, temperature: float, groups: Sequence[Group], step: Step) -> list[Group]:
  """This multiplies each of n reward parts by n softmax(-rise / temperature).

  The rises are of the parts' means in the last `window` steps. Until then, all weights are 1.
  """
  if not (parts := [episode.reward_parts for group in groups for episode in group.scored]):
    return list(groups)
  means = {name: statistics.fmean(x.get(name, 0) for x in parts) for name in set().union(*parts)}
  history = [*step.memory.get("_reward_means", []), dict(sorted(means.items()))][-window:]
  step.memory["_reward_means"], names = history, sorted(set().union(*history))
  rises = [rise([x.get(name, 0) for x in history]) * (len(history) == window) for name in names]
  odds = [math.exp((min(rises) - each) / temperature) for each in rises]
  weights = {name: len(names) * x / sum(odds) for name, x in zip(names, odds, strict=True)}
  step.metrics.update({f"dynamic_weight/{name}": weight for name, weight in weights.items()})

  def shaped(episode: Episode) -> Episode:
    change = math.fsum((weights[name] - 1) * x for name, x in episode.reward_parts.items())
    return replaced(episode, shaping={**episode.shaping, "dynamic_weights": change})

  return [with_scored(group, map(shaped, group.scored)) for group in groups]
