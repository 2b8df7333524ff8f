"""This module learns each turn's Q and V off-policy, by temporal differences (Zhou et al. 2024).

A critic is a model's scalar head. It gives V(s) before an action's first token, and Q(s, a) after
its last. Arrays have E episodes by T turns, and are 0 past an episode's end.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agentrl_jax.core.copies import twin_names
from agentrl_jax.core.records import Episode
from agentrl_jax.core.step import Step
from agentrl_jax.core.trees import successors
from agentrl_jax.learner.batches import token_rewards
from agentrl_jax.prm.named_models import NamedModel
from agentrl_jax.prm.protocol import turn_ends, turn_starts


class TurnValues(NamedTuple):
  """These are the values of each turn's state and action. Several critics add a leading axis."""

  v: np.ndarray  # [E, T]
  q: np.ndarray  # [E, T]


def turn_values(head: np.ndarray, episodes: Sequence[Episode]) -> TurnValues:
  """This picks V and Q from the scalar head's outputs, [E, L, 2]."""
  v, q = np.zeros((2, len(episodes), max(len(episode.turns) for episode in episodes)), np.float32)
  for row, episode in enumerate(episodes):
    count = len(episode.turns)
    v[row, :count] = head[row, turn_starts(episode), 0]
    q[row, :count] = head[row, turn_ends(episode), 1]
  return TurnValues(v, q)


def q_targets(episodes: Sequence[Episode], v: np.ndarray, gamma: float) -> np.ndarray:
  """This returns r + gamma V(s') for each turn, [E, T].

  V(s') is 0 after the last turn, even if a limit ended the episode, since a context shows its age.
  """
  targets = np.zeros_like(v)
  rewards = token_rewards(episodes, max(episode.policy_tokens for episode in episodes))
  for row, episode in enumerate(episodes):
    targets[row, : len(episode.turns)] = rewards[row, turn_ends(episode)]
    later = successors(episode)
    targets[row, list(later)] += gamma * v[row, list(later.values())]
  return targets


def squared_errors(
  head: np.ndarray, episodes: Sequence[Episode], targets: TurnValues
) -> tuple[float, np.ndarray]:
  """This returns the mean over turns of (V - target)^2 + (Q - target)^2, and its cotangents."""
  errors = np.zeros_like(head)
  for row, episode in enumerate(episodes):
    sides = zip((turn_starts(episode), turn_ends(episode)), targets, strict=True)
    for side, (places, wanted) in enumerate(sides):
      errors[row, places, side] = head[row, places, side] - wanted[row, : len(places)]
  turns = sum(len(episode.turns) for episode in episodes)
  return float((errors**2).sum() / turns), 2 * errors / turns


@dataclasses.dataclass(frozen=True)
class TwinCritics:
  """These are one or more critics, each with a slow copy that gives its targets.

  They start alike, and come to differ because each draws its own episodes.
  """

  count: int
  gamma: float
  learning_rate: float
  updates: int  # Each critic makes so many in a step,
  batch_size: int  # on so many episodes each.

  def learn(self, step: Step, logged: Sequence[Episode], acted: Sequence[Episode]) -> None:
    """This fits Q to the `logged` turns, and V to the Q of the actions in `acted`.

    An episode of `acted` has one action for each state of its logged one, and may be that one.
    """
    history = []
    for name, slow in twin_names(self.count):
      rng = step.rng(name)
      for _ in range(self.updates):
        chosen = rng.sample(range(len(logged)), min(self.batch_size, len(logged)))
        episodes = [logged[n] for n in chosen]
        others = [acted[n] for n in chosen] * (acted is not logged)
        v, q = _values(step.models[slow], episodes + others)
        targets = TurnValues(q[-len(chosen) :], q_targets(episodes, v[: len(chosen)], self.gamma))
        loss, cotangents = squared_errors(step.models[name].head(episodes), episodes, targets)
        history.append((loss, step.models[name].update(episodes, cotangents, self.learning_rate)))
    step.metrics["critic/loss"], step.metrics["critic/grad_norm"] = np.mean(history, 0).tolist()

  def values(self, step: Step, episodes: Sequence[Episode]) -> TurnValues:
    """This returns every critic's values, [critics, E, T] each."""
    each = (_values(step.models[name], episodes) for name, _ in twin_names(self.count))
    return TurnValues(*map(np.stack, zip(*each, strict=True)))


def _values(model: NamedModel, episodes: Sequence[Episode]) -> TurnValues:
  return turn_values(model.head(episodes), episodes)
