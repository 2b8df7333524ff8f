"""Gets each step's and evaluation's episodes from all hosts, ahead of time if asked."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Self

from agentrl_jax.models.decoder import Params
from agentrl_jax.models.distribution import Sampling
from agentrl_jax.prm.labelling import Labeller
from agentrl_jax.records import Group, Task
from agentrl_jax.rollout import threads
from agentrl_jax.rollout.decoding import Weights
from agentrl_jax.rollout.driver import Driver
from agentrl_jax.seeding import Address
from agentrl_jax.training import hosts
from agentrl_jax.training.curriculum import Curriculum
from agentrl_jax.training.order import batch_at


class _AbandonedError(Exception):
  pass


class Rollouts:
  """With a `staleness` of n, one thread samples step s + n while step s is learnt from.

  Which weights sample which step never depends on timing. A resumed run starts with nothing ahead.
  """

  def __init__(
    self,
    driver: Driver,
    sampling: Sampling,
    curriculum: Curriculum,
    labeller: Labeller | None,
    *,
    seed: int,
    tasks: int,
    group_size: int,
    staleness: int,
    last_step: int,
    check_signals: Callable[[], None],
  ) -> None:
    self.driver, self._sampling, self._check_signals = driver, sampling, check_signals
    self.curriculum, self._labeller = curriculum, labeller
    self._seed, self._tasks, self._group_size = seed, tasks, group_size
    self._staleness, self._last_step = staleness, last_step
    self._thread = threads.executor(min(staleness, 1), "rollout")
    self._started: dict[int, Future[list[Group]]] = {}
    self._closed = False

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *exception: object) -> None:
    self._closed = True
    self._thread.shutdown(cancel_futures=True)

  def for_step(self, step: int, params: Params, start: Params | None) -> list[Group]:
    """`params` are the weights after `step - 1` steps, and `start` those before RL."""
    ahead = range(step, max(min(step + self._staleness, self._last_step), step) + 1)
    due = [n for n in ahead if n not in self._started]
    sampler, lasting = self.driver.sampler, self._staleness > 0
    jobs = dict.fromkeys(due, sampler.weights(params, lasting=lasting)) if due else {}
    prover = (
      sampler.weights(start) if start and self._labeller and self._labeller.by_start else None
    )

    def own_groups() -> list[Group]:
      self._check_signals()
      for n, weights in jobs.items():
        tasks = batch_at(self.curriculum.tasks, n, self._tasks, (self._seed, "tasks"))
        self._started[n] = self._thread.submit(self._train, weights, prover, tasks, n, step - 1)
      return self._started.pop(step).result()

    return hosts.joined(own_groups)

  def held_out(
    self,
    params: Params,
    tasks: Sequence[Task],
    sampling: Sampling,
    version: int,
    progress: Callable[[int], None],
  ) -> list[Group]:
    """One episode of each task. `progress` is told how many of this host's are done."""

    def attend(finished: int) -> None:
      self._attend(finished)
      progress(finished)

    weights, own = self.driver.sampler.weights(params), _own(tasks, (self._seed, "eval"))
    play = functools.partial(self.driver.roll_out, weights, own, 1, sampling, version, attend)
    # On the sampling thread, so that an environment is never called from two at once.
    return hosts.joined(lambda: self._thread.submit(play).result())

  def _train(
    self, weights: Weights, prover: Weights | None, tasks: Sequence[Task], step: int, version: int
  ) -> list[Group]:
    own = _own(tasks, (self._seed, "train", step))
    job = own, self._group_size, self._sampling, version, self._attend
    if self._labeller:
      return self._labeller.roll_out(self.driver, weights, prover or weights, *job)
    return self.driver.roll_out(weights, *job)

  def _attend(self, finished: int) -> None:
    self._check_signals()
    if self._closed:
      raise _AbandonedError


def _own(tasks: Sequence[Task], address: Address) -> dict[Address, Task]:
  return {(*address, index): tasks[index] for index in hosts.own(len(tasks))}
