"""This module samples the episodes of each step and evaluation, on all hosts together."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Self, TypeVar

import jax

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Group, Task
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.seeding import Address
from agentrl_jax.core.step import Step
from agentrl_jax.distributed import hosts
from agentrl_jax.inference.engine import Engine
from agentrl_jax.models.decoder import Params
from agentrl_jax.prm.labelling import Labeller
from agentrl_jax.rollout import threads
from agentrl_jax.rollout.context import RolloutContext, collect
from agentrl_jax.rollout.filters import is_informative
from agentrl_jax.rollout.partial import PartialRollouts, mean_staleness
from agentrl_jax.rollout.planning import RolloutPlan
from agentrl_jax.rollout.requests import GroupRequest
from agentrl_jax.rollout.worker import RolloutWorker

Result = TypeVar("Result")
_log = logging.getLogger(__name__)


class HeldOut(NamedTuple):
  """These are some held-out tasks, with the worker and the engines that play them."""

  tasks: Sequence[Task]
  worker: RolloutWorker
  new_engine: Callable[[], Engine]


class _AbandonedError(Exception):
  """This ends the sampling that is under way when the run stops."""


class Rollouts:
  """This is the `EpisodeSource` of RL. Each host samples its share of a step's tasks.

  With a `staleness` of n, one thread samples step s + n while the learner trains on step s. Which
  weights sample which step never depends on timing. A resumed run has nothing sampled ahead.
  With partial rollouts, environments stay open between steps, until this context is left.
  """

  def __init__(
    self,
    worker: RolloutWorker,
    new_engine: Callable[[], Engine],
    sampling: Sampling,
    plan: RolloutPlan,
    labeller: Labeller | None,
    *,
    staleness: int,
    last_step: int,
    check_signals: Callable[[], None],
  ) -> None:
    self.worker, self._sampling, self._check_signals = worker, sampling, check_signals
    self.new_engine, self._plan, self._labeller = new_engine, plan, labeller
    self._staleness, self._last_step = staleness, last_step
    self._thread = threads.executor(min(staleness, 1), "rollout")
    self._started: dict[int, Future[list[Group]]] = {}
    self._closed = self._warned = False
    self._partial = PartialRollouts(plan, worker.spec, hosts.own)
    if plan.partial_tasks and plan.tasks % (count := jax.process_count()):
      raise InputError(
        f"With rollout.partial_tasks, make rollout.tasks a multiple of {count} hosts."
      )

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *exception: object) -> None:
    self.close()

  def close(self) -> None:
    """This abandons any sampling that is under way, and closes the environments that are open."""
    self._closed = True
    self._thread.shutdown(cancel_futures=True)
    self._partial.close()

  def call(self, work: Callable[[], Result]) -> Result:
    """This runs work on the sampling thread, so that no two threads call the environment."""
    return self._thread.submit(work).result()

  def load(self, params: Params, version: int, *, copy: bool = False) -> Engine:
    """This returns a new engine with these weights. Every host calls it from its main thread."""
    engine = self.new_engine()
    engine.load(params, version, copy=copy)
    return engine

  def __call__(self, step: Step, weights: Mapping[str, Params]) -> Sequence[Group]:
    """This returns a step's groups.

    Dynamic sampling draws again until enough groups have both a success and a failure. The prover
    is the policy whose forked rollouts give a PRM its Monte Carlo labels.
    """
    plan, now = self._plan, step.number
    engine = prover = self.load(weights["policy"], now - 1, copy=self._staleness > 0)
    if self._labeller and self._labeller.reference_prover:
      prover = self.load(weights["reference"], now - 1)
    sample = functools.partial(self._sample, engine, prover)

    def first_round() -> list[Group]:
      self._check_signals()
      for n in range(now, max(min(now + self._staleness, self._last_step), now) + 1):
        if n not in self._started:
          requests = plan.requests(dataclasses.replace(step, number=n))
          self._started[n] = self._thread.submit(sample, requests)
      return self._started.pop(now).result()

    def batch(*attempt: int) -> list[Group]:
      if plan.partial_tasks:
        return self._partial_batch(engine, step, *attempt)
      if not attempt:
        return hosts.joined(first_round)
      work = functools.partial(sample, plan.requests(step, *attempt))
      return hosts.joined(functools.partial(self.call, work))

    groups, rounds = batch(), 1
    while rounds < plan.rounds and sum(map(is_informative, groups)) < plan.tasks:
      groups, rounds = groups + batch(rounds), rounds + 1
    if plan.partial_tasks:
      step.metrics["partial/staleness"] = mean_staleness(groups, step)
    if plan.rounds:
      step.metrics["sampling_rounds"] = rounds
      self._warn_if_short(sum(map(is_informative, groups)), now)
    plan.curriculum.observe(groups, step)
    return groups

  def held_out(
    self,
    params: Params,
    held_out: HeldOut,
    sampling: Sampling,
    step: Step,
    progress: Callable[[int], None],
  ) -> list[Group]:
    """This plays each task once. `progress` is told how many of this host's are done."""

    def on_progress(finished: int) -> None:
      self._on_progress(finished)
      progress(finished)

    tasks, worker, new_engine = held_out
    own: dict[Address, Task] = {(step.seed, "eval", i): tasks[i] for i in hosts.own(len(tasks))}
    (engine := new_engine()).load(params, step.number)
    sample = functools.partial(worker.roll_out, engine, own, 1, sampling, on_progress)
    return hosts.joined(lambda: self.call(sample))

  def _sample(
    self, engine: Engine, prover: Engine, requests: Sequence[GroupRequest]
  ) -> list[Group]:
    """This samples the host's share of the requests."""
    own, strategy = [requests[index] for index in hosts.own(len(requests))], self._plan.strategy
    with RolloutContext(self.worker, engine, self._sampling, self._on_progress) as context:
      if self._labeller:
        return self._labeller.roll_out(context, strategy, own, prover)
      return collect(context, strategy, own)

  def _partial_batch(self, engine: Engine, step: Step, *attempt: int) -> list[Group]:
    """This samples until a batch is whole, and keeps what all hosts have left in the memory."""

    def sample() -> tuple[list[Group], list[str], int]:
      with RolloutContext(self.worker, engine, self._sampling, self._on_progress) as context:
        return self._partial.sample(context, step.memory.get("_partial", []), step, *attempt)

    batches, records, tokens = zip(*hosts.each(sample), strict=True)
    step.memory["_partial"] = [record for share in records for record in share]
    step.metrics["partial/carried_tokens"] = sum(tokens)
    return [group for share in batches for group in share]

  def _on_progress(self, finished: int) -> None:
    self._check_signals()
    if self._closed:
      raise _AbandonedError

  def _warn_if_short(self, found: int, step: int) -> None:
    if found < self._plan.tasks and not self._warned:
      self._warned = True
      _log.warning(
        f"At step {step}, filter.rounds={self._plan.rounds} found only {found} of "
        f"{self._plan.tasks} groups with both a success and a failure: the tasks are too easy or "
        "too hard. Such steps train on what there is, which the metric trained/episodes shows."
      )
