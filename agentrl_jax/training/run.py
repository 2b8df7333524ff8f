"""A whole run, from a config to its summary."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from agentrl_jax import storage
from agentrl_jax.analysis import collecting, report
from agentrl_jax.config.validation import resolve
from agentrl_jax.envs import Environment, checked
from agentrl_jax.errors import InputError
from agentrl_jax.learner.optimizer import TrainState, abstract_trained
from agentrl_jax.models import lora
from agentrl_jax.step import Step
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.training import cold_start, hosts, offline, searching
from agentrl_jax.training.assembly import assemble
from agentrl_jax.training.choices import prms
from agentrl_jax.training.choices.needs import check_parts_suit
from agentrl_jax.training.choices.parts import choose_parts, last_step
from agentrl_jax.training.curriculum import tasks_recur
from agentrl_jax.training.interrupts import Interrupted, deferred_signals
from agentrl_jax.training.loop import Loop
from agentrl_jax.training.monitor import Monitor
from agentrl_jax.training.output import directory, transcripts
from agentrl_jax.training.output.checkpoints import Checkpoints
from agentrl_jax.training.policy import Policy, choose_policy
from agentrl_jax.training.supervision import models_of
from agentrl_jax.training.teacher import choose_teacher, task_text


def train(config: ConfigDict, workdir: str | Path) -> dict[str, Any]:
  """Runs a config in `workdir`, or resumes the run that is there. Returns `summary.json`.

  Raises `InputError` for a mistake in the config or its files. On Ctrl-C or SIGTERM it saves
  and raises `KeyboardInterrupt`.
  """
  return run(resolve(config), Path(workdir).expanduser())


def run(config: ConfigDict, workdir: Path, cold_starts: Path | None = None) -> dict[str, Any]:
  """`train` for a resolved config. Runs with the same `cold_starts` folder share what they can."""
  hosts.connect(distributed=config.mesh.distributed)
  if config.eval.search.method != "none" and jax.process_count() > 1:
    raise InputError("eval.search takes one host. Leave it out, and search with `agentrl eval`.")
  hosts.on_first(lambda: directory.check_belongs(workdir, config))
  parts = choose_parts(config)
  check_parts_suit(config, parts.env)
  teacher = choose_teacher(config, parts.env)
  text = task_text(config, parts.env, teacher)
  policy = choose_policy(config, hosts.on_first(lambda: directory.saved_tokenizer(workdir)), text)
  _check_prompts_fit(parts.env, policy.chat, config.rollout.max_tokens)

  with deferred_signals() as check_signals:
    loop = assemble(config, parts, policy, check_signals)
    with directory.locked(workdir), loop.rollouts:
      checkpoints = Checkpoints(workdir / "checkpoints", config.checkpoint.keep)
      if (newest := max(checkpoints.steps(), default=0)) > config.steps:
        raise InputError(f"steps={config.steps}, but {workdir} is already at step {newest}.")
      learner, rules = loop.learner, loop.rollouts.driver.rules
      resumed = policy.resume(checkpoints, learner.optimizer, with_prm=prms.is_learned(config))
      directory.record(workdir, config, policy.sentencepiece_model, parts.env.stop_strings)
      if config.log.progress and hosts.is_first():
        where = f"Resuming {workdir} at step {resumed[0]}" if resumed else f"Training in {workdir}"
        print(f"{where}, on {_devices(policy)}.", file=sys.stderr)
      if resumed is None:
        train_in = functools.partial(
          cold_start.cold_start, config, policy, teacher, rules, learner, check_signals
        )
        first_params = functools.partial(train_in, workdir)
        if cold_starts and config.cold_start.steps:
          folder = cold_starts / directory.cold_start_name(config, policy.sentencepiece_model)
          first_params = functools.partial(
            cold_start.shared, folder, workdir, policy, learner, train_in, check_signals
          )
        resumed = 0, offline.first_state(config, policy, loop, first_params, check_signals, workdir)
        checkpoints.save(*resumed)
        cold_start.PHASE.unfinished(workdir).delete()
        offline.PHASE.unfinished(workdir).delete()
      return _reinforce(config, workdir, checkpoints, loop, check_signals, *resumed)


def _check_prompts_fit(env: Environment[Any], chat: ChatFormat, max_tokens: int) -> None:
  lengths = []
  for task in env.tasks("train")[:16]:
    with checked.stopping_on_faults():
      state, prompt = checked.reset(env, task)
      env.close(state)
    lengths.append(len(chat.prompt(prompt)))
  if (typical := sorted(lengths)[len(lengths) // 2]) >= max_tokens:
    raise InputError(f"rollout.max_tokens={max_tokens} is too low: a prompt alone takes {typical}.")


def _reinforce(
  config: ConfigDict,
  workdir: Path,
  checkpoints: Checkpoints,
  loop: Loop,
  check_signals: Callable[[], None],
  step: int,
  state: TrainState,
) -> dict[str, Any]:
  start = None
  if prms.needs_start(config):
    trained = checkpoints.restore_params(0, abstract_trained(loop.learner.decoder))
    start = lora.join(trained, state.frozen)  # Under LoRA it costs only its adapters.
  path = workdir / "summary.json"
  hosts.on_first(lambda: path.unlink(missing_ok=True))  # Only a finished run has one.
  hosts.on_first(lambda: (workdir / "search.jsonl").unlink(missing_ok=True))
  recur = tasks_recur(config.curriculum, loop.rollouts.driver.rules.env)
  done = Step(step, last_step(config), config.seed, checkpoints.memory(step), tasks_recur=recur)
  with Monitor(config, workdir, checkpoints, loop, step) as monitor:
    try:
      monitor.attend_to(done, state, start)
      while done.number < config.steps:
        state, outcome = loop.step(current := done.next(), state, start)
        monitor.record(done := current, outcome)
        monitor.attend_to(done, state, start)
    except (Interrupted, InputError):  # Neither comes in mid-update.
      checkpoints.save(done.number, state, done.memory)
      _write_report(workdir)
      raise
  if config.eval.search.method != "none":
    rows = searching.after_training(config, loop, models_of(state, start), check_signals)
    storage.write_whole(workdir / "search.jsonl", b"".join(map(storage.json_line, rows)))
  summary = monitor.summary(state.params)
  hosts.on_first(lambda: storage.write_json(path, summary))
  _write_report(workdir)
  if config.log.progress and hosts.is_first():
    print(_closing_words(summary, monitor.episodes.read("eval", done.number)))
    _print_prm_figures(config, workdir)
  return summary


def _print_prm_figures(config: ConfigDict, workdir: Path) -> None:
  last = storage.read_json_lines(workdir / "evaluations.jsonl")[-1]
  names = [
    name for name in ("prm/ranking_accuracy", "prm/progress_auc") if last.get(name) is not None
  ]
  if names:
    print(f"Held out: {', '.join(f'{name} {last[name]:.2f}' for name in names)}. Chance is 0.5.")
  if rows := storage.read_json_lines(workdir / "search.jsonl"):
    print(searching.as_text({config.eval.search.method: rows}))


def _write_report(workdir: Path) -> None:
  hosts.on_first(lambda: report.write(collecting.of_runs([workdir]), workdir / "report.html"))


def _devices(policy: Policy) -> str:
  devices = policy.decoders.learning.mesh.devices
  first = devices.flat[0]
  return f"{devices.size} of {first.client.device_count()} {first.platform} device(s)"


def _closing_words(summary: dict[str, Any], episodes: list[dict[str, Any]]) -> str:
  before, after = (
    "unknown" if summary[key] is None else f"{summary[key]:.1%}"
    for key in ("success_before", "success_after")
  )
  lines = [f"The first held-out episode:\n{transcripts.to_text(e)}\n" for e in episodes[:1]]
  lines.append(
    f"Held-out success on {summary['eval_episodes']} tasks: {before} before RL, "
    f"{after} after {summary['steps']} steps."
  )
  return "\n".join(lines)
