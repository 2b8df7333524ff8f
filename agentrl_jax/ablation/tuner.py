"""This module tunes each arm of a study on each task, and stores what it found in tuning.json."""

import dataclasses
import functools
import graphlib
import hashlib
import json
import math
import statistics
from collections.abc import Generator, Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from agentrl_jax.ablation import grids
from agentrl_jax.ablation.grids import Point, Tune
from agentrl_jax.ablation.plan import TUNING, Job, Plan
from agentrl_jax.ablation.pool import Failures, Pool
from agentrl_jax.ablation.progress import say
from agentrl_jax.analysis import results
from agentrl_jax.analysis.results import Json
from agentrl_jax.analysis.runs import Run
from agentrl_jax.config import loading, validation
from agentrl_jax.config.schema import SETTINGS
from agentrl_jax.core import storage
from agentrl_jax.core.errors import InputError, StoppedError

# An arm's tuning yields the runs to make, and is sent their logs and failures.
_Tuning = Generator[list[Job], tuple[Mapping[Job, Run], Failures], Json]


class Tuner:
  """A tuner finds each arm's best values. Making one checks the grids, and writes nothing."""

  def __init__(self, plan: Plan, tune: Tune, design: Json) -> None:
    self._plan, self._tune, self._config = plan, tune, functools.cache(self._checked_config)
    self._scoring = {name: design.get(name) for name in ("score", "budget", "search_tokens")}
    self._scoring |= {"metric": tune.metric or design["metric"], "scale": None}
    self._design: Json = design | self._scoring | {"comparisons": [], "controls": []}
    self._unread = {*tune.values, *(key for own in tune.by_arm.values() for key in own)}
    self._grids = {(t, arm): self._grids_of(t, arm) for t in plan.tasks for arm in plan.study.arms}
    for key in sorted(self._unread):
      raise InputError(f"The study tunes {key}, but each arm sets it or has no part that reads it.")

  def tuned(self, pool: Pool, *, search: bool = True) -> Plan:
    """This returns the plan with its tuned values. It searches for those that are not stored."""
    path, like = pool.workdir / "tuning.json", self._tune.like
    stored = path.exists() and storage.read_versioned(path, storage.STUDY_FORMAT, "a tuning")
    kept = {(x["task"], x["arm"]): x for x in stored["searches"]} if stored else {}
    found: dict[tuple[str, str], Json] = {}
    order = graphlib.TopologicalSorter(
      {(task, arm): [(task, like[arm])] if arm in like else [] for task, arm in self._grids}
    )
    order.prepare()
    while order.is_active():
      tunings = {}
      for task, arm in (ready := order.get_ready()):
        job = Job(task, arm, self._tune.seeds[0], TUNING, ())
        taken = self._taken(job, found.get((task, like.get(arm, "")), {}).get("values", {}))
        job = job._replace(point=tuple(taken.items()))
        if kept.get((task, arm), {}).get("digest") == self._digest(job):
          found[task, arm] = kept[task, arm]
        elif search and (self._grids[task, arm] or taken):
          tunings[task, arm] = self._tuning(job)
      for name, record in self._together(pool, tunings):
        found[name] = kept[name] = record
        searches = {"format_version": storage.STUDY_FORMAT, "searches": list(kept.values())}
        storage.write_json(path, searches)
      order.done(*ready)
    records = (found[name] for name in self._grids if name in found)
    tuning = [{key: x for key, x in record.items() if key != "digest"} for record in records]
    return dataclasses.replace(self._plan, tuning=tuning)

  def _together(
    self, pool: Pool, tunings: dict[tuple[str, str], _Tuning]
  ) -> Iterable[tuple[tuple[str, str], Json]]:
    """This advances the arms in rounds, so that all workers have runs, and yields their records."""
    made: Any = None
    problems = []
    while tunings:
      jobs = []
      for name, tuning in list(tunings.items()):
        try:
          jobs += tuning.send(made)
          continue
        except StopIteration as end:
          yield name, end.value
        except InputError as error:  # The other arms go on.
          problems.append(error)
        del tunings[name]
      made = pool.scored(self._plan, jobs)
    if problems:
      raise problems[0]

  def _tuning(self, start: Job) -> _Tuning:
    """This searches one arm's grids on one task, from a job that has the values that it takes."""
    tune, taken, sign = self._tune, dict(start.point or ()), -1 if self._tune.lowest else 1
    name = ", ".join(filter(None, start[:2]))
    points, troubles, scores = [], list[str](), None

    def at(point: Point) -> Job:
      return start._replace(point=tuple((taken | point).items()))

    own = self._grids[start.task, start.arm]
    search = grids.search(own, tune.widenings, lambda point: bool(self._config(at(point))))
    while True:
      try:
        asked = search.send(scores)  # type: ignore[arg-type]
      except StopIteration as end:
        best, edges = end.value
        break
      jobs = [[at(point)._replace(seed=seed) for seed in tune.seeds] for point in asked]
      runs, failures = yield [job for seeds in jobs for job in seeds]
      troubles += [x for seeds in jobs for job in seeds if (x := _trouble(job, runs, failures))]
      found = [[self._score(runs[job]) for job in seeds] for seeds in jobs]
      points += [{"values": point, "scores": x} for point, x in zip(asked, found, strict=True)]
      scores = [-math.inf if None in x else sign * statistics.fmean(x) for x in found]
    if own and all(None in point["scores"] for point in points):
      cause = troubles[0] if troubles else "Check the study's metric and budget."
      raise InputError(f"No point that tuning tried for {name} has a score on every seed. {cause}")
    record = {"task": start.task, "arm": start.arm, "values": taken | best, "edges": edges}
    return record | {"points": points, "troubles": troubles, "digest": self._digest(start)}

  def _score(self, run: Run) -> Any:
    return results.summarize(self._design, {"": {"": [run]}})["arms"][""][0]

  def _grids_of(self, task: str, arm: str) -> grids.Grids:
    """This returns the grids that an arm searches on a task, and refuses a bad value in them."""
    plan, tune, job = self._plan, self._tune, Job(task, arm, self._tune.seeds[0], TUNING, ())
    shared = {} if arm in tune.like else tune.values
    shared = {key: x for key, x in shared.items() if key not in plan.tasks[task]}
    given = {key: x for key, x in shared.items() if key not in plan.study.arms[arm]}
    for key in sorted(shared.keys() - given.keys() - tune.by_arm.get(arm, {}).keys()):
      say(f"The arm {arm!r} sets {key} itself, so that is not tuned{f' on {task}' * bool(task)}.")
    given = {key: _typed(key, x) for key, x in {**given, **tune.by_arm.get(arm, {})}.items() if x}
    overridden = {key for key in self._unread | set(given) if _is_among(key, plan.overrides)}
    given = {key: values for key, values in given.items() if key not in overridden}
    alone = [job._replace(point=((key, x),)) for key, values in given.items() for x in values]
    # One tuned key may turn on the part that reads another.
    own = {key: x for key, x in given.items() if self._reads([job, *alone], key, x)}
    self._unread -= overridden | set(own)
    for each in alone:
      if dict(each.point or ()).keys() <= own.keys() and not self._config(each):
        try:
          validation.choose_parts(plan.config(each))
        except InputError as error:
          raise InputError(f"The study's tune has a value that cannot be used. {error}") from None
    return own

  def _taken(self, job: Job, values: Point) -> Point:
    """This returns those of another arm's values that an arm reads, and does not set or search."""
    plan, searched = self._plan, self._tune.by_arm.get(job.arm, {})
    fixed = {*plan.study.arms[job.arm], *plan.tasks[job.task], *searched}
    values = {key: value for key, value in values.items() if key not in fixed}
    jobs = [job, job._replace(point=tuple(values.items()))]
    return {key: value for key, value in values.items() if self._reads(jobs, key, [value])}

  def _reads(self, jobs: Iterable[Job], key: str, values: Iterable[Any]) -> bool:
    """This says whether a key's values make a difference to any of the jobs."""
    if key not in SETTINGS:  # It is an entry of a dict, or a mistake that is reported later.
      return True
    for index, config in enumerate(map(loading.flatten, filter(None, map(self._config, jobs)))):
      others = [value for value in values if value != config[key]]
      if any(validation.is_read(config, key, x) for x in others) or not (others or index):
        return True
    return False

  def _checked_config(self, job: Job) -> ConfigDict | None:
    """This returns a job's config, or None if its values are out of range or in conflict."""
    try:
      validation.choose_parts(config := self._plan.config(job))
    except InputError:
      return None
    return config

  def _digest(self, job: Job) -> str:
    """This hashes all that decides an arm's search. A stored search is used only if it fits."""
    tune, config = self._tune, self._plan.config(job)
    run = self._plan.identity(job, config).names()[0], config.steps, config.eval.to_dict()
    rules = self._grids[job.task, job.arm], list(tune.seeds), tune.lowest, tune.widenings
    text = json.dumps([run, job.point, rules, self._scoring], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def warn_of(tuning: Iterable[Mapping[str, Any]]) -> None:
  """This prints each reason to doubt what tuning chose."""
  for record in tuning:
    name = ", ".join(filter(None, [record["task"], record["arm"]]))
    for key in (key for key, why in record["edges"].items() if why == grids.WIDENINGS):
      say(
        f"Warning: for {name}, the best {key} is {record['values'][key]}, which is still at the "
        "edge of its grid. Move the grid, or raise Tune's widenings."
      )
    for trouble in record["troubles"]:
      say(f"Warning: in tuning, {trouble}")


def _trouble(job: Job, runs: Mapping[Job, Run], failures: Failures) -> str:
  """This says what went wrong in a run, if anything. It raises if an outage may have ended it."""
  if failure := failures.get(job):
    if not failure.is_its_own:
      raise StoppedError(
        f"Tuning cannot choose without {job}, whose failure may not be due to its values: "
        f"{failure.message}\nThe same command retries it. No reported seed has been started."
      )
    return f"{job} failed, so its point lost: {failure.message:.200}"
  rows = [*runs[job].metrics, *runs[job].evaluations]
  had_outage = any(row.get("stop/unavailable") or row.get("stop/timeout") for row in rows)
  return f"{job} lost some episodes to an outage or a time limit." if had_outage else ""


def _typed(key: str, values: Iterable[Any]) -> list[Any]:
  """A grid is one of integers only if its setting takes no others, or is a dict's entry."""
  values = list(values)
  is_float = SETTINGS[key].rule.type is float if key in SETTINGS else float in map(type, values)
  return [float(x) if is_float and type(x) is int else x for x in values]


def _is_among(key: str, keys: Mapping[str, Any]) -> bool:
  return key in keys or key.rpartition(".")[0] in keys
