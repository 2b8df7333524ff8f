"""This module makes any set of a study's runs in worker processes, and scores them."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import connection
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from agentrl_jax.ablation import workers
from agentrl_jax.ablation.plan import Job, Plan
from agentrl_jax.ablation.progress import Progress, say
from agentrl_jax.analysis.runs import FAILURE, Run
from agentrl_jax.core import storage
from agentrl_jax.core.store import RunStore
from agentrl_jax.distributed.interrupts import deferred_signals
from agentrl_jax.text.terminal import printable

Configs = Mapping[Job, ConfigDict]
Failures = dict[Job, workers.Failure]


def check_directories(plan: Plan, workdir: Path, configs: Configs) -> None:
  """This refuses jobs whose directories hold runs with other settings."""
  from agentrl_jax.runs import directory  # It imports JAX, which a misspelt key need not wait for.

  for job, config in configs.items():
    directory.check_belongs(RunStore(workdir / job.path), plan.identity(job, config))


class Pool(contextlib.AbstractContextManager["Pool"]):
  """A pool makes runs, `count` at a time. Its workers last until it is left, and so stay warm."""

  def __init__(self, workdir: Path, count: int | None = None) -> None:
    self.workdir, self._most, self._count = workdir, count, 0
    self._idle: dict[int, workers.Worker] = {}

  def __exit__(self, *exception: object) -> None:
    while self._idle:
      self._idle.popitem()[1].close()

  def scored(self, plan: Plan, jobs: Sequence[Job]) -> tuple[dict[Job, Run], Failures]:
    """This makes runs of which only the scores are wanted, and returns their logs and failures."""
    check_directories(plan, self.workdir, configs := {job: plan.config(job) for job in jobs})
    failures = self.make(plan, configs, scores_only=True)
    return {job: Run(self.workdir / job.path, configs[job].steps) for job in jobs}, failures

  def make(self, plan: Plan, configs: Configs, *, scores_only: bool = False) -> Failures:
    """This makes those of the runs that are not finished, and returns the failures."""
    steps = {j: x.steps for j, x in configs.items() if not _is_done(self.workdir / j.path, x)}
    if not steps:
      return {}
    small = all(config.model.source == "scratch" for config in configs.values())
    self._most = self._most or workers.default_count(small=small)
    if (count := min(self._most, len(steps))) > self._count:
      self.__exit__()  # A worker's share of the cores is fixed when it starts.
      self._count = count
    place = self.workdir / next(iter(steps)).folder
    say(f"{len(steps)} of {len(configs)} runs to make in {place}, {count} at a time.")
    with deferred_signals() as check_signals:
      return self._run(plan, steps, scores_only, check_signals)

  def _run(
    self, plan: Plan, steps: Mapping[Job, int], scores_only: bool, check: Callable[[], None]
  ) -> Failures:
    # Arm by arm: runs that are under way together then seldom wait for the same cold start.
    tasks, arms, workdir = list(plan.tasks), list(plan.study.arms), self.workdir
    queue = collections.deque(sorted(steps, key=lambda j: (tasks.index(j.task), arms.index(j.arm))))
    busy: dict[Any, workers.Worker] = {}
    failures: Failures = {}
    progress = Progress(workdir, steps)

    def start(index: int) -> None:
      worker = self._idle.pop(index, None) or workers.Worker(plan, workdir, index, self._count)
      busy[worker.pipe], job = worker, queue.popleft()
      (workdir / job.path).mkdir(parents=True, exist_ok=True)
      (workdir / job.path / FAILURE).unlink(missing_ok=True)
      worker.begin(plan, job, scores_only=scores_only)

    try:
      for index in range(min(self._count, len(queue))):
        start(index)
      while busy:
        ready = connection.wait(list(busy), timeout=1)
        check()
        for worker in map(busy.pop, ready):
          self._idle[worker.index], job = worker, worker.job
          if failure := worker.failure():
            self._idle.pop(worker.index).close()
            failures[job] = failure
            storage.write_atomic(workdir / job.path / FAILURE, printable(failure.message).encode())
            say(f"{job} failed: {failure.message}\n  Log: {workdir / job.path / 'log.txt'}")
          progress.finish(job, len(failures))
          if queue:
            start(worker.index)
        progress.update([worker.job for worker in busy.values()])
    finally:
      progress.close()
      for worker in busy.values():
        worker.interrupt()
      for worker in busy.values():
        worker.close()
    return failures


def _is_done(path: Path, config: ConfigDict) -> bool:
  run, search = Run(path, config.steps), config.eval.search.items()
  searched = all(run.settings.get(f"eval.search.{key}") == value for key, value in search)
  # A run's last act is to write its report or, if it keeps only its scores, to delete its weights.
  ended = (path / "report.html").exists() or not (path / "checkpoints").exists()
  return run.finished and searched and ended
