"""The `agentrl` command. Each subcommand imports what it needs, so `--help` is quick."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from agentrl_jax.errors import InputError

_OVERRIDE = "--config."


def main(argv: Sequence[str] | None = None) -> int:
  parser = _parser()
  arguments, overrides = _split_overrides(sys.argv[1:] if argv is None else argv)
  args = parser.parse_args(arguments)
  if overrides and args.command != "launch":
    parser.error(f"only launch takes {_OVERRIDE}KEY=VALUE")
  try:
    match args.command:
      case "launch":
        _launch(args.config, args.workdir, overrides)
      case "list":
        _list(as_json=args.json)
      case "data":
        _data(args.file)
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
  commands = parser.add_subparsers(dest="command", required=True)
  launch = commands.add_parser(
    "launch",
    help="train an agent, or resume a run",
    epilog=f"Set any key with {_OVERRIDE}KEY=VALUE, for example {_OVERRIDE}method=ppo.",
  )
  launch.add_argument("--config", required=True, help="a Python file, or a name such as quickstart")
  launch.add_argument("--workdir", help="the run directory (default: one under runs/)")
  names = commands.add_parser("list", help="name the built-in methods, environments and more")
  names.add_argument("--json", action="store_true", help="print one JSON object")
  data = commands.add_parser("data", help="print a file's tasks as they are read")
  data.add_argument("file", help="JSON Lines, a JSON array, or tfds:NAME:SPLIT")
  return parser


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


def _launch(source: str, workdir: str | None, overrides: dict[str, str]) -> None:
  from agentrl_jax.config import loading, validation

  sys.path.append(str(Path.cwd()))  # For module:attribute names, as under `python -m`.
  config = loading.load_config(source)
  for key, text in overrides.items():
    loading.override(config, key, text)
  config = validation.resolve(config)

  from agentrl_jax.training import directory, train

  train(config, workdir or directory.default_workdir(Path(source).stem, config))


def _list(*, as_json: bool) -> None:
  from agentrl_jax.config.loading import bundled_configs
  from agentrl_jax.envs import ENVIRONMENTS
  from agentrl_jax.methods import METHODS
  from agentrl_jax.tools import TOOLS

  names = {
    "methods": list(METHODS),
    "envs": list(ENVIRONMENTS),
    "tools": list(TOOLS),
    "studies": [],
    "configs": list(bundled_configs()),
  }
  lines = (f"{kind}: {', '.join(items)}" for kind, items in names.items() if items)
  print(json.dumps(names) if as_json else "\n".join(lines))


def _data(source: str) -> None:
  from agentrl_jax.data.questions import read_questions

  tasks = read_questions(source)
  try:
    for task in tasks:
      print(json.dumps({"id": task.id, **task.data}), flush=True)
  except BrokenPipeError:  # As in `agentrl data FILE | head`.
    sys.stdout = None
