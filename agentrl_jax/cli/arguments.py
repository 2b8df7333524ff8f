"""This module defines the commands and their flags."""

import argparse
import contextlib
import functools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.paths import check_url, path_of
from agentrl_jax.data.files import FORMATS

_STEP_HELP = "the run's checkpoint: a step, or best (default: the newest)"
_MODEL_HELP = "a run, RUN@STEP or RUN@best, with any #own_NAME, or a Hugging Face model"
_DTYPE = {"choices": ("float32", "bfloat16"), "default": "float32", "help": "(default: float32)"}
_OVERRIDE = "--config."
_CONFIGURED = ("launch", "ablate", "eval", "fit", "play", "check")
_PATH_FLAGS = ("workdir", "out", "config", "study", "prm", "base", "demonstrations")
_PATH_ARGUMENTS = ("run", "paths", "policy", "model", "models", "file")


def parse(argv: Sequence[str]) -> argparse.Namespace:
  """This returns the flags. Their `overrides` hold the text of each config override by its key."""
  parser, (arguments, overrides) = _parser(), _split_overrides(argv)
  args, unknown = parser.parse_known_args(arguments, argparse.Namespace(overrides=overrides))
  if unknown:
    hint = f". Set a config key as in {_OVERRIDE}steps=3" * (args.command in _CONFIGURED)
    parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
  if overrides and args.command not in _CONFIGURED:
    parser.error(f"only {', '.join(_CONFIGURED)} take {_OVERRIDE}KEY=VALUE")
  return args


def is_endpoint(policy: str) -> bool:
  """This says whether the policy of `agentrl eval` is the address of a server."""
  return policy.startswith(("http://", "https://"))


def refuse_urls(args: argparse.Namespace) -> None:
  """This raises `InputError` if a flag or an argument holds a URL that it cannot use."""
  for name in (*_PATH_FLAGS, *_PATH_ARGUMENTS):
    if name in ("policy", "model") and args.command == "eval" and is_endpoint(args.policy):
      continue
    given = getattr(args, name, None)
    for path in given if isinstance(given, list) else [given]:
      label = f"--{name}" if name in _PATH_FLAGS else f"The argument `{name}`"
      check_url(label, str(path), local=name in ("config", "study"))


def _parser() -> argparse.ArgumentParser:
  # A flag's abbreviation would stop working once a later version added a similar flag.
  exact: Any = functools.partial(argparse.ArgumentParser, allow_abbrev=False)
  parser = exact(prog="agentrl", description="Agentic RL in JAX.")
  subparsers = parser.add_subparsers(dest="command", required=True, parser_class=exact)
  launch = subparsers.add_parser(
    "launch",
    help="train an agent, or resume a run",
    epilog=f"Set any key with {_OVERRIDE}KEY=VALUE, for example {_OVERRIDE}method=ppo.",
  )
  launch.add_argument("--config", required=True, help="a Python file, or a name such as quickstart")
  launch.add_argument("--workdir", help="a folder or gs://BUCKET/PATH (default: one under runs/)")
  _add_study_commands(subparsers)
  _add_eval_command(subparsers)
  fit = subparsers.add_parser(
    "fit",
    help="compile a config for TPUs or GPUs, without any, and say whether it fits",
    epilog="It takes the same overrides as launch. If the config does not fit, it suggests "
    "settings that do, and exits with 1.",
  )
  fit.add_argument("--config", required=True, help="a Python file, or a name such as qwen3_v5e")
  fit.add_argument("--topology", required=True, help="a slice: v5e:2x4, h100:8 or h100:2x8")
  fit.add_argument("--memory", type=float, help="the GiB of a device that a run may use")
  fit.add_argument("--contexts", type=int, help="the most contexts in an episode, if rewritten")
  export = subparsers.add_parser("export", help="write a run's policy as a Hugging Face folder")
  export.add_argument("run", type=_path, help="a run, RUN@STEP or RUN@best, with any #own_NAME")
  export.add_argument("--out", type=_path, help="a new folder (default: export/ in the run's)")
  part = export.add_mutually_exclusive_group()
  part.add_argument("--prm", action="store_true", help="write its PRM instead, by default to prm/")
  part.add_argument(
    "--adapter", action="store_true", help="write only its LoRA adapter, for PEFT, to adapter/"
  )
  part.add_argument(
    "--classifier", action="store_true", help="write its reward model for transformers instead"
  )
  export.add_argument("--step", type=_step, help=_STEP_HELP)
  export.add_argument("--dtype", **_DTYPE)
  _add_merge_command(subparsers)
  _add_serving_commands(subparsers)
  doctor = subparsers.add_parser(
    "doctor",
    help="check the kernels and a short run on this machine's devices, and measure their speed",
    epilog="It downloads nothing, and exits with 1 if a check fails.",
  )
  doctor.add_argument("--json", action="store_true", help="print one JSON object, for a bug report")
  names = subparsers.add_parser("list", help="name the built-in methods, environments and more")
  describe = subparsers.add_parser("describe", help="explain a method, with a command to try")
  describe.add_argument("method", help="a name from `agentrl list`, such as dapo")
  for command in (names, describe):
    command.add_argument("--json", action="store_true", help="print one JSON object")
  data = subparsers.add_parser("data", help="print a file of tasks as it is read")
  data.add_argument("file", help=FORMATS)
  data.add_argument(
    "--column", action="append", default=[], metavar="FIELD=NAME", help="as in answer=Result"
  )
  data.add_argument(
    "--own-env", action="store_true", help="read it for your own environment, with any columns"
  )
  data.add_argument(
    "--episodes", action="store_true", help="read pairs or scored episodes, as offline.data does"
  )
  data.add_argument("--images", action="store_true", help="read its images, as a policy that sees")
  _add_environment_commands(subparsers)
  return parser


