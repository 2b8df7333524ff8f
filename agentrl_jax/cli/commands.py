"""This module holds the subcommands. Each imports what it needs, so that `--help` is quick."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path

from agentrl_jax.cli.arguments import is_endpoint
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.paths import path_of
from agentrl_jax.core.records import POLICY
from agentrl_jax.core.saved_steps import StepChoice, split_name, split_player, step_of


def launch(args: Namespace) -> None:
  """This trains a config, or resumes its run. A mistake in a key is reported before JAX loads."""
  from agentrl_jax.cli.configs import config_of
  from agentrl_jax.config import identity, loading

  config, file = config_of(args.config, args.overrides), loading.config_file(args.config)

  if config.checkpoint.allow_changes and not args.workdir:
    raise InputError("checkpoint.allow_changes needs the --workdir of the run to resume.")

  from agentrl_jax.distributed import hosts
  from agentrl_jax.runs import directory
  from agentrl_jax.training.run import run

  with hosts.exiting_on_errors():
    # Naming the directory imports the user's parts, which could start JAX before the hosts meet.
    hosts.connect(distributed=config.mesh.distributed, timeout_seconds=config.mesh.timeout_seconds)
    own = identity.Identity(config, file)
    workdir = args.workdir or directory.default_workdir(file.stem, own)
    run(config, path_of(workdir), identity=own)


def evaluate(args: Namespace) -> None:
  """This prints the scores of a policy, of a search, or of several players against each other."""
  if all(map(is_endpoint, [args.policy, *args.others])):
    os.environ["JAX_PLATFORMS"] = "cpu"  # The server may be using this machine's accelerator.

  from agentrl_jax.cli import evaluating
  from agentrl_jax.runs import compilation_cache

  compilation_cache.enable()
  evaluating.evaluate(args, args.overrides)


def export(args: Namespace) -> None:
  """This writes a run's policy as a Hugging Face folder, or its PRM or its adapter alone."""
  os.environ["JAX_PLATFORMS"] = "cpu"  # The run may still hold the accelerator.

  from agentrl_jax.runs import compilation_cache, exporting

  compilation_cache.enable()
  if args.prm and args.dtype != "float32":
    raise InputError("A PRM is exported in float32. Leave out --dtype.")
  run, step, player = _checkpoint(args.run, args.step)
  if (args.prm or args.classifier) and player:
    raise InputError(f"All of a run's players share its PRM. Leave out #{player}.")
  flags = {name: vars(args)[name] for name in ("prm", "adapter", "classifier")}
  folder = next(filter(flags.get, flags), "export")
  out = args.out or run / (f"{folder}-{player}" if player else folder)
  step = exporting.export(run, out, step, args.dtype, **flags, player=player or POLICY)
  print(f"Wrote step {step} to {out}.")


def merge(args: Namespace) -> None:
  """This merges several models into one Hugging Face folder."""
  os.environ["JAX_PLATFORMS"] = "cpu"

  from agentrl_jax.runs import compilation_cache, merging

  compilation_cache.enable()
  print(merging.merge(args.models, args.out, args.method, args.base, args.rescale, args.dtype))


def play(args: Namespace) -> None:
  """This prints episodes that a person, a built-in player or a run's policy plays."""
  from agentrl_jax.cli import playing
  from agentrl_jax.cli.configs import config_of, parts_of
  from agentrl_jax.envs.mixture import member_for
  from agentrl_jax.envs.multi_agent import roles_of
  from agentrl_jax.envs.protocol import players

  run, overrides = args.run or args.workdir, args.overrides
  if not run and (not args.config or args.step is not None):
    raise InputError("Give --config to play, or --workdir to watch a run, with any --step.")
  workdir, step, own = _checkpoint(run, args.step) if run else (None, None, "")
  config = config_of(args.config or workdir or run, overrides)
  # A person needs the rules, but a model may know only the terse text. A user's class has no key.
  is_run = args.player and split_name(split_player(args.player)[0])
  has_model = run or is_run or "frozen:" in f"{args.player} {config.roles.players}"
  by_person = (args.role or not args.player) and not has_model
  if by_person and "env.instructions" not in overrides and config.env.instructions is not None:
    config.env.instructions = True
  env = (parts := parts_of(config, overrides, for_run=bool(run))).build_environment()
  parts.roles.check(parts, env, trains=True)
  if not (tasks := env.tasks("eval")[args.task : args.task + args.episodes]):
    raise InputError(f"--task must be below {len(env.tasks('eval'))}, the number held out.")
  if run or args.role or roles_of(env):
    from agentrl_jax.cli import seating
    from agentrl_jax.runs import compilation_cache, transcripts
    from agentrl_jax.training import evaluation
    from agentrl_jax.training.roster import Roster, roster_of_run

    compilation_cache.enable()
    roster = (
      roster_of_run(parts, workdir, step_of(workdir, step), own) if workdir else Roster(parts)
    )
  if run and not args.role:
    groups = evaluation.play_out(parts, env, roster, dict(enumerate(tasks, args.task)))
    episodes = (transcripts.to_json(group.episodes[0], None) for group in groups)
    print(*map(transcripts.to_text, episodes), sep="\n\n")
    return
  for index, task in enumerate(tasks, args.task):
    if args.role or roles_of(member_for(env, task)):
      goes_on = seating.play(args, parts, env, roster, index)
    elif player := players(env).get(args.player) if args.player else playing.person:
      goes_on = playing.play(env, task, player, parts.rollout.max_turns, parts.seed)
    else:
      known = list(players(env))
      raise InputError(f"This environment has no player {args.player}. It has {known}.")
    if not goes_on:
      break


def _checkpoint(run: Path, step: StepChoice) -> tuple[Path, StepChoice, str]:
  """This reads RUN@STEP#PLAYER, whose step may instead come from --step."""
  name, player = split_player(str(run))
  workdir, named = split_name(name) or (run, None)
  if named is not None and step is not None:
    raise InputError(f"{run} already names a step. Leave out --step.")
  return workdir, step if named is None else named, player


def check(args: Namespace) -> None:
  """This tests a config's environment, and prints the scores of its built-in players."""
  from agentrl_jax.cli import checking

  checking.check(args)


def doctor(args: Namespace) -> int:
  """This checks the library on this machine's devices, and returns 1 if a check fails."""
  from agentrl_jax.doctor import report
  from agentrl_jax.runs import compilation_cache

  compilation_cache.enable()
  return report.main(as_json=args.json)


def list_names(args: Namespace) -> None:
  """This prints the names of the built-in methods, PRMs, environments, studies and the like."""
  from agentrl_jax.cli import describing

  describing.list_names(args)


def describe(args: Namespace) -> None:
  """This prints what there is to know about a built-in method."""
  from agentrl_jax.cli import describing

  describing.describe(args)


def print_tasks(args: Namespace) -> None:
  """This prints each task or episode of a file as a line of JSON."""
  from agentrl_jax.cli import previewing

  rows = (previewing.episodes if args.episodes else previewing.tasks)(args)
  try:
    for row in rows:
      print(json.dumps(row, default=str), flush=True)
  except BrokenPipeError:  # As in `agentrl data FILE | head`.
    sys.stdout = None
