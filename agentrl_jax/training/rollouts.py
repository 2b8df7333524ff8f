"""This module samples the episodes of each step and evaluation, on all hosts together."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self, TypeVar

import jax

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import POLICY, Group, Task
from agentrl_jax.core.roles import seat_groups
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.seeding import Address, seed_at
from agentrl_jax.core.step import Step
from agentrl_jax.distributed import hosts
from agentrl_jax.distributed.interrupts import Interrupted
from agentrl_jax.inference.engine import Engine
from agentrl_jax.inference.lockstep import Lockstep
from agentrl_jax.inference.remote.engine import RemoteEngine
from agentrl_jax.memory.notes import Reader
from agentrl_jax.models.decoder import Params
from agentrl_jax.prm.labelling import Labeller
from agentrl_jax.rollout import threads
from agentrl_jax.rollout.context import RolloutContext, collect
from agentrl_jax.rollout.filters import is_informative
from agentrl_jax.rollout.match_runner import players_for
from agentrl_jax.rollout.partial import PartialRollouts, mean_staleness
from agentrl_jax.rollout.planning import RolloutPlan
from agentrl_jax.rollout.requests import GroupRequest
from agentrl_jax.rollout.slices import SlicedRollouts
from agentrl_jax.rollout.worker import OnProgress, RolloutWorker
from agentrl_jax.training.ahead import Batch, BatchesAhead, Share

Result = TypeVar("Result")
Engines = Mapping[str, Engine]  # They are by player.
# This loads a player's engine, from its name, the run's weights, their version and a flag to copy.
PlayerLoader = Callable[[str, Mapping[str, Params], int, bool], Engine]
_PROVER = "prover"
_log = logging.getLogger(__name__)


class HeldOut(NamedTuple):
  """These are some held-out tasks, with the worker and the engines that play them."""

  tasks: Sequence[Task]
  worker: RolloutWorker
  new_engine: Callable[[], Engine]
  load_player: PlayerLoader | None = None
  reader: Reader | None = None  # It shows the notes of the step's memory, which stay as they are.


class _AbandonedError(Exception):
  """This ends the sampling that is under way when the run stops."""


class Rollouts:
  """This is the `EpisodeSource` of RL. Each host samples its share of a step's tasks.

  With a `staleness` of n, one thread samples step s + n while the learner trains on step s. Which
  weights sample which step never depends on timing. With partial rollouts, environments stay open
  between steps, until this context is left.

  If the engines span the hosts, those step them in `lockstep`. That takes the devices that the
  update uses, in the same order on all hosts, so sampling ahead then has no thread of its own.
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
    lockstep: Lockstep | None = None,
    ahead_seconds: float = 0,
    load_player: PlayerLoader | None = None,
  ) -> None:
    self.load_player = load_player
    self.worker, self._sampling, self._check_signals = worker, sampling, check_signals
    self.new_engine, self._plan, self._labeller = new_engine, plan, labeller
    self._staleness, self._last_step, self._lockstep = staleness, last_step, lockstep
    self._overlaps = staleness > 0 and not lockstep
    self._thread = threads.executor(self._overlaps, "rollout")
    budgets = [dataclasses.astuple(episode.budgets) for episode in plan.episodes]
    settings = str(seed_at(repr((plan.tasks, budgets, dataclasses.astuple(sampling)))))
    self.ahead = BatchesAhead(plan, staleness, settings, ahead_seconds)
    self._closed = self._warned = False
    self._partial = (SlicedRollouts if plan.slices else PartialRollouts)(
      plan, worker.spec, hosts.own
    )
    if (plan.partial_tasks or plan.slices) and plan.tasks % (count := jax.process_count()):
      raise InputError(
        f"With partial rollouts or updates, make rollout.tasks a multiple of {count} hosts."
      )
    if staleness and lockstep and hosts.is_first():
      _log.warning(
        "The sampler spans the hosts, so it cannot run during the update, and rollout.staleness "
        "saves no time. mesh.sampler_hosts=each overlaps the two, but a TPU pod may refuse it."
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
    engines = {POLICY: self.load(weights[POLICY], now - 1, copy=self._overlaps)}
    if self._labeller and self._labeller.reference_prover:
      engines[_PROVER] = self.load(weights["reference"], now - 1)

    def engines_for(requests: Sequence[GroupRequest]) -> Engines:
      for name in _models(self.worker, (each.players for each in requests)):
        assert self.load_player
        engines[name] = engines.get(name) or self.load_player(
          name, weights, now - 1, self._overlaps
        )
      return dict(engines)

    def batch(*attempt: int) -> list[Group]:
      if plan.partial_tasks or plan.slices:
        return self._partial_batch(engines[POLICY], step, *attempt)
      if not attempt:
        return self._first_round(engines_for, step)
      requests = self._requests(step, *attempt)
      work = functools.partial(self._sample, engines_for(requests), requests, self._on_progress)
      return hosts.joined(functools.partial(self.call, work), [each.task for each in requests])

    groups, rounds = batch(), 1
    while rounds < plan.rounds and _informative(groups) < plan.tasks:
      groups, rounds = groups + batch(rounds), rounds + 1
    if plan.partial_tasks:
      step.metrics["partial/staleness"] = mean_staleness(groups, step)
    if plan.rounds:
      step.metrics["sampling_rounds"] = rounds
      self._warn_if_short(_informative(groups), now)
    plan.curriculum.observe(seat_groups(groups) or groups, step)
    if league := self.worker.spec.lineup.league:
      league.observe(groups, step)
    return groups

  def held_out(
    self,
    weights: Mapping[str, Params],
    held_out: HeldOut,
    sampling: Sampling,
    step: Step,
    progress: Callable[[int], None],
  ) -> list[Group]:
    """This plays each task once. `progress` is told how many of this host's are done."""

    def on_progress(finished: int) -> None:
      self._on_progress(finished)
      progress(finished)

    def sample() -> list[Group]:
      with self._sharing(engines) as shared:
        return worker.roll_out(shared.pop(POLICY), own, 1, sampling, on_progress, shared)

    tasks, worker = list(held_out.tasks), held_out.worker
    if held_out.reader:
      recalling = dataclasses.replace(worker.spec, recall=held_out.reader(step.memory))
      worker = dataclasses.replace(worker, spec=recalling)
    own: dict[Address, Task] = {(step.seed, "eval", i): tasks[i] for i in hosts.own(len(tasks))}
    engines, spec = {POLICY: held_out.new_engine()}, held_out.worker.spec
    engines[POLICY].load(weights[POLICY], step.number)
    seated = (players_for(spec, task, index) for index, task in enumerate(tasks))
    for name in _models(held_out.worker, seated):
      assert held_out.load_player
      engines[name] = held_out.load_player(name, weights, step.number, False)
    return hosts.joined(lambda: self.call(sample), tasks)

  def run(
    self,
    params: Params,
    sampling: Sampling,
    work: Callable[[RolloutContext], list[Result]],
    tasks: Sequence[Task] = (),
  ) -> list[Result]:
    """This lets each host do its share of some sampling with these weights, and joins those."""
    engine = self.load(params, 0)

    def sample() -> list[Result]:
      with (
        self._sharing({POLICY: engine}) as shared,
        RolloutContext(self.worker, shared[POLICY], sampling, self._on_progress) as context,
      ):
        return work(context)

    return hosts.joined(lambda: self.call(sample), tasks)

  @contextlib.contextmanager
  def _sharing(self, engines: Engines) -> Iterator[dict[str, Engine]]:
    """Each host talks to a server by itself, so only the other engines are stepped in lockstep."""
    names = [name for name, engine in engines.items() if not isinstance(engine, RemoteEngine)]
    if not self._lockstep:
      yield dict(engines)
      return
    with self._lockstep.sharing(*map(engines.__getitem__, names)) as shared:
      yield {**engines, **dict(zip(names, shared, strict=True))}

  def _requests(self, step: Step, *attempt: int) -> list[GroupRequest]:
    """Planning can call the user's code, so all hosts must learn whether it raised on one."""
    requests: list[GroupRequest] = []

    def plan() -> None:
      self._check_signals()
      requests.extend(self._plan.requests(step, *attempt))

    hosts.each(plan)
    return requests

  def _first_round(
    self, engines_for: Callable[[Sequence[GroupRequest]], Engines], step: Step
  ) -> list[Group]:
    """This begins the batches that are due under these weights, and waits for the step's own."""
    plan, now, batches = self._plan, step.number, self.ahead.batches
    for number in [number for number in batches if number < now]:
      del batches[number]
    for number in range(now, max(min(now + self._staleness, self._last_step), now) + 1):
      if number not in batches:
        requests = self._requests(later := dataclasses.replace(step, number=number))
        places = plan.curriculum.places(later, plan.tasks) if self._staleness else ()
        own = self._begin(functools.partial(self._sample, engines_for(requests), requests))
        batches[number] = Batch(places, [request.task for request in requests], own)
    # The last step's checkpoint would need this batch, if a signal came during the update.
    batch = batches[now] if self._staleness else batches.pop(now)

    def wait() -> list[Group]:
      self._check_signals()
      return batch.own.result()

    return hosts.joined(wait, batch.tasks)

  def _begin(self, work: Callable[[OnProgress], list[Group]]) -> Future[list[Group]]:
    if self._overlaps:
      return self._thread.submit(work, self._on_progress_ahead)
    future = Future[list[Group]]()
    hosts.each(lambda: future.set_result(work(self._on_progress)))
    return future

  def _sample(
    self, engines: Engines, requests: Sequence[GroupRequest], on_progress: OnProgress
  ) -> list[Group]:
    """This samples the host's share of the requests."""
    own, strategy = [requests[index] for index in hosts.own(len(requests))], self._plan.strategy
    with self._sharing(engines) as shared, self._context(shared, on_progress) as context:
      if self._labeller:
        return self._labeller.roll_out(context, strategy, own, shared.get(_PROVER, shared[POLICY]))
      return collect(context, strategy, own)

  def _context(self, engines: Engines, on_progress: OnProgress) -> RolloutContext:
    others = {name: engine for name, engine in engines.items() if name not in (POLICY, _PROVER)}
    return RolloutContext(self.worker, engines[POLICY], self._sampling, on_progress, others)

  def _partial_batch(self, engine: Engine, step: Step, *attempt: int) -> list[Group]:
    """This samples until a batch is whole, and keeps what all hosts have left in the memory."""
    is_alone = jax.process_count() == 1

    def sample() -> tuple[Any, list[str], int]:
      with (
        self._sharing({POLICY: engine}) as shared,
        self._context(shared, self._on_progress) as context,
      ):
        own = self._partial.sample(context, step.memory.get("_partial", []), step, *attempt)
      return own.groups if is_alone else Share.of(own.places, own.groups), own.records, own.tokens

    shares, records, tokens = zip(*hosts.each(sample), strict=True)
    step.memory["_partial"] = [record for share in records for record in share]
    step.metrics["partial/carried_tokens"] = sum(tokens)
    return shares[0] if is_alone else [g for share in shares for g in share.groups(self._plan)]

  def _on_progress(self, finished: int) -> None:
    self._check_signals()
    if self._closed:
      raise _AbandonedError

  def _on_progress_ahead(self, finished: int) -> None:
    """After a signal, sampling ahead goes on for a while, so that its batches can be saved."""
    try:
      self._on_progress(finished)
    except Interrupted:
      if self._closed or not self.ahead.seconds_left():
        raise

  def _warn_if_short(self, found: int, step: int) -> None:
    if found < self._plan.tasks and not self._warned:
      self._warned = True
      _log.warning(
        f"At step {step}, filter.rounds={self._plan.rounds} found only {found} of "
        f"{self._plan.tasks} groups with both a success and a failure: the tasks are too easy or "
        "too hard. Such steps train on what there is, which the metric trained/episodes shows."
      )


def _models(worker: RolloutWorker, seated: Iterable[Mapping[str, str]]) -> list[str]:
  """This lists the other players that need an engine, in the same order on all hosts."""
  names = {name for players in seated for name in players.values()}
  return sorted(names - {POLICY, *worker.spec.lineup.scripts})


def _informative(groups: Sequence[Group]) -> int:
  """This counts the groups in which some trained seat has both a success and a failure."""
  return sum(any(map(is_informative, seat_groups([group]))) for group in groups)
