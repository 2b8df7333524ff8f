"""The `agentrl` command line."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.cli import commands
from agentrl_jax.data.files import FORMATS
from agentrl_jax.errors import InputError

_OVERRIDE = "--config."


def main(argv: Sequence[str] | None = None) -> int:
  parser = _parser()
  arguments, overrides = _split_overrides(sys.argv[1:] if argv is None else argv)
  args = parser.parse_args(arguments)
  if overrides and args.command not in ("launch", "fit", "play", "check"):
    parser.error(f"only launch, fit, play and check take {_OVERRIDE}KEY=VALUE")
  try:
    match args.command:
      case "launch":
        commands.launch(args.config, args.workdir, overrides)
      case "fit":
        return 0 if commands.fit(args.config, args.topology, overrides) else 1
      case "export":
        commands.export(args.run, args.out, args.step, args.dtype)
      case "play":
        commands.play(args, overrides)
      case "check":
        commands.check(args.config, args.tasks, overrides)
      case "list":
        commands.list_names(as_json=args.json)
      case "data":
        commands.print_tasks(args.file, args.column)
  except InputError as error:
    print(f"error: {error}", file=sys.stderr)
    return 2
  except KeyboardInterrupt as interrupt:
    saved = hasattr(interrupt, "exit_code")
    print("Saved. The same command resumes the run." if saved else "Stopped.", file=sys.stderr)
    return getattr(interrupt, "exit_code", 130)
  return 0


def _parser() -> argparse.ArgumentParser:
  parser = argparse.ArgumentParser(prog="agentrl", description="Agentic RL in JAX.")
  subparsers = parser.add_subparsers(dest="command", required=True)
  launch = subparsers.add_parser(
    "launch",
    help="train an agent, or resume a run",
    epilog=f"Set any key with {_OVERRIDE}KEY=VALUE, for example {_OVERRIDE}method=ppo.",
  )
  launch.add_argument("--config", required=True, help="a Python file, or a name such as quickstart")
  launch.add_argument("--workdir", help="the run directory (default: one under runs/)")
  fit = subparsers.add_parser(
    "fit",
    help="compile a config for a TPU slice, without one, and say whether it fits",
    epilog="It takes the same overrides as launch, and exits with 1 if the config does not fit.",
  )
  fit.add_argument("--config", required=True, help="a Python file, or a name such as qwen3_v5e")
  fit.add_argument("--topology", required=True, help="a kind of chip and its grid: v5e:2x4")
  export = subparsers.add_parser("export", help="write a run's policy as a Hugging Face folder")
  export.add_argument("run", type=Path, help="the run directory")
  export.add_argument("--out", type=Path, help="a new folder (default: export/ in the run's)")
  export.add_argument("--step", type=int, help="a checkpoint (default: the newest)")
  export.add_argument(
    "--dtype", choices=("float32", "bfloat16"), default="float32", help="(default: float32)"
  )
  names = subparsers.add_parser("list", help="name the built-in methods, environments and more")
  names.add_argument("--json", action="store_true", help="print one JSON object")
  data = subparsers.add_parser("data", help="print a file of questions as it is read")
  data.add_argument("file", help=FORMATS)
  data.add_argument(
    "--column", action="append", default=[], metavar="FIELD=NAME", help="as in answer=Result"
  )
  _add_environment_commands(subparsers)
  return parser


def _add_environment_commands(subparsers: Any) -> None:
  play = subparsers.add_parser(
    "play",
    help="take the agent's seat, or watch a checkpoint",
    epilog="End a line with a backslash to go on in the next. Ctrl-D leaves.",
  )
  play.add_argument("--config", help="a Python file or a name (default: that of --workdir)")
  seat = play.add_mutually_exclusive_group()
  seat.add_argument("--workdir", type=Path, help="watch the policy of this run")
  seat.add_argument("--player", help="watch oracle, random, or a baseline such as ucb1")
  play.add_argument("--step", type=int, help="the run's checkpoint (default: the newest)")
  play.add_argument("--task", type=_count(0), default=0, help="the held-out task to start with")
  play.add_argument("--episodes", type=_count(1), default=1, help="(default: 1)")
  check = subparsers.add_parser(
    "check", help="test an environment, and score its random player, baselines and oracle"
  )
  check.add_argument("--config", required=True, help="a Python file, or a name such as sokoban")
  check.add_argument(
    "--tasks", type=_count(1), help="held-out tasks to score (default: eval.tasks)"
  )


def _count(least: int) -> Callable[[str], int]:
  def count(text: str) -> int:
    if int(text) < least:
      raise argparse.ArgumentTypeError(f"it must be {least} or more")
    return int(text)

  return count


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
  others, overrides, words = [], {}, list(argv)
  while words:
    word = words.pop(0)
    if not word.startswith(_OVERRIDE):
      others.append(word)
      continue
    key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
    if not equals:  # `--config.steps 5`, or a bare flag.
      value = words.pop(0) if words and not words[0].startswith("--") else "true"
    overrides[key] = value
  return others, overrides
