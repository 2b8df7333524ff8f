"""This module does what comes between RL steps: logs, warnings, evaluation and checkpoints."""

import contextlib
import dataclasses
import logging
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from agentrl_jax.analysis import metrics
from agentrl_jax.analysis.diagnosis import Diagnosis
from agentrl_jax.analysis.metrics import GREEDY
from agentrl_jax.analysis.roles import is_self_play, of_matches
from agentrl_jax.analysis.step_scores import pair_metrics, prm_metrics
from agentrl_jax.config.loading import flatten
from agentrl_jax.core.errors import DivergedError, InputError, StoppedError
from agentrl_jax.core.records import Episode, Group, Source
from agentrl_jax.core.roles import seat_groups
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.saved_steps import evaluation_changed_at, held_out_scores
from agentrl_jax.core.step import Step
from agentrl_jax.core.store import read_rows
from agentrl_jax.distributed import hosts, preemption
from agentrl_jax.distributed.interrupts import Interrupted
from agentrl_jax.learner.optimizer import States, weights_of
from agentrl_jax.models.decoder import Params
from agentrl_jax.runs import transcripts
from agentrl_jax.runs.checkpoints import Checkpoints
from agentrl_jax.runs.checksums import params_sha256
from agentrl_jax.runs.logs import EpisodeLog, MetricsLog
from agentrl_jax.runs.progress import progress_bar
from agentrl_jax.runs.tracking import tracking
from agentrl_jax.training.context import RunContext
from agentrl_jax.training.evaluator import Evaluator, Played, greedy_row, pairs_row, why_failed
from agentrl_jax.training.loop import StepResult
from agentrl_jax.training.phases import Phase, phase_of

_log = logging.getLogger(__name__)
_FAILING_STEPS_ALLOWED, _SKIPPING_STEPS_ALLOWED = 3, 10


