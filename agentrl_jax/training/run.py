"""This module takes a run from its config to its summary."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from agentrl_jax.analysis import collecting, report
from agentrl_jax.config import method_tasks, validation
from agentrl_jax.config.identity import Identity
from agentrl_jax.config.loading import flatten
from agentrl_jax.core import garbage, storage
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.paths import check_url, path_of
from agentrl_jax.core.step import next_step
from agentrl_jax.core.store import RunStore
from agentrl_jax.distributed import hosts
from agentrl_jax.distributed.interrupts import Interrupted, deferred_signals
from agentrl_jax.distributed.watchdog import watching
from agentrl_jax.envs.tool_use import call_format
from agentrl_jax.learner.optimizer import States, abstract_trained
from agentrl_jax.memory.notes import notes_in
from agentrl_jax.models.compiling import Jit
from agentrl_jax.parts import requirements
from agentrl_jax.parts.tree import Parts
from agentrl_jax.runs import compilation_cache, directory, memory_maps, profiling
from agentrl_jax.runs.checkpoints import Checkpoints, can_save_after
from agentrl_jax.runs.lock import locked
from agentrl_jax.training import console, searching
from agentrl_jax.training.assembly import held_out_sets, measurer
from agentrl_jax.training.context import RunContext
from agentrl_jax.training.demonstrators import Demonstrator
from agentrl_jax.training.evaluator import Evaluator
from agentrl_jax.training.monitor import Monitor
from agentrl_jax.training.phases import Phase, build_phases, phase_of
from agentrl_jax.training.policy import choose_policy
from agentrl_jax.training.start import delete_unfinished, first_states, with_new_models

_log = logging.getLogger(__name__)
# Runs that share a cold start have the same tokenizer, so a process trains that only once.
_TOKENIZERS: dict[Path | None, bytes | None] = {}


def train(config: ConfigDict, workdir: str | Path) -> dict[str, Any]:
  """This runs a config in `workdir`, or resumes the run that is there, and returns its summary.

  It raises `InputError` for a mistake in the config or its files. On Ctrl-C or SIGTERM it saves,
  and then raises `KeyboardInterrupt`.
  """
  check_url("workdir", workdir)
  return run(validation.resolve(config), path_of(workdir))


def run(
  config: ConfigDict,
  workdir: Path,
  cold_starts: Path | None = None,
  identity: Identity | None = None,
  *,
  scores_only: bool = False,
) -> dict[str, Any]:
  """This is `train` for a resolved config, whose identity the caller may already have taken.

  Runs that are given the same `cold_starts` folder make each distinct cold start only once. With
  `scores_only`, a run ends with its logs but no checkpoint or report, unless it already had both.
  """
  hosts.connect(distributed=config.mesh.distributed, timeout_seconds=config.mesh.timeout_seconds)
  compilation_cache.enable()
  memory_maps.free_programs()
  identity = identity or Identity(config)
  with identity.ignoring_changes(), garbage.rare_collections():
    parts, store = validation.choose_parts(config), RunStore(workdir)
    validation.warn_of_unread(validation.unread_keys(config))
    method_tasks.warn_of_another_task(flatten(config))
    if parts.phases and 0 < parts.steps <= (start := parts.spans[-1].start):
      _log.warning(f"steps={parts.steps} ends the run before its last phase, at step {start + 1}.")
    if parts.eval.search and jax.process_count() > 1:
      raise InputError("eval.search takes one host. Leave it out, and search with `agentrl eval`.")
    return _run(parts, identity, store, cold_starts, scores_only and not store.list("report.html"))


def _run(
  parts: Parts, identity: Identity, store: RunStore, cold_starts: Path | None, scores_only: bool
) -> dict[str, Any]:
  """This checks what it can, locks the directory, restores or makes step 0, and goes on to RL."""
  hosts.on_first(lambda: directory.check_belongs(store, identity))
  env = (envs := requirements.Environments.checked(parts)).own
  demonstrator = Demonstrator(env, parts.cold_start, parts.env, parts.rollout, parts.seed)
  tokenizer = hosts.on_first(lambda: directory.saved_tokenizer(store))
  shared = cold_starts / identity.cold_start_name(None) if cold_starts and not tokenizer else None
  text = demonstrator.text_with(envs.phases, show=parts.log.progress)
  tokenizer = tokenizer or _TOKENIZERS.get(shared)
  policy = choose_policy(parts.model, parts.mesh, parts.seed, tokenizer, text)
  if shared:
    _TOKENIZERS[shared] = policy.sentencepiece_model
  envs.check_prompts_fit(parts, policy.chat)

  with (
    deferred_signals() as check_signals,
    watching(check_signals, parts.mesh.watchdog_seconds, lambda: Jit.launches),
  ):
    phases = build_phases(parts, envs, policy, demonstrator, check_signals)
    built = phases[0].built
    sets = held_out_sets(parts, envs.eval_sets, built)
    evaluator = Evaluator(parts.eval, sets, measurer(parts, built.resources), parts.log.progress)
    context = RunContext(store, identity, parts.checkpoint, parts.log, check_signals, scores_only)
    with locked(store, check_signals), contextlib.ExitStack() as stack:
      for phase in phases:
        stack.enter_context(phase.built.rollouts)
      hosts.on_first(lambda: directory.check_belongs(store, identity))  # One may have ended since.
      checkpoints = _checkpoints(store, phases)
      if (newest := max(checkpoints.steps(), default=0)) > parts.steps:
        raise InputError(f"steps={parts.steps}, but {store.root} is already at step {newest}.")
      hosts.on_first(lambda: directory.check_tokens(store, policy.chat))
      resumed = policy.resume(
        checkpoints,
        built.loop.learner.optimizer,
        lambda step: phase_of(phases, step).other_states(),
      )
      tokenizer, step = policy.sentencepiece_model, resumed[0] if resumed else 0
      if resumed is None:  # A run that kept no weights starts again.
        hosts.on_first(lambda: store.delete("summary.json", "evaluations.jsonl"))
      calls = call_format(env)
      directory.record(store, identity, policy.chat, tokenizer, env.stop_strings, step, calls)
      if parts.log.progress and hosts.is_first():
        console.opening(
          store.root, resumed[0] if resumed else None, built.loop.learner.decoder.mesh
        )
      if resumed is None:
        resumed = 0, with_new_models(built, first_states(built, parts.prm, context, cold_starts))
        if phases[0].needs_reference or parts.phases or not scores_only:
          checkpoints.save(*resumed)
      delete_unfinished(store)
      return _rl_steps(phases, evaluator, context, checkpoints, *resumed)


def _checkpoints(store: RunStore, phases: Sequence[Phase]) -> Checkpoints:
  """This opens the run's checkpoints, and lets each league read its snapshots from them."""
  checkpoints = Checkpoints(
    store.root / "checkpoints",
    phases[0].parts.checkpoint.keep,
    pinned=[phase.span.start for phase in phases],
    snapshots=lambda step: phase_of(phases, step).snapshots(step),
  )
  like = abstract_trained(phases[0].built.loop.learner.decoder)
  for phase in phases:
    phase.built.players.read_snapshots(functools.partial(checkpoints.restore_params, like=like))
  return checkpoints


