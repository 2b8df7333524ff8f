"""This module makes a study's unfinished runs, and writes its results.

This process never starts a JAX backend, which would keep a TPU from its workers.
"""

import collections
import difflib
import hashlib
import json
import sys
from collections.abc import Callable, Mapping
from multiprocessing import connection
from pathlib import Path
from typing import Any

import filelock
import tqdm
from ml_collections import ConfigDict

from agentrl_jax.ablation import workers
from agentrl_jax.ablation.plan import Job, Plan
from agentrl_jax.ablation.progress import Progress
from agentrl_jax.ablation.study import metrics_of
from agentrl_jax.analysis import collecting, metrics, report, results
from agentrl_jax.analysis.runs import FAILURE, Run
from agentrl_jax.config import validation
from agentrl_jax.config.identity import Identity
from agentrl_jax.core import storage
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.store import RunStore
from agentrl_jax.distributed.interrupts import deferred_signals
from agentrl_jax.envs import conformance
from agentrl_jax.parts import requirements
from agentrl_jax.text.terminal import printable


def default_workdir(plan: Plan) -> Path:
  """This returns a directory that is the same for the same study and overrides."""
  digest = hashlib.sha256(json.dumps(plan.overrides, sort_keys=True).encode()).hexdigest()
  return Path("runs") / (plan.path.stem + f"-{digest[:8]}" * bool(plan.overrides))


def published_path(plan: Plan) -> Path | None:
  """This returns the file in `results/` for a study in `studies/` that is run as it is written."""
  folder, as_written = plan.path.resolve().parent, not plan.overrides and not plan.seed_count
  recorded = folder.name == "studies" and (folder.parent / "results").is_dir() and as_written
  return folder.parent / "results" / f"{plan.path.stem}.json" if recorded else None


def ablate(
  plan: Plan, workdir: Path, count: int | None = None, shard: tuple[int, int] = (0, 1)
) -> tuple[results.Json, list[Job]]:
  """This makes the runs with `count` workers, and returns the results and the failed jobs."""
  configs = {job: plan.config(job) for job in plan.jobs()}
  identities = {job: plan.identity(job, config) for job, config in configs.items()}
  _check(plan, workdir, configs)
  _check_directories(workdir, identities)
  design, failed = plan.design(), []
  with _lock_shard(workdir, shard), storage.writing_to(workdir):
    storage.write_json(workdir / "study.json", design)
    steps = {job: configs[job].steps for job in plan.jobs(*shard)}
    if pending := {
      job: n for job, n in steps.items() if not _is_done(workdir / job.path, configs[job])
    }:
      small = all(config.model.source == "scratch" for config in configs.values())
      count = min(count or workers.default_count(small=small), len(pending))
      _print(f"{len(pending)} of {len(steps)} runs to make in {workdir}, {count} at a time.")
      with deferred_signals() as check_signals:
        failed = _run_jobs(plan, workdir, pending, count, check_signals)
  with filelock.FileLock(workdir / ".lock"):  # The last shard to read must be the last to write.
    _check_directories(workdir, identities)  # Another shard may have had other settings.
    storage.write_json(workdir / "study.json", design)
    data = collecting.of_study(workdir)
    storage.write_atomic(workdir / "results.json", content := results.to_bytes(data.results))
    if not data.results["unfinished"] and (published := published_path(plan)):
      storage.write_atomic(published, content)
    report.write(data, workdir / "report.html", extras=True)
  runs = [run for arms in data.runs.values() for own in arms.values() for run in own]
  if logged := {name for run in runs for row in run.evaluations for name in row}:
    for metric in set(metrics_of(plan.study)) - logged:
      _print(f"Warning: no run has the metric {metric}. They have {', '.join(sorted(logged))}.")
  return data.results, failed


def _check(plan: Plan, workdir: Path, configs: Mapping[Job, ConfigDict]) -> None:
  """This finds what mistakes it can before any run starts."""
  if (workdir / "config.json").exists():
    raise InputError(f"{workdir} holds a single run. Use a new --workdir.")
  name = storage.read_design(workdir).get("name") if (workdir / "study.json").exists() else None
  if name not in (None, plan.path.stem):
    raise InputError(f"{workdir} holds the study {name}. Use a new --workdir.")
  known, wanted = metrics.names(), metrics_of(plan.study)
  for metric in wanted:
    if metric not in known and not metric.startswith("reward/"):
      raise InputError(
        f"The study's metric {metric!r} is not reward/PART or among {', '.join(known)}."
      )
  unread, possible, has_oracles = {}, set[str](), True
  for job in (job for job in configs if job.seed == plan.study.seeds[0]):
    parts = validation.choose_parts(configs[job])
    requirements.check_environment(parts, env := parts.build_environment())
    possible |= {name for name in known if parts.prm or not name.startswith("prm/")}
    possible |= {f"reward/{name}" for name in parts.reward.terms}
    if not possible.issuperset(wanted):
      earned = conformance.reward_names(env, parts.rollout.max_turns)
      possible |= {f"reward/{name}" for name in earned}
    has_oracles &= env.supports("oracle")
    unread[job] = set(validation.unread_keys(configs[job]))
  for metric in (metric for metric in wanted if metric not in possible):
    _refuse_metric(metric, possible, has_oracles=has_oracles)
  # A key of the base or the command line is in use if any run reads it.
  validation.warn_of_unread(sorted(unread_in_all := set.intersection(*unread.values())))
  for arm, settings in plan.study.arms.items():
    own = set(settings).intersection(*(keys for job, keys in unread.items() if job.arm == arm))
    validation.warn_of_unread(sorted(own - unread_in_all), f" in the arm {arm!r}")
  for key in plan.overridden():
    _print(f"Warning: the arms set {key}, and the command line now gives them all the same.")


