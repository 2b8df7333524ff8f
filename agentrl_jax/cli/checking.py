"""This module is the command `agentrl check`, which tests an environment without a model."""

import argparse
import functools
from collections.abc import Mapping
from typing import Any

from agentrl_jax.analysis.tables import Table
from agentrl_jax.cli.configs import config_of, parts_of
from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.records import POLICY
from agentrl_jax.core.roles import is_trained
from agentrl_jax.data.steps import read_examples
from agentrl_jax.envs import Environment, checked, conformance
from agentrl_jax.envs.mixture import members_of
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.envs.protocol import Player, players
from agentrl_jax.parts.tree import Parts
from agentrl_jax.text.chat import CANNOT_SEE
from agentrl_jax.text.native_calls import syntax_named


def check(args: argparse.Namespace) -> None:
  """This tests a config's environment, and prints the scores of its built-in players."""
  parts = parts_of(config_of(args.config, args.overrides), args.overrides)
  members, reward = members_of(whole := parts.build_environment()), parts.reward
  turns, tasks = parts.rollout.max_turns, -(-(args.tasks or parts.eval.tasks) // len(members))
  parts.roles.check(parts, whole, trains=True)
  chosen = parts.roles.lineup(whole, trains=True).players
  teaches = any(getattr(hook, "adds_advantages", False) for hook in parts.hooks)
  has_terms = reward.terms or reward.group_terms or reward.judge or teaches
  trained = [x for x in roles_of(whole) if is_trained(chosen.get(x, POLICY)) and not has_terms]
  _read_stored_episodes(parts, whole)
  for member, env in members.items():
    with naming(member and f"the mixture's member {member}"):
      passed = conformance.run_checks(env, turns, min(tasks, 64), trained)
      if conformance.shows_images(env) and not parts.env.sees():
        raise InputError(CANNOT_SEE)
      print(f"{member}: " * bool(member) + f"Passed: {'; '.join(passed)}.")
      with checked.stopping_on_faults():
        (_print_roles if roles_of(env) else _print_players)(env, turns, tasks)


def _read_stored_episodes(parts: Parts, env: Environment[Any]) -> None:
  for split, path in vars(parts.plan.offline).items() if parts.plan.offline else ():
    with naming(f"offline.{split}"):
      syntax = syntax_named(getattr(env, "syntax", parts.env.syntax))
      if found := path and read_examples(path, syntax, parts.env.columns, parts.env.sees):
        print(f"offline.{split} has {len(found)} episodes.")


def _print_players(env: Environment[Any], turns: int, tasks: int) -> None:
  for name, player in players(env).items():
    score = conformance.score(env, player, turns, tasks)
    print(f"{name:>8}: success {score.success:.1%}, return {score.reward:.3f}", flush=True)


def _print_roles(env: Environment[Any], turns: int, tasks: int) -> None:
  """Each scripted player takes each role, beside itself and beside the random player."""
  known, rows, has_winner = players(env), [], False

  def others(role: str, other: Player, roles: Mapping[str, int], index: int) -> dict[str, Player]:
    return {name: other for name in roles if name != role}

  for name, player in known.items():
    for other in (x for x in known if x in (name, "random")):
      seatings = (functools.partial(others, role, known[other]) for role in roles_of(env))
      scores = [conformance.score(env, player, turns, tasks, seating) for seating in seatings]
      has_winner |= any(x.success for x in scores)
      rows.append([name, other, *(f"{x.success:.1%} ({x.reward:+.3f})" for x in scores)])
  if rows:
    print("Success (return) of a player in each role, on held-out tasks:")
    print(Table(["player", "other roles", *roles_of(env)], rows).text(), flush=True)
  if rows and not has_winner:
    print("No role ever succeeded. A match that has a winner must set Feedback.winners or success.")
