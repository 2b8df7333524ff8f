"""These stages train critics on logged turns, and give the policy new actions to learn from.

The new actions are sampled in the logged states, and no environment ever runs them.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from agentrl_jax.core.records import POLICY, Episode, Feedback, Group, Source, StopReason, Turn
from agentrl_jax.core.step import Step
from agentrl_jax.critics.temporal_difference import TwinCritics
from agentrl_jax.prm.protocol import scorable


def resampled(step: Step, episodes: Sequence[Episode], draw: int = 0) -> list[Episode]:
  """This returns the episodes with a new action in each state. No new turn continues another."""
  contexts = [turn.action.parent for episode in episodes for turn in episode.turns]
  turns = step.models[POLICY].sample(contexts, draw)
  tokens = sum(len(turn.action.tokens) for turn in turns)
  step.metrics["critic/resampled_tokens"] = step.metrics.get("critic/resampled_tokens", 0) + tokens
  unused = iter(turns)
  return [_with_turns(e, itertools.islice(unused, len(e.turns))) for e in episodes]


def _with_turns(episode: Episode, turns: Iterable[Turn]) -> Episode:
  whole = episode.task, episode.prompt, tuple(turns), StopReason.DONE
  return Episode(*whole, source=Source.RESAMPLED)


def _to_train_on(episode: Episode, paid: Sequence[tuple[Turn, float]], room: int) -> list[Group]:
  """This makes a group of turns with their advantages as rewards, up to `room` tokens."""
  ends = itertools.accumulate(len(turn.action.tokens) for turn, _ in paid)
  turns = [
    Turn(turn.action, turn.text, Feedback(reward=float(advantage)), masked=turn.masked)
    for (turn, advantage), end in zip(paid, ends, strict=True)
    if end <= room
  ]
  return [Group(episode.task, (_with_turns(episode, turns),))] if turns else []


@dataclasses.dataclass(frozen=True)
class Archer:
  """ArCHer pays a new action in each logged state min Q - min V (Zhou et al. 2024).

  V is fitted to the new actions' Q, so it is the current policy's value.
  """

  critics: TwinCritics
  warmup: int  # Only the critics learn up to and including this step.
  room: int  # The learner takes so many policy tokens of an episode.

  def __call__(self, groups: Sequence[Group], step: Step) -> list[Group]:
    if not (logged := scorable(groups)):
      return []
    self.critics.learn(step, logged, new := resampled(step, logged))
    if step.number <= self.warmup:
      return []
    v, q = self.critics.values(step, new)
    paid = [
      [*zip(e.turns, row, strict=False)] for e, row in zip(new, q.min(0) - v.min(0), strict=True)
    ]
    step.metrics["critic/advantage"] = float(np.mean([abs(x) for own in paid for _, x in own]))
    return [g for e, own in zip(new, paid, strict=True) for g in _to_train_on(e, own, self.room)]


@dataclasses.dataclass(frozen=True)
class DigiQ:
  """Digi-Q keeps the best of several actions in each logged state, to imitate (Bai et al. 2025).

  An action's score is max Q - max V, and the best must be above a threshold. V is fitted to the
  logged actions' Q, so it is the value of the policy that made the data.
  """

  critics: TwinCritics
  warmup: int
  room: int
  actions: int  # The logged action is one of these.
  threshold: float

  def __call__(self, groups: Sequence[Group], step: Step) -> list[Group]:
    if not (logged := scorable(groups)):
      return []
    is_warm = step.number > self.warmup
    # A signal can end any sampling, and the step can be saved only until the critics are updated.
    draws = [logged, *(resampled(step, logged, n) for n in range(1, self.actions * is_warm))]
    self.critics.learn(step, logged, logged)
    if not is_warm:
      return []
    v, q = self.critics.values(step, [e for own in zip(*draws, strict=True) for e in own])
    scores = (q.max(0) - v.max(0)).reshape(len(logged), len(draws), -1)  # [E, actions, T]
    kept = []
    for row, episode in enumerate(logged):
      best = enumerate(scores[row].argmax(0)[: len(episode.turns)])
      paid = [(draws[n][row].turns[t], scores[row, n, t]) for t, n in best]
      kept += _to_train_on(episode, [x for x in paid if x[1] > self.threshold], self.room)
    turns = (sum(len(e.turns) for e in each) for each in (scorable(kept), logged))
    step.metrics["critic/imitated"] = next(turns) / next(turns)
    return kept
