"""Monte Carlo labels: before each turn an episode is forked, and a prover plays the forks out."""

import collections
import contextlib
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence

from agentrl_jax.models.distribution import Sampling
from agentrl_jax.records import Episode, Group, Task
from agentrl_jax.rollout.decoding import Weights
from agentrl_jax.rollout.driver import Attend, Driver, Stint
from agentrl_jax.rollout.play import Play
from agentrl_jax.seeding import Address

_History = tuple[tuple[tuple[int, ...], str], ...]  # Each action's tokens, and its observation.


@dataclasses.dataclass(frozen=True)
class Labeller:
  """A group's episodes that reach the same history share its forks."""

  rollouts: int  # From each history.
  episodes: int  # The first so many of a group are labelled.
  hard: bool  # The best outcome, not the mean.
  by_start: bool  # The prover is the policy before RL, not the current one.

  def roll_out(
    self,
    driver: Driver,
    weights: Weights,
    prover: Weights,
    tasks: Mapping[Address, Task],
    group_size: int,
    sampling: Sampling,
    version: int,
    attend: Attend,
  ) -> list[Group]:
    """`Driver.roll_out`, with labels."""
    kept: dict[Address, list[Play]] = collections.defaultdict(list)  # By episode, then turn.
    forks: dict[Address, dict[_History, list[Play]]] = {address: {} for address in tasks}
    with contextlib.ExitStack() as plays:

      def fork(play: Play, *address: int | str) -> Play:
        return plays.enter_context(contextlib.closing(play.fork((*play.address, *address))))

      def keep(play: Play) -> None:
        if play.address[-1] in range(self.episodes):
          kept[play.address].append(fork(play, "label", len(play.builder.turns)))

      groups = driver.roll_out(weights, tasks, group_size, sampling, version, attend, keep)
      for address, own in forks.items():
        # Latest first, so that the KV cache holds an episode's past once for several turns.
        for play in (p for n in range(self.episodes) for p in reversed(kept[(*address, n)])):
          if (history := _history(play.so_far(), len(play.builder.turns))) not in own:
            own[history] = [fork(play, n) for n in range(self.rollouts)]
      queue = [play for own in forks.values() for tries in own.values() for play in tries]
      driver.advance(prover, queue, sampling, Stint(version), attend)
    return list(map(self._labelled, groups, forks.values()))

  def _labelled(self, group: Group, forks: Mapping[_History, Sequence[Play]]) -> Group:
    def label(tries: Sequence[Episode]) -> float:
      outcomes = [min(max(episode.reward, 0), 1) for episode in tries if not episode.failed]
      return (max if self.hard else statistics.fmean)(outcomes) if outcomes else math.nan

    known = {history: label([play.so_far() for play in tries]) for history, tries in forks.items()}

    def labelled(member: int, episode: Episode) -> Episode:
      labels = [math.nan] * (len(episode.turns) + 1)
      if member < self.episodes:
        labels = [known[_history(episode, t)] for t in range(len(labels) - 1)] + [label([episode])]
      return dataclasses.replace(episode, labels=tuple(labels))

    new = [play.so_far().turns[len(history) :] for history in forks for play in forks[history]]
    cost = {
      "episodes": len(new),
      "tokens": sum(len(turn.action.tokens) for turns in new for turn in turns),
      "tool_calls": sum(len(turn.feedback.calls) for turns in new for turn in turns),
    }
    return Group(group.task, tuple(labelled(*pair) for pair in enumerate(group.episodes)), cost)


def _history(episode: Episode, turns: int) -> _History:
  return tuple((turn.action.tokens, turn.feedback.observation) for turn in episode.turns[:turns])