class Monitor(contextlib.ExitStack):
  """A monitor logs each step, evaluates and saves when that is due, and stops a failing run.

  `steps` runs from the step that the run starts or resumes at to its last one.
  """

  def __init__(
    self,
    phases: Sequence[Phase],
    evaluator: Evaluator,
    context: RunContext,
    checkpoints: Checkpoints,
    steps: range,
  ) -> None:
    super().__init__()
    store, log = context.store, context.log
    self._phases, self._evaluator, self._checkpoints = phases, evaluator, checkpoints
    self._log, self._saving, self._last_step = log, context.checkpoint, steps.stop
    self._store, self._evaluation = store, evaluator.settings
    self._keeps_weights = not context.scores_only
    self._track = self.enter_context(tracking(log.wandb, context.identity.recorded, store))
    self._metrics = MetricsLog(store, "metrics", steps.start)
    self._changed_at = hosts.on_first(lambda: evaluation_changed_at(store))
    # A step at which the evaluation's settings changed is evaluated again.
    self._evals = MetricsLog(store, "evaluations", steps.start - (self._changed_at == steps.start))
    self.episodes = EpisodeLog(store, steps.start, log.keep)
    self._bar = self.enter_context(progress_bar("RL", steps.start, steps.stop, show=log.progress))
    self._failing_steps, self._skipping_steps, self._warned = 0, 0, False
    checkpoints.scores = hosts.on_first(lambda: held_out_scores(store, self._saving.best))
    self._diagnosis, self._told = Diagnosis(flatten(context.identity.recorded)), 0
    for row in hosts.on_first(lambda: read_rows(store, "metrics.jsonl")):
      self._diagnosis.add(row)
    self._tell_warnings()
    self.callback(self._end_diagnosis)
    ahead = phase_of(phases, steps.start).built.rollouts.ahead
    if ahead.staleness and (
      batches := hosts.on_first(lambda: store.read(_ahead_file(steps.start)))
    ):
      ahead.restore(batches)
    self.push(self._on_exit)  # It runs once the last save is written.
    self.enter_context(checkpoints.in_background())
    self.callback(preemption.withdraw)

  def record(self, step: Step, result: StepResult) -> None:
    """This logs a step. It raises `StoppedError` if several in a row have failed."""
    preemption.withdraw()
    episodes, number = metrics.episodes_of(result.rewarded), step.number
    row = metrics.of_step(result.rewarded, result.trained, result.batch.trained, step)
    row |= self._evaluator.measure(result.rewarded) | of_matches(result.sampled)
    row |= {} if self._phases[-1].index is None else {"phase": step.phase}
    self._metrics.write(number, row)
    self._track("metrics", number, row)
    self._diagnosis.add(self._metrics.last)  # This is the row as a resumed run will read it.
    self._tell_warnings()
    if _is_due(number, self._log.episodes_every):
      # Where the filters left nothing, what they dropped shows why.
      shown, advantages = result.trained or result.rewarded, result.batch.targets.advantages
      if any(
        e.source is Source.RESAMPLED for e in result.batch.episodes
      ):  # They were never played.
        shown, advantages = result.rewarded, None
      self._save_transcripts("train", number, shown, () if advantages is None else advantages)
    if math.isnan(row["success"]) and "loss" in row:  # A step on stored episodes samples none.
      self._bar.set_postfix(loss=f"{row['loss']:.3f}", refresh=False)
    else:
      self._bar.set_postfix(success=f"{row['success']:.0%}", refresh=False)
    self._bar.update()

    self._warn_of_first_error(episodes)
    norms = (x for name, x in row.items() if re.fullmatch("(player/[^/]+/)?grad_norm", name))
    self._skipping_steps = 0 if all(map(math.isfinite, norms)) else self._skipping_steps + 1
    if self._skipping_steps == _SKIPPING_STEPS_ALLOWED:
      raise DivergedError(
        f"Stopped after {self._skipping_steps} steps whose gradient was not finite, so that "
        "updates were skipped. Check any loss.objective of your own, and the learning rate."
      )
    new = [episode for episode in episodes if episode.source is not Source.REPLAY]
    reason = metrics.why_most_failed(new) or metrics.why_a_tool_is_broken(new)
    self._failing_steps = self._failing_steps + 1 if reason else 0
    if self._failing_steps == _FAILING_STEPS_ALLOWED:
      raise StoppedError(f"Stopped after {self._failing_steps} steps in which {reason}")

  def save_and_evaluate(self, done: Step, states: States, reference: Params | None) -> None:
    """This saves and evaluates if either is due and not yet done, and saves a new best step.

    A save that is due comes first, so that an evaluation that fails cannot lose it. From then until
    the next update, a signal can have this step saved from another thread.
    """
    step, saving = done.number, self._saving
    at_an_end = step in (0, self._last_step, self._changed_at)
    should_save = self._keeps_weights if at_an_end else _is_due(step, saving.every)
    ends_a_phase = any(step == phase.span.end for phase in self._phases[:-1])
    league = phase_of(self._phases, step).built.spec.lineup.league
    if should_save or ends_a_phase or (league and step in league.pool(step)):
      self._save_whole(done, states)
    if at_an_end or ends_a_phase or _is_due(step, self._evaluation.every):
      with_greedy = at_an_end or not self._evaluation.temperature
      if self._evals.last.get("step") != step:
        self._evaluate(done, states, reference, with_greedy=with_greedy)
        self._save_if_best(done, states)
      elif with_greedy != (GREEDY in self._evals.last):
        self._amend(done, states, reference, with_greedy=with_greedy)
    if step < self._last_step and not ends_a_phase:
      lasting = _on_hosts(states) if saving.host_copy else states
      preemption.offer(*self._offer(done, lasting), is_copy=saving.host_copy)

  def save(self, done: Step, states: States, score: float | None = None) -> None:
    """This saves a checkpoint, unless the step is not logged yet: resuming would lose its row."""
    preemption.withdraw()
    self._save(done, states, score)

  def summary(self, params: Params) -> dict[str, Any]:
    """This returns the content of summary.json, for a run that has ended with these weights."""
    first, last = self._evals.first, self._evals.last
    before = {} if first["step"] or self._changed_at else first
    subsets = {name: _scores(before, last, f"{name}/") for name in metrics.subsets(last)}
    return {
      "steps": self._last_step,
      **_scores(before, last),
      **({"subsets": subsets} if subsets else {}),
      **(
        {"pairs": {"before": _of_pairs(before), "after": pairs}}
        if (pairs := _of_pairs(last))
        else {}
      ),
      "params_sha256": params_sha256(params),
      "warnings": self._diagnosis.warnings,
    }

  def _save(self, done: Step, states: States, score: float | None = None) -> None:
    if self._metrics.last.get("step", 0) == done.number:
      self._metrics.make_durable()
      self._evals.make_durable()
      self._save_batches_ahead(done.number)
      self._checkpoints.save(done.number, states, done.memory, score)

  def _save_batches_ahead(self, step: int) -> None:
    """This also deletes the batches of retired checkpoints."""
    ahead = phase_of(self._phases, step).built.rollouts.ahead
    if not ahead.staleness or step in (saved := self._checkpoints.steps()):
      return
    content, kept = ahead.encoded(step), set(map(_ahead_file, saved))

    def write() -> None:
      self._store.delete(*set(self._store.list("ahead/*")) - kept)
      if content:
        self._store.write_atomic(_ahead_file(step), content)

    hosts.on_first(write)

  def _on_exit(self, kind: object, error: BaseException | None, traceback: object) -> None:
    if isinstance(error, Interrupted):
      preemption.note_saved()

  def _save_whole(self, done: Step, states: States, score: float | None = None) -> None:
    """This first waits for the batches that are being sampled ahead, so that resuming is exact."""
    ahead = phase_of(self._phases, done.number).built.rollouts.ahead
    with preemption.offering(*self._offer(done, states)):
      hosts.each(lambda: ahead.wait(done.number))
    self.save(done, states, score)

  def _save_if_best(self, done: Step, states: States) -> None:
    if self._keeps_weights and (score := self._evals.last.get(self._saving.best)) is not None:
      best = self._checkpoints.best()
      if best is None or score > self._checkpoints.scores[best]:
        self._save_whole(done, states, score)

  def _offer(self, done: Step, states: States) -> tuple[str, Callable[[], None]]:
    """This returns a step's name, and the function with which a signal has it saved."""

    def save() -> None:
      self._save(done, states)
      self._checkpoints.memory(done.number)  # Reading it back waits until it is written.

    return f"step {done.number}", save

  def _evaluate(
    self, done: Step, states: States, reference: Params | None, *, with_greedy: bool
  ) -> None:
    step, played = done.number, self._play(done, states, reference, self._evaluation.sampling)
    if reason := why_failed(played):
      raise (StoppedError if step else InputError)(reason)
    scored: Sequence[Group] = ()
    if (phase := phase_of(self._phases, step)).can_score(self._phases[0]):
      sides = seat_groups(played[""])
      with preemption.offering(*self._offer(done, states)):
        scored = phase.built.loop.prm_trainer.score(states, reference, sides).groups
      played = played if phase.built.spec.has_roles else {**played, "": scored}
    for name, groups in played.items():
      self._save_transcripts(f"eval-{name}" if name else "eval", step, groups)
    with preemption.offering(*self._offer(done, states)):
      row = self._evaluator.row(played) | prm_metrics(scored)
      row |= self._evaluator.exact_row(phase.built, weights_of(states, reference), done)
      row |= pairs_row(phase.built, weights_of(states, reference))
      ranked = phase.built.loop.prm_trainer.score(states, reference, phase.built.held_out_for_prm)
      row |= pair_metrics(ranked.groups)
    if with_greedy:
      row |= self._greedy_row(done, states, reference, row)
    self._evals.write(step, row)
    self._track("evaluations", step, row)
    if not step and is_self_play(played[""]):
      _log.warning(
        "In evaluation the trained players compete with each other, so success only says that one "
        "of them won. Set eval.opponent, to random or reference say, to measure their strength."
      )
    if not step and (best := self._saving.best) and best not in row:
      _log.warning(f"checkpoint.best={best}, but the first evaluation has only {', '.join(row)}.")

  def _amend(
    self, done: Step, states: States, reference: Params | None, *, with_greedy: bool
  ) -> None:
    """This gives the last evaluation the row of an unbroken run, after a change of `steps`."""
    last = {name: math.nan if x is None else x for name, x in self._evals.last.items()}
    row = {n: x for n, x in last.items() if metrics.split_name(n).metric not in ("step", GREEDY)}
    if with_greedy:
      row |= self._greedy_row(done, states, reference, row)
      self._track("evaluations", done.number, row)
    self._evals = MetricsLog(self._store, "evaluations", done.number - 1)
    self._evals.write(done.number, row)

  def _greedy_row(
    self, done: Step, states: States, reference: Params | None, row: dict[str, float]
  ) -> dict[str, float]:
    """This plays the tasks greedily, unless the evaluation that gave `row` already did."""
    if not (sampling := self._evaluation.sampling).temperature:
      prefixes = ["", *(f"{subset}/" for subset in metrics.subsets(row))]
      return {prefix + GREEDY: row[f"{prefix}success"] for prefix in prefixes}
    # Top-k and top-p cannot change the likeliest token, and other values would compile again.
    played = self._play(done, states, reference, dataclasses.replace(sampling, temperature=0.0))
    return greedy_row(played, done.number)

  def _play(
    self, done: Step, states: States, reference: Params | None, sampling: Sampling
  ) -> Played:
    rollouts = phase_of(self._phases, done.number).built.rollouts
    with preemption.offering(*self._offer(done, states)):
      played = self._evaluator.play(rollouts, weights_of(states, reference), done, sampling)
    if not why_failed(played):
      self._warn_of_first_error([e for x in played.values() for e in metrics.episodes_of(x)])
    return played

  def _save_transcripts(
    self, split: str, step: int, groups: Sequence[Group], advantages: Iterable[Any] = ()
  ) -> None:
    tokenizer, limit = self._phases[0].built.spec.chat.tokenizer, self._log.episodes
    rows = transcripts.of_groups(groups, tokenizer, limit, advantages)
    self.episodes.write(split, step, rows, transcripts.images_of(groups))

  def _end_diagnosis(self) -> None:
    self._diagnosis.end()
    self._tell_warnings()

  def _tell_warnings(self) -> None:
    for warning in self._diagnosis.warnings[self._told :]:
      self._told += 1
      if hosts.is_first():
        with self._bar.external_write_mode(sys.stderr):
          _log.warning(warning)

  def _warn_of_first_error(self, episodes: Sequence[Episode]) -> None:
    failed = next((episode for episode in episodes if episode.failed), None)
    if failed and not self._warned:
      self._warned = True
      _log.warning(
        f"An episode of task {failed.task.id} failed: {failed.error or failed.stop}. "
        f"The metric stop/{failed.stop} counts these."
      )


