"""This module is the command `agentrl eval`, which scores a policy on held-out tasks."""

import argparse
import dataclasses
import json
import logging
import math
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.analysis import attempts, metrics
from agentrl_jax.analysis.roles import of_matches
from agentrl_jax.cli import cross_playing, demonstrating, entrants, remote, searches
from agentrl_jax.cli.arguments import is_endpoint
from agentrl_jax.cli.configs import ENVIRONMENT_SECTIONS, config_of, parts_of
from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.paths import path_of
from agentrl_jax.core.records import POLICY, StopReason
from agentrl_jax.core.saved_steps import split_name, split_player, step_of
from agentrl_jax.envs import Environment
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.inference.remote.messages import call_syntax
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.parts.roles import REFERENCE
from agentrl_jax.parts.tree import Parts
from agentrl_jax.rollout.lineup import LEAGUE
from agentrl_jax.runs import saved
from agentrl_jax.text.terminal import printable
from agentrl_jax.training import evaluation
from agentrl_jax.training.evaluator import Played, subsets_of, why_failed
from agentrl_jax.training.measuring import Measurer
from agentrl_jax.training.roster import Roster, roster_of_run, snapshots_of

_log = logging.getLogger(__name__)


def evaluate(args: argparse.Namespace, overrides: dict[str, str]) -> None:
  """This prints the scores of a run, a Hugging Face model, a server's model or a search."""
  flags = {key: vars(args)[key] for key in ("tasks", "temperature", "top_k", "top_p")}
  overrides |= {f"eval.{key}": str(value) for key, value in flags.items() if value is not None}
  names = [name for given in (args.policy, *args.others) for name in entrants.expanded(given)]
  if names != [args.policy]:
    cross_playing.evaluate(args, names, overrides)
    return
  _check_flags(args)
  is_remote = is_endpoint(args.policy)
  args.policy, player = (args.policy, "") if is_remote else split_player(args.policy)
  samples, workdir = args.samples or 4, path_of(args.policy)
  ks = sorted({*(args.k or [samples, *(2**n for n in range(samples.bit_length()))])})
  if ks[-1] > samples:
    raise InputError(f"--k={ks[-1]} needs as many attempts at each task. Raise --samples.")
  if (run := None if is_remote else split_name(args.policy)) and run[1] is not None:
    workdir, args.policy, args.step = run[0], str(run[0]), run[1]
  if not (is_run := bool(run)) and not is_remote:
    if not args.config or args.step is not None:
      raise InputError(
        f"There is no run in {workdir}. For a Hugging Face model, add --config to say what it "
        "should play, and no --step."
      )
    overrides |= {"model.source": args.policy}
  sections = ENVIRONMENT_SECTIONS + ("prm.",) * bool(args.search)
  config = config_of(args.config or workdir, overrides, study=args.study, sections=sections)
  # A search's keys are read once --search has turned it on.
  given = {key: text for key, text in overrides.items() if not key.startswith("eval.search.")}
  parts = parts_of(config, given, for_run=is_run)
  step = step_of(workdir, args.step) if is_run else None
  server = remote.engine_of(args, parts) if is_remote else None
  sets = {"": parts, **({} if args.search or args.demonstrations else parts.eval_sets)}
  envs, built = {}, list[Any]()
  try:
    for name, own in sets.items():
      with naming(name and f"eval.sets.{name}"):
        envs[name] = own.build_environment(call_syntax if server else None, built)
  except InputError as error:
    hint = "\nIf the run has parts of your own, give the --config or --study file that holds them."
    raise InputError(f"{error}{hint * (not args.config and not args.study)}") from error
  for name, own in sets.items():
    with naming(name and f"eval.sets.{name}"):
      own.roles.check(own, envs[name], trains=not name)
  if args.search and (player or roles_of(envs[""])):
    raise InputError("--search is for a run's policy as the only agent, and not for roles.")
  if args.search:
    searches.evaluate(args, config, envs[""], step)
    return
  lineups = [own.roles.lineup(envs[name], trains=False) for name, own in sets.items()]
  if step is None:  # Such a model is like a run at step 0, whose players are all equal.
    equal = [POLICY, *(name for each in lineups for name in each.own_players)]
    equal += [] if server else [REFERENCE]
    roster = Roster(parts, dict.fromkeys(equal, server or saved.load_pretrained(parts.model)))
  else:
    roster = roster_of_run(parts, workdir, step, player)
  policy = roster.models([POLICY])[POLICY]

  split, started = "train" if args.demonstrations else "eval", time.perf_counter()
  played, measure = {}, _measurer(parts, envs[""], policy.chat)
  for name, own in sets.items():
    tasks = dict(enumerate(envs[name].tasks(split)[: own.eval.tasks]))
    played[name] = evaluation.play_out(own, envs[name], roster, tasks, samples, split)
  episodes = [episode for groups in played.values() for episode in metrics.episodes_of(groups)]
  summary = {"policy": args.policy, "step": step, "samples": samples, **vars(parts.eval.sampling)}
  summary |= {"model": args.model} if server else {}
  summary |= {"player": player} if player else {}
  if roles := roles_of(envs[""]):
    players = dataclasses.replace(lineups[0], opponent="").seated(roles, 0)
    opponent = "" if lineups[0].opponent == LEAGUE else lineups[0].opponent  # The policy stands in.
    summary |= {"players": players, "opponent": opponent}
  if path := args.demonstrations:  # They are kept even if an outage failed most episodes.
    count = demonstrating.write(path, episodes, envs[""], unsuccessful=args.keep_unsuccessful)
    summary |= {"split": split, "demonstrations": count}
  if reason := why_failed(played):
    too_long = not (is_run or server) and any(
      e.stop is StopReason.PROMPT_TOO_LONG for e in episodes
    )
    hint = ". For a policy that was trained from scratch, add --config.env.instructions=false."
    kept = f"\n{path} has {count} episode(s)." if path and count else ""
    raise InputError(f"{reason}{hint * too_long}{kept}")
  if server:
    remote.warn_of_handicaps(episodes, inline=args.inline)
  summary |= _scores(played, envs, ks, measure)
  snapshots = [] if step is None else snapshots_of(parts, workdir, step, player)
  for name, own in sets.items():
    for metric, value in evaluation.exact_scores(own, envs[name], roster, snapshots).items():
      summary.setdefault("exact_metrics", {})[f"set/{name}/" * bool(name) + metric] = value
  summary["seconds"] = round(time.perf_counter() - started, 1)
  print(json.dumps(summary) if args.json else _as_text(summary))