def _add_merge_command(subparsers: Any) -> None:
  merge = subparsers.add_parser("merge", help="merge checkpoints into one Hugging Face folder")
  merge.add_argument("models", nargs="+", metavar="MODEL", help=_MODEL_HELP)
  merge.add_argument("--out", type=_path, required=True, help="a new folder")
  merge.add_argument("--method", choices=("mean", "ram"), default="mean", help="(default: mean)")
  merge.add_argument("--base", help="RAM: what they were tuned from (default: the runs' step 0)")
  merge.add_argument(
    "--rescale", type=float, default=1.0, help="RAM: for changes of one model; RAM+ has 1.2"
  )
  merge.add_argument("--dtype", **_DTYPE)


def _add_serving_commands(subparsers: Any) -> None:
  serve = subparsers.add_parser("serve", help="answer OpenAI's chat requests with a policy")
  chat = subparsers.add_parser(
    "chat",
    help="talk to a policy in the terminal",
    epilog="End a line with a backslash to go on in the next. Ctrl-D leaves.",
  )
  for command in (serve, chat):
    command.add_argument("model", help=_MODEL_HELP)
    command.add_argument(
      "--context-tokens", type=_count(2), help="in a prompt and its reply (default: up to 8192)"
    )
    command.add_argument(
      "--dtype", choices=_DTYPE["choices"], help="(default: a run's, or float32)"
    )
  serve.add_argument("--port", type=_count(0), default=8000, help="0 is any (default: 8000)")
  serve.add_argument("--host", default="127.0.0.1", help="any but loopback needs a key")
  serve.add_argument("--api-key", help="that clients must send (default: $AGENTRL_API_KEY)")
  serve.add_argument("--slots", type=_count(1), default=64, help="replies at once (default: 64)")
  serve.add_argument("--syntax", help="of tool calls (default: the run's or the model's own)")
  chat.add_argument("--system", help="a system message")
  chat.add_argument("--temperature", type=float, default=0.0, help="(default: 0, which is greedy)")
  chat.add_argument("--max-tokens", type=_count(1), help="in a reply")
  chat.add_argument("--seed", type=int, help="(default: a random one)")


def _add_study_commands(subparsers: Any) -> None:
  ablate = subparsers.add_parser(
    "ablate",
    help="run a study's arms and seeds, or resume it, and judge its claim",
    epilog=f"{_OVERRIDE}KEY=VALUE applies to every run. It exits with 1 if a run failed.",
  )
  ablate.add_argument("--study", required=True, help="a Python file, or a name such as curriculum")
  ablate.add_argument("--workdir", type=_path, help="its directory (default: one under runs/)")
  ablate.add_argument("--seeds", type=_count(1), help="how many (default: the study's)")
  ablate.add_argument(
    "--workers",
    type=_count(1),
    help="runs at once (default: one a core, or 1 with an accelerator or a pretrained model)",
  )
  ablate.add_argument(
    "--shard", type=_shard, default=(0, 1), metavar="I/N", help="make only part I of N, from 0"
  )
  ablate.add_argument(
    "--scores-only", action="store_true", help="faster: runs keep no weights and write no report"
  )
  ablate.add_argument(
    "--pilot",
    type=_gain,
    metavar="EFFECT",
    help="run other seeds (--seeds, or 5), and print how many the study needs to find this gain",
  )
  report = subparsers.add_parser("report", help="compare runs, or show a study, on one HTML page")
  report.add_argument(
    "paths",
    nargs="+",
    type=_path,
    metavar="DIR",
    help="runs, folders of them, one study, or a result of cross-play",
  )
  report.add_argument(
    "--out", type=_path, help="(default: report.html, inside DIR if there is one)"
  )
  report.add_argument("--metric", help="to compare runs by (default: success); a study has its own")