def _rl_steps(
  phases: Sequence[Phase],
  evaluator: Evaluator,
  context: RunContext,
  checkpoints: Checkpoints,
  step: int,
  states: States,
) -> dict[str, Any]:
  """This makes the RL steps that are left after `step`, and then any search and the report."""
  store, parts, phase = context.store, phases[0].parts, phase_of(phases, step)
  reference = phase.reference(checkpoints, states)
  hosts.on_first(lambda: store.delete("summary.json", "search.jsonl"))  # These mark a finished run.
  finished = phase.step(step, checkpoints.memory(step) if step in checkpoints.steps() else {})
  with Monitor(phases, evaluator, context, checkpoints, range(step, parts.steps)) as monitor:
    try:
      monitor.save_and_evaluate(finished, states, reference)
      while finished.number < parts.steps:
        current = next_step(finished)
        if current.number > phase.span.end:  # The monitor has saved the step that it ended at.
          last, phase, reference = phase, phase_of(phases, current.number), None
          current, states = phase.begin(last, current, states, checkpoints)
          reference = phase.reference(checkpoints, states)
        with profiling.tracing(store.root, current.number, parts.log.profile_steps):
          states, outcome = phase.built.loop.step(current, states, reference)
          finished = current  # If the step fails, the last finished one is what gets saved.
        monitor.record(finished, outcome)
        monitor.save_and_evaluate(finished, states, reference)
    except (Exception, Interrupted) as error:
      if can_save_after(error, states):
        monitor.save(finished, states)
        with contextlib.suppress(InputError):  # A failure here must not hide the cause.
          _write_report(context)
      raise
  if parts.eval.search:
    rows = searching.after_training(phase.built, parts.eval, parts.seed, states, reference, context)
    store.write_atomic("search.jsonl", b"".join(map(storage.json_line, rows)))
  if parts.memory:
    notes = "".join(f"{note}\n" for note in notes_in(finished.memory)).encode(errors="replace")
    hosts.on_first(lambda: store.write_atomic("notes.txt", notes))
  summary = monitor.summary(states["policy"].params)
  hosts.on_first(store.flush)  # The summary marks a finished run, so the logs must be whole.
  hosts.on_first(lambda: store.write_atomic("summary.json", storage.json_file(summary)))
  _write_report(context)
  if context.scores_only:
    checkpoints.delete()
  if parts.log.progress and hosts.is_first():
    held_out = monitor.episodes.read("eval", finished.number)
    console.closing(store, summary, held_out, parts)
  return summary


def _write_report(context: RunContext) -> None:
  if not context.scores_only:
    root = context.store.root
    hosts.on_first(context.store.flush)
    hosts.on_first(lambda: report.write(collecting.of_runs([root]), root / "report.html"))