def _check_flags(args: argparse.Namespace) -> None:
  if args.search and (args.samples or args.k):
    raise InputError("--samples and --k are for plain attempts. With --search, give --budgets.")
  if not args.search and (args.budgets or args.guide or args.prm):
    raise InputError("--budgets, --guide and --prm are for a search. Add --search, as in beam.")
  if args.search and args.demonstrations:
    raise InputError("--demonstrations are written from plain attempts. Leave out --search.")
  if args.out:
    raise InputError("--out is for cross-play. Name a second player, or use --json.")
  remote.check_flags(args)
  if args.demonstrations:
    demonstrating.check_path(args.demonstrations)
  elif args.keep_unsuccessful:
    raise InputError("--keep-unsuccessful needs a file for the episodes. Add --demonstrations.")


def _measurer(parts: Parts, env: Environment[Any], chat: Any) -> Measurer:
  """This leaves out any of the user's metrics that cannot be built, since the rest is of use."""

  def load_model(source: str) -> Any:
    raise InputError(f"It needs the model {source}, which only a run loads.")

  resources, functions = LoopResources(env, chat, load_model, parts.rollout, None), {}
  for name, part in parts.log.metrics.items():
    try:
      functions[name] = resources.limited(part.build(resources))
    except InputError as error:
      _log.warning(f"custom/{name} is left out. {error}")
  return Measurer(functions)


def _scores(
  played: Played, envs: Mapping[str, Environment[Any]], ks: Sequence[int], measure: Measurer
) -> dict[str, Any]:
  """This summarises the main tasks, and under `subsets` those of each member and each set."""
  scores = {}
  for prefix, groups in subsets_of(played).items():
    same = envs[metrics.split_name(prefix).eval_set].same_answer
    custom = measure.custom(metrics.episodes_of(groups)) | of_matches(groups)
    known = {name: None if math.isnan(value) else value for name, value in custom.items()}
    scores[prefix.removesuffix("/")] = attempts.summarize(groups, ks, same) | known
  return scores.pop("") | ({"subsets": scores} if scores else {})


def _as_text(s: Mapping[str, Any]) -> str:
  step, vote = "" if s["step"] is None else f" at step {s['step']}", s["majority_vote"]
  lines = {
    "success": _success(s),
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
  lines |= _of_roles(s)
  for name in (name for name in s if name.startswith(("custom/", "info/"))):
    lines[name] = "unknown" if s[name] is None else f"{s[name]:.3g}"
  lines |= {name: f"{value:.3g}" for name, value in s.get("exact_metrics", {}).items()}
  for name, own in s.get("subsets", {}).items():
    lines[name] = f"{_success(own)}, on {own['tasks']} tasks"
  if (count := s.get("demonstrations")) is not None:
    lines["demonstrations"] = f"{count} episode(s)" if count else "none, so no file was written"
  name = f"{s['model']} at " if "model" in s else ""
  head = "{0}{policy}{1}: {tasks} {2} tasks x {samples}, at temperature {temperature:g}"
  step += f", with {s['player']} as the policy" if "player" in s else ""
  head = head.format(name, step, "training" if "split" in s else "held-out", **s)
  width = max(14, *map(len, lines))
  return "\n".join([head, *(f"{k:>{width}}  {text}" for k, text in lines.items())])


def _of_roles(s: Mapping[str, Any]) -> dict[str, str]:
  """This returns the lines on who played, and on each role and each trained player."""
  if "players" not in s:
    return {}
  seats = ", ".join(f"{role}: {player}" for role, player in s["players"].items())
  if s["opponent"]:
    seats += f". The policy takes one of its roles in turn, and {s['opponent']} the others"
  lines = {"players": printable(seats)}
  if "losses" in s:
    lines["losses"] = f"{s['losses']:.1%}"
  for own in (found[1] for key in s if (found := re.fullmatch("((role|player)/.*)/success", key))):
    values = (s[f"{own}/{name}"] for name in ("success", "reward", "turns"))
    lines[own] = "success {:.1%}, reward {:.3g}, {:.1f} turns".format(*values)
  return lines


def _success(scores: Mapping[str, Any]) -> str:
  interval = "{:.1%} to {:.1%}".format(*scores["success_interval"])
  return f"{scores['success']:.1%}, with a 95% interval of {interval}"