def _add_eval_command(subparsers: Any) -> None:
  command = subparsers.add_parser(
    "eval",
    help="score a run's policy, a Hugging Face model or a server's model on held-out tasks",
    epilog=f"Sampling defaults to the config's eval keys. {_OVERRIDE}KEY=VALUE changes the task.",
  )
  command.add_argument(
    "policy", help="a run directory, a Hugging Face name or folder, or a chat endpoint's URL"
  )
  command.add_argument(
    "others",
    nargs="*",
    default=[],
    metavar="PLAYER",
    help="for cross-play in a game: RUN@STEP, RUN@all, a script such as random, or URL#MODEL",
  )
  command.add_argument(
    "--out", type=_path, help="for cross-play's result (default: cross_play.json in the first run)"
  )
  source = command.add_mutually_exclusive_group()
  source.add_argument("--config", help="a Python file or a name (default: the run's)")
  source.add_argument("--study", default="", help="or the study file that the run came from")
  command.add_argument("--step", type=_step, help=_STEP_HELP)
  command.add_argument("--tasks", type=_count(1), help="the first so many held-out tasks")
  command.add_argument(
    "--samples", type=_count(1), help="of each task (default: 4, or 1 in cross-play)"
  )
  command.add_argument(
    "--k", type=_counts, help="of pass@k and pass^k, as in 1,5 (default: powers of two)"
  )
  command.add_argument("--temperature", type=float, help="0 is greedy")
  command.add_argument("--top-k", type=int)
  command.add_argument("--top-p", type=float)
  command.add_argument("--json", action="store_true", help="print one JSON object")
  command.add_argument(
    "--demonstrations",
    type=_path,
    metavar="FILE",
    help="play training tasks instead, and write the successful episodes for cold_start.data",
  )
  command.add_argument("--keep-unsuccessful", action="store_true", help="write those episodes too")
  endpoint = command.add_argument_group("an OpenAI-compatible endpoint, such as http://HOST/v1")
  endpoint.add_argument("--model", help="the model's name on the server")
  endpoint.add_argument(
    "--key-variable", metavar="NAME", help="the environment variable with its API key, if any"
  )
  endpoint.add_argument(
    "--inline", action="store_true", help="tools' results continue the reply, as in training"
  )
  endpoint.add_argument("--concurrency", type=_count(1), help="episodes at once (default: 16)")
  endpoint.add_argument(
    "--extra-body", type=_object, metavar="JSON", help="fields for each request; null removes one"
  )
  search = command.add_argument_group("test-time search")
  search.add_argument(
    "--search",
    type=lambda text: text.split(","),
    metavar="METHODS",
    help="some of majority,best_of_n,weighted,beam,mcts,a_star",
  )
  search.add_argument(
    "--budgets", type=_counts, help="episodes for a task, or as many steps (default: 1,4,16)"
  )
  search.add_argument("--guide", choices=("prm", "value"), help="(default: prm)")
  search.add_argument("--prm", type=_path, help="another run's PRM, or an exported one")


def _add_environment_commands(subparsers: Any) -> None:
  play = subparsers.add_parser(
    "play",
    help="play an environment yourself, or watch a checkpoint",
    epilog="End a line with a backslash to go on in the next. Ctrl-D leaves.",
  )
  play.add_argument("--config", help="a Python file or a name (default: the run's)")
  player = play.add_mutually_exclusive_group()
  player.add_argument("run", nargs="?", type=_path, help="watch the policy of this run")
  player.add_argument("--workdir", type=_path, help="the same as `run`")
  player.add_argument("--player", help="watch oracle, random, or a baseline such as ucb1")
  play.add_argument(
    "--role", help="take this role in a match, with the run or --player in the rest"
  )
  play.add_argument("--step", type=_step, help=_STEP_HELP)
  play.add_argument("--task", type=_count(0), default=0, help="the held-out task to start with")
  play.add_argument("--episodes", type=_count(1), default=1, help="(default: 1)")
  check = subparsers.add_parser(
    "check", help="test an environment, and score its random player, baselines and oracle"
  )
  check.add_argument("--config", required=True, help="a Python file, or a name such as sokoban")
  check.add_argument(
    "--tasks", type=_count(1), help="held-out tasks to score (default: eval.tasks)"
  )


def _path(text: str) -> Path:
  try:
    return path_of(text)
  except InputError as error:
    raise argparse.ArgumentTypeError(error) from None


def _count(least: int) -> Callable[[str], int]:
  def count(text: str) -> int:
    if int(text) < least:
      raise argparse.ArgumentTypeError(f"it must be {least} or more")
    return int(text)

  return count


def _gain(text: str) -> float:
  with contextlib.suppress(ValueError):
    if 0 < float(text) < float("inf"):
      return float(text)
  raise argparse.ArgumentTypeError("write a gain in the study's score that is above 0, as in 0.05")


def _step(text: str) -> int | str:
  if text != "best" and not text.isdecimal():
    raise argparse.ArgumentTypeError("write a step's number, or best")
  return text if text == "best" else int(text)


def _counts(text: str) -> list[int]:
  if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", text):
    raise argparse.ArgumentTypeError("write positive integers with commas between, as in 1,5")
  return [int(part) for part in text.split(",")]


def _object(text: str) -> dict[str, Any]:
  with contextlib.suppress(ValueError, RecursionError):
    if isinstance(value := json.loads(text), dict):
      return value
  raise argparse.ArgumentTypeError("""write a JSON object, as in '{"seed": null}'""")


def _shard(text: str) -> tuple[int, int]:
  match = re.fullmatch(r"(\d+)/(\d+)", text)
  if not match or int(match[1]) >= int(match[2]):
    raise argparse.ArgumentTypeError("write I/N with I from 0 to N - 1, as in 0/4")
  return int(match[1]), int(match[2])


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
