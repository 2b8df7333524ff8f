"""This module makes Monte Carlo step labels, by rolling out forks from before each turn."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.core.records import Episode, Feedback, Group, Message, Source
from agentrl_jax.core.roles import is_trained
from agentrl_jax.core.seeding import Address
from agentrl_jax.inference.engine import Engine
from agentrl_jax.rollout.context import RolloutContext, Strategy, collect
from agentrl_jax.rollout.requests import GroupRequest
from agentrl_jax.rollout.runner import EpisodeRunner
from agentrl_jax.rollout.worker import FORKS_PER_SEQUENCE


class _History(NamedTuple):
  """A history is all that one agent has seen and done before a turn."""

  agent: str
  prompt: tuple[Message, ...]  # Only the agents of a match can differ in this.
  turns: tuple[tuple[tuple[int, ...], Any], ...]  # Each has an action's tokens and its observation.


@dataclasses.dataclass(frozen=True)
class Labeller:
  """A labeller estimates each state's value from the rewards of a prover policy that starts there.

  Rewards are clipped to [0, 1]. Episodes of a group that reach the same history share its rollouts.
  """

  rollouts: int  # The prover completes each history this many times.
  episodes: int  # Only this many of a group's first episodes are labelled.
  hard: bool  # A label is the best outcome, and not the mean.
  reference_prover: bool  # The prover is the policy before RL, and not the current one.

  def roll_out(
    self,
    context: RolloutContext,
    strategy: Strategy,
    requests: Sequence[GroupRequest],
    prover: Engine,
  ) -> list[Group]:
    """This samples the groups with `strategy`, and returns them with labels and what those cost."""
    snapshots = collections.defaultdict[Address, list[EpisodeRunner]](list)  # One for each turn.

    def snapshot(runner: EpisodeRunner) -> None:
      is_own = runner.source is Source.OWN and is_trained(runner.player)
      if runner.address[-1] in range(self.episodes) and is_own:
        address = *runner.address, "label", len(runner.turns)
        snapshots[runner.address].append(context.fork(runner, address))

    context.observer = snapshot
    groups = collect(context, strategy, requests)
    context.observer = None  # Its reference cycle would keep the engine's weights alive.
    if prover is not context.engine:
      context.engine.free_cache()
    starts: dict[tuple[Address, _History], EpisodeRunner] = {}
    for request, group in zip(requests, groups, strict=True):
      for index, episode in enumerate(group.episodes):
        # The latest turn comes first, so that the earlier ones find their prefix in the KV cache.
        for runner in () if episode.failed else reversed(snapshots[(*request.address, index)]):
          history = _history(_side(episode, runner.agent), len(runner.builder.turns))
          starts.setdefault((request.address, history), runner)

    ends: dict[Address, dict[_History, list[Episode]]] = {each.address: {} for each in requests}
    states, size = list(starts), -(-FORKS_PER_SEQUENCE * prover.capacity // self.rollouts)
    for chunk in (states[first : first + size] for first in range(0, len(states), size)):
      shared = context.sampling, context.on_progress, context.others
      with RolloutContext(context.worker, prover, *shared) as proving:
        forks = [
          [proving.fork(runner, (*runner.address, n)) for n in range(self.rollouts)]
          for runner in map(starts.__getitem__, chunk)
        ]
        proving.run([runner for runners in forks for runner in runners])
      for (address, history), runners in zip(chunk, forks, strict=True):
        ends[address][history] = [_side(runner.so_far(), history.agent) for runner in runners]
    return list(map(self._labelled, groups, ends.values()))

  def _labelled(self, group: Group, ends: Mapping[_History, Sequence[Episode]]) -> Group:
    def label(completions: Sequence[Episode]) -> float:
      outcomes = [min(max(episode.reward, 0), 1) for episode in completions if not episode.failed]
      return (max if self.hard else statistics.fmean)(outcomes) if outcomes else math.nan

    def labelled(index: int, episode: Episode) -> Episode:
      if episode.sides:
        sides = (labelled(index, x) if is_trained(x.player) else x for x in episode.sides)
        return dataclasses.replace(episode, sides=tuple(sides))
      labels = [math.nan] * (len(episode.turns) + 1)
      if index < self.episodes and episode.source is Source.OWN and not episode.failed:
        labels = [label(ends.get(_history(episode, t), ())) for t in range(len(episode.turns))]
        labels.append(label([episode]))
      return dataclasses.replace(episode, labels=tuple(labels))

    new = [
      e.turns[len(history.turns) :] for history, completions in ends.items() for e in completions
    ]
    cost = {
      "episodes": len(new),
      "tokens": sum(len(turn.action.tokens) for turns in new for turn in turns),
      "tool_calls": sum(len(turn.feedback.calls) for turns in new for turn in turns),
    }
    return Group(group.task, tuple(labelled(*pair) for pair in enumerate(group.episodes)), cost)


def _history(episode: Episode, turns: int) -> _History:
  def seen(feedback: Feedback) -> Any:
    context = feedback.context or ()
    shown = context if episode.agent else tuple(each.images for each in context if each.images)
    return feedback.observation, feedback.images, shown

  so_far = tuple((turn.action.tokens, seen(turn.feedback)) for turn in episode.turns[:turns])
  return _History(episode.agent, episode.prompt if episode.agent else (), so_far)


def _side(episode: Episode, agent: str) -> Episode:
  return next((side for side in episode.sides if side.agent == agent), episode)