def _ahead_file(step: int) -> str:
  return f"ahead/{step}.bin"


def _on_hosts(states: States) -> States:
  """This copies each shard of the trained arrays to its host's memory, without a collective."""

  def copied(array: jax.Array) -> jax.Array:
    shards = [each.data for each in array.addressable_shards]
    places = [shard.sharding.with_memory_kind("pinned_host") for shard in shards]
    copies = jax.device_put(shards, places, may_alias=False)
    placed = array.sharding.with_memory_kind("pinned_host")
    return jax.make_array_from_single_device_arrays(array.shape, placed, copies)

  trained = {name: dataclasses.replace(state, frozen={}) for name, state in states.items()}
  copies = jax.block_until_ready(jax.tree.map(copied, trained))
  return {name: dataclasses.replace(x, frozen=states[name].frozen) for name, x in copies.items()}


def _scores(
  before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
  return {
    "success_before": before.get(f"{prefix}success"),
    "success_after": after[f"{prefix}success"],
    "greedy_before": before.get(prefix + GREEDY),
    "greedy_after": after[prefix + GREEDY],
    "eval_episodes": after[f"{prefix}episodes"],
    "eval_failed_episodes": after[f"{prefix}failed_episodes"],
  }


def _of_pairs(row: Mapping[str, Any]) -> dict[str, Any]:
  return {name: x for name, x in row.items() if re.match("loss/batch|batch/|prm/pair_", name)}


def _is_due(step: int, every: int) -> bool:
  return every > 0 and step % every == 0
