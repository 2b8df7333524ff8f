"""This module is the command `agentrl eval`, which scores a policy on held-out tasks."""

import argparse
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentrl_jax.analysis import attempts, metrics
from agentrl_jax.cli import demonstrating, remote, searches
from agentrl_jax.cli.arguments import is_endpoint
from agentrl_jax.cli.configs import ENVIRONMENT_SECTIONS, config_of, parts_of
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import StopReason
from agentrl_jax.core.saved_steps import split_name, step_of
from agentrl_jax.inference.remote.messages import call_syntax
from agentrl_jax.runs import saved
from agentrl_jax.training import evaluation


def evaluate(args: argparse.Namespace, overrides: dict[str, str]) -> None:
  """This prints the scores of a run, a Hugging Face model, a server's model or a search."""
  _check_flags(args)
  is_remote = is_endpoint(args.policy)
  samples, workdir = args.samples or 4, Path(args.policy).expanduser()
  ks = sorted({*(args.k or [samples, *(2**n for n in range(samples.bit_length()))])})
  if ks[-1] > samples:
    raise InputError(f"--k={ks[-1]} needs as many attempts at each task. Raise --samples.")
  flags = {key: vars(args)[key] for key in ("tasks", "temperature", "top_k", "top_p")}
  overrides |= {f"eval.{key}": str(value) for key, value in flags.items() if value is not None}
  if (run := None if is_remote else split_name(args.policy)) and run[1] is not None:
    workdir, args.policy, args.step = run[0], str(run[0]), run[1]
  if not (is_run := bool(run)) and not is_remote:
    if not args.config or args.step is not None:
      raise InputError(
        f"There is no run in {workdir}. For a Hugging Face model, add --config to say what it "
        "should play, and no --step."
      )
    overrides |= {"model.source": args.policy, "lora.rank": "0"}
  sections = ENVIRONMENT_SECTIONS + ("prm.",) * bool(args.search)
  config = config_of(args.config or workdir, overrides, study=args.study, sections=sections)
  # A search's keys are read once --search has turned it on.
  given = {key: text for key, text in overrides.items() if not key.startswith("eval.search.")}
  parts = parts_of(config, given, for_run=is_run)
  step = step_of(workdir, args.step) if is_run else None
  server = remote.engine_of(args, parts) if is_remote else None
  try:
    env = parts.build_environment(resolve=call_syntax if server else None)
  except InputError as error:
    hint = "\nIf the run has parts of your own, give the --config or --study file that holds them."
    raise InputError(f"{error}{hint * (not args.config and not args.study)}") from error
  if args.search:
    searches.evaluate(args, config, env, step)
    return
  policy = server or (
    saved.load_pretrained(parts.model) if step is None else saved.load_policy(workdir, step)
  )

  split, started = "train" if args.demonstrations else "eval", time.perf_counter()
  tasks = dict(enumerate(env.tasks(split)[: parts.eval.tasks]))
  groups = evaluation.play_out(parts, env, policy, tasks, samples, split)
  episodes = metrics.episodes_of(groups)
  summary = {"policy": args.policy, "step": step, "samples": samples, **vars(parts.eval.sampling)}
  summary |= {"model": args.model} if server else {}
  if path := args.demonstrations:  # They are kept even if an outage failed most episodes.
    count = demonstrating.write(path, episodes, env, unsuccessful=args.keep_unsuccessful)
    summary |= {"split": split, "demonstrations": count}
  if reason := metrics.why_most_failed(episodes):
    too_long = not (is_run or server) and any(
      e.stop is StopReason.PROMPT_TOO_LONG for e in episodes
    )
    hint = ". For a policy that was trained from scratch, add --config.env.instructions=false."
    kept = f"\n{path} has {count} episode(s)." if path and count else ""
    raise InputError(f"In evaluation, {reason}{hint * too_long}{kept}")
  if server:
    remote.warn_of_handicaps(episodes, inline=args.inline)
  summary |= attempts.summarize(groups, ks, env.same_answer)
  summary["seconds"] = round(time.perf_counter() - started, 1)
  print(json.dumps(summary) if args.json else _as_text(summary))


def _check_flags(args: argparse.Namespace) -> None:
  if args.search and (args.samples or args.k):
    raise InputError("--samples and --k are for plain attempts. With --search, give --budgets.")
  if not args.search and (args.budgets or args.guide or args.prm):
    raise InputError("--budgets, --guide and --prm are for a search. Add --search, as in beam.")
  if args.search and args.demonstrations:
    raise InputError("--demonstrations are written from plain attempts. Leave out --search.")
  remote.check_flags(args)
  if args.demonstrations:
    demonstrating.check_path(args.demonstrations)
  elif args.keep_unsuccessful:
    raise InputError("--keep-unsuccessful needs a file for the episodes. Add --demonstrations.")


def _as_text(s: Mapping[str, Any]) -> str:
  step, vote = "" if s["step"] is None else f" at step {s['step']}", s["majority_vote"]
  lines = {
    "success": "{:.1%}, with a 95% interval of {:.1%} to {:.1%}".format(
      s["success"], *s["success_interval"]
    ),
    **{
      name: ", ".join(f"{chance:.1%} (k={k})" for k, chance in s[name].items())
      for name in ("pass@k", "pass^k")
    },
    "majority vote": "none: no episode ended in an answer" if vote is None else f"{vote:.1%}",
    "an episode": "reward {reward:.3g}, {turns:.1f} turns, {tool_calls:.1f} tool calls".format(**s),
    "cost": "{sampled_tokens:.0f} sampled and {input_tokens:.0f} input tokens an episode, "
    "{seconds} s in all".format(**s),
  }
  if s["failed_episodes"]:
    lines["failed"] = f"{s['failed_episodes']} episode(s), on an error, an outage or a long prompt"
  if (count := s.get("demonstrations")) is not None:
    lines["demonstrations"] = f"{count} episode(s)" if count else "none, so no file was written"
  name = f"{s['model']} at " if "model" in s else ""
  head = "{0}{policy}{1}: {tasks} {2} tasks x {samples}, at temperature {temperature:g}"
  head = head.format(name, step, "training" if "split" in s else "held-out", **s)
  return "\n".join([head, *(f"{k:>14}  {text}" for k, text in lines.items())])
