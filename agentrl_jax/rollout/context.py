"""This module defines rollout strategies, and the context in which they run their episodes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl_jax.core.records import Group
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.seeding import Address
from agentrl_jax.inference.engine import Engine
from agentrl_jax.rollout.calls import EnvironmentCalls
from agentrl_jax.rollout.match_runner import new_runner
from agentrl_jax.rollout.requests import EpisodeRequest, GroupRequest
from agentrl_jax.rollout.runner import EpisodeRunner
from agentrl_jax.rollout.worker import BeforeTurn, OnProgress, RolloutOptions, RolloutWorker


class RolloutContext(contextlib.ExitStack):
  """A rollout context starts, forks and runs episodes.

  On exit it closes their environments and frees the KV cache, which all its runs share until then.
  `engine` is the policy's, and `others` are those of a match's other players.
  """

  def __init__(
    self,
    worker: RolloutWorker,
    engine: Engine,
    sampling: Sampling,
    on_progress: OnProgress,
    others: Mapping[str, Engine] = {},
  ) -> None:
    super().__init__()
    self.worker, self.engine, self.others = worker, engine, others
    self.sampling, self.on_progress = sampling, on_progress
    self.observer: Callable[[EpisodeRunner], None] | None = None  # It is called before each turn.
    for each in (engine, *others.values()):
      self.callback(each.free_cache)

  def open(
    self, group: GroupRequest, index: int, episode: EpisodeRequest | None = None
  ) -> EpisodeRunner:
    """This returns a runner for the group's episode `index`, or for `episode` at that index."""
    episode = episode or group.episodes[index]
    if (spec := self.worker.spec).budgets is not episode.budgets or group.recall:
      spec = dataclasses.replace(spec, budgets=episode.budgets, recall=group.recall)
    address, more = (*group.address, index), {"source": episode.source, "hint": episode.hint}
    return self.enter_context(new_runner(spec, group.task, address, group.players, **more))

  def fork(self, runner: EpisodeRunner, address: Address) -> EpisodeRunner:
    """This forks an episode between turns. The fork's later turns are seeded by `address`."""
    return self.enter_context(runner.fork(address))

  def call_each(self, method: Callable[..., None], calls: Sequence[tuple[Any, ...]]) -> None:
    """This calls a method of `EpisodeRunner` with each tuple, whose first item is the runner."""
    wait = functools.partial(self.on_progress, 0)
    with EnvironmentCalls(self.worker.workers, self.engine.capacity, wait=True) as made:
      for arguments in calls:
        made.submit(arguments[0], method, *arguments)
        wait()
      made.collect(0, wait, defer=False)

  def run(
    self,
    runners: Sequence[EpisodeRunner],
    branch: BeforeTurn = lambda runner: None,
    turns: int | None = None,
    enough: Callable[[], bool] | None = None,
  ) -> None:
    """This runs episodes to their ends or for `turns` turns, with any forks that `branch` gives.

    Once `enough` is true, the unfinished episodes pause, and a later call can continue them.
    """

    def before_turn(runner: EpisodeRunner) -> EpisodeRunner | None:
      if self.observer:
        self.observer(runner)
      return branch(runner)

    options = RolloutOptions(
      self.sampling, self.on_progress, before_turn, turns, enough, self.others
    )
    self.worker.advance(self.engine, runners, options)


# A strategy runs the requested groups, in one batch or several. It returns each group's runners,
# all of which have finished.
Strategy = Callable[[RolloutContext, Sequence[GroupRequest]], list[list[EpisodeRunner]]]


def independent(
  context: RolloutContext, requests: Sequence[GroupRequest]
) -> list[list[EpisodeRunner]]:
  """This is the plain strategy, which samples every episode from its start."""
  groups = [[context.open(each, i) for i in range(len(each.episodes))] for each in requests]
  context.run([runner for group in groups for runner in group])
  return groups


def collect(
  context: RolloutContext, strategy: Strategy, requests: Sequence[GroupRequest]
) -> list[Group]:
  """This runs a strategy, and returns a group of episodes for each request."""
  return [
    Group(request.task, tuple(runner.so_far() for runner in runners))
    for request, runners in zip(requests, strategy(context, requests), strict=True)
  ]