def _refuse_metric(metric: str, possible: set[str], *, has_oracles: bool) -> None:
  """This refuses a metric that no arm seems to report, or warns if it may be a reward for a win."""
  if metric.startswith("prm/"):
    raise InputError(f"The study's metric {metric!r} needs an arm with prm.name.")
  parts = sorted(name.removeprefix("reward/") for name in possible if name.startswith("reward/"))
  problem = (
    f"The study's metric {metric!r} is not among the reward parts that reward.terms and trial "
    f"episodes give: {', '.join(parts) or 'none'}."
  )
  if has_oracles or difflib.get_close_matches(metric.removeprefix("reward/"), parts, cutoff=0.75):
    raise InputError(f"{problem} If the part is a rare one, return it as 0 on other turns.")
  _print(f"Warning: {problem}")


def _check_directories(workdir: Path, identities: Mapping[Job, Identity]) -> None:
  from agentrl_jax.runs import directory  # It imports JAX, which a misspelt key need not wait for.

  for job, identity in identities.items():
    directory.check_belongs(RunStore(workdir / job.path), identity)


def _is_done(path: Path, config: ConfigDict) -> bool:
  run, search = Run(path, config.steps), config.eval.search.items()
  searched = all(run.settings.get(f"eval.search.{key}") == value for key, value in search)
  return run.finished and searched and (path / "report.html").exists()


def _lock_shard(workdir: Path, shard: tuple[int, int]) -> Any:
  """This takes a lock that admits only the other shards of the same division."""
  with storage.writing_to(workdir):
    workdir.mkdir(parents=True, exist_ok=True)
    try:
      for other in workdir.glob(".shard-*"):
        if not other.name.endswith(f"-of-{shard[1]}"):
          with filelock.FileLock(other, timeout=0):
            pass
      return filelock.FileLock(workdir / ".shard-{}-of-{}".format(*shard)).acquire(timeout=0)
    except filelock.Timeout:
      raise InputError(f"This study is already running in {workdir}. Wait, or stop it.") from None


def _run_jobs(
  plan: Plan, workdir: Path, steps: Mapping[Job, int], count: int, check: Callable[[], None]
) -> list[Job]:
  # Arm by arm: runs that are under way together then seldom wait for the same cold start.
  tasks, arms = list(plan.tasks), list(plan.study.arms)
  queue = collections.deque(sorted(steps, key=lambda j: (tasks.index(j.task), arms.index(j.arm))))
  busy: dict[Any, workers.Worker] = {}
  failed: list[Job] = []
  progress = Progress(workdir, steps)

  def start(index: int, worker: workers.Worker | None = None) -> None:
    worker, job = worker or workers.Worker(plan, workdir, index, count), queue.popleft()
    busy[worker.pipe] = worker
    (workdir / job.path).mkdir(parents=True, exist_ok=True)
    (workdir / job.path / FAILURE).unlink(missing_ok=True)
    worker.begin(job)

  try:
    for index in range(count):
      start(index)
    while busy:
      ready = connection.wait(list(busy), timeout=1)
      check()
      for worker in map(busy.pop, ready):
        if failure := worker.failure():
          failed.append(worker.job)
          storage.write_atomic(workdir / worker.job.path / FAILURE, printable(failure).encode())
          _print(f"{worker.job} failed: {failure}\n  Log: {workdir / worker.job.path / 'log.txt'}")
        progress.finish(worker.job, len(failed))
        if failure or not queue:
          worker.close()
        if queue:
          start(worker.index, None if failure else worker)
      progress.update([worker.job for worker in busy.values()])
  finally:
    progress.close()
    for worker in busy.values():
      worker.interrupt()
    for worker in busy.values():
      worker.close()
  return failed


def _print(text: str) -> None:
  tqdm.tqdm.write(printable(text), file=sys.stderr)
