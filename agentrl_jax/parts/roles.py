"""This module declares who plays each role of a multi-agent environment, and checks that choice."""

import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.faults import attempt
from agentrl_jax.core.parts import Part, Slot, when
from agentrl_jax.core.records import POLICY, Task
from agentrl_jax.core.roles import OWN, is_trained, role_of
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.core.settings import FLAG, OPTIONS, TEXT, Scope, dict_of, integer, setting
from agentrl_jax.envs.match import Match
from agentrl_jax.envs.mixture import check_name, members_of
from agentrl_jax.envs.multi_agent import check_roles, multi_agent_in, roles_of
from agentrl_jax.envs.protocol import Environment, Player, players
from agentrl_jax.envs.wrappers import innermost_state
from agentrl_jax.parts.estimators import ESTIMATORS
from agentrl_jax.rollout import league
from agentrl_jax.rollout.lineup import ENDPOINTS, LEAGUE, Lineup

REFERENCE, FROZEN = "reference", "frozen:"
_TRIAL_MATCHES = 8
_log = logging.getLogger(__name__)
_ESTIMATORS = Slot(
  {},
  OPTIONS,
  "The advantage estimator of each role that does not use `advantage.name`.",
  "roles.estimators",
  takes=ESTIMATORS.takes,
  parts=ESTIMATORS.parts,
  section=ESTIMATORS.prefix,
)


def _has_league(values: Mapping[str, Any]) -> bool:
  return LEAGUE in (values["roles.opponent"], *values["roles.players"].values())


class LeagueSettings(Part):
  """A league's opponents are the policy's own earlier checkpoints, which the run keeps."""

  section = "league"
  every: int = setting(10, integer(1), "Steps between the snapshots that join the pool.")
  size: int = setting(20, integer(1), "The pool keeps so many of the newest snapshots.")
  opponents: int = setting(2, integer(1), "Snapshots that a step draws. Each takes an engine.")
  prioritized: bool = setting(False, FLAG, "A snapshot's chance is (1 - win rate against it)^2.")


class Roles(Part):
  """These settings give each role a player, in training and in evaluation."""

  section = "roles"
  players: Mapping[str, str] = setting(
    {}, dict_of(TEXT), "Each role's [player](multi_agent.md#players). By default it is `policy`."
  )
  opponent: str = setting(
    "", TEXT, "If set, this player takes all trained roles but one, which changes by group."
  )
  swap_every: int = setting(0, integer(0), "Players move to the next role after so many steps.")
  estimators: Mapping[str, Part] = _ESTIMATORS.field()
  league: LeagueSettings | None = when(_has_league, "the player `league`", LeagueSettings).field()
  eval_players: Mapping[str, str] = setting(
    {},
    dict_of(TEXT),
    "These replace `roles.players` in evaluation.",
    "eval.players",
    scope=Scope.RL,
  )
  eval_opponent: str = setting(
    "", TEXT, "This replaces `roles.opponent` in evaluation.", "eval.opponent", scope=Scope.RL
  )
  key_variable: str = setting(
    "",
    TEXT,
    "The environment variable that holds the API key of a player or a policy on a server.",
    scope=Scope.RL,
    resumable=True,
  )

  def lineup(
    self, env: Environment[Any], *, trains: bool, start: int = 0, staleness: int = 0
  ) -> Lineup:
    """This returns the lineup of training or of evaluation. It loads no model.

    It raises `InputError` for a role that the environment lacks, or that has no player.
    """
    roles, named = roles_of(env), {**self.players, **({} if trains else self.eval_players)}
    opponent = self.opponent if trains else self.eval_opponent or self.opponent
    chosen = _default_players(env) | {role: x for role, x in named.items() if role in roles}
    chosen = {role: f"{OWN}{role}" if x == "own" else x for role, x in chosen.items()}
    opponent = (f"{OWN}opponent" if opponent == "own" else opponent) * bool(roles)
    scripts: dict[str, Player] = {}
    for role, name in chosen.items():
      scripts |= script_named(env, name, f"The role {role}")
    scripts |= script_named(env, opponent, "The opponent") if opponent else {}
    timing: Any = {"start": start, "staleness": staleness}
    pool = league.League(**vars(self.league), **timing) if self.league else None
    return Lineup(chosen, opponent, self.swap_every, pool, scripts, members=len(members_of(env)))

  def check(
    self,
    parts: Any,
    env: Environment[Any],
    *,
    trains: bool,
    inherited: Mapping[str, str] | None = None,
  ) -> None:
    """This raises `InputError` unless each role is known, has a player and, if trained, is paid.

    An evaluation set passes the `eval.players` that it `inherited`, whose roles it need not have.
    """
    check_roles(env)
    roles = roles_of(env)
    inherited = {} if trains else self.eval_players if inherited is None else inherited
    by_role: dict[str, Any] = {"eval.players": [x for x in self.eval_players if x not in inherited]}
    by_role |= (
      {"roles.players": self.players, "roles.estimators": self.estimators} if trains else {}
    )
    for key, named in by_role.items():
      if unknown := [role for role in named if role not in roles]:
        known = f"only {', '.join(roles)}" if roles else "no roles"
        raise InputError(f"{key} names the role {unknown[0]}, but the environment has {known}.")
    keys = {"roles.opponent": self.opponent, "eval.opponent": self.eval_opponent}
    for key, value in (keys | {"roles.swap_every": self.swap_every}).items() if trains else ():
      if value and not any(len(roles_of(member)) > 1 for member in members_of(env).values()):
        raise InputError(
          f"{key} needs an environment with two roles or more. Choose one, or unset it."
        )
    if not roles:
      return
    training, evaluation = (self.lineup(env, trains=x) for x in (trains, False))
    if trains and (strangers := {x for x in evaluation.models - training.models if is_trained(x)}):
      raise InputError(
        f"Evaluation names the player {min(strangers)}, which has no role in training."
      )
    for lineup, key in [(training, "roles")] * trains + [(evaluation, "eval")]:
      _check_lineup(lineup, env, key)
    if problem := next(self._conflicts(parts, roles), None):
      raise InputError(problem)
    reward, teaches = parts.reward, any(getattr(x, "adds_advantages", False) for x in parts.hooks)
    if training.own_players and getattr(parts.prm, "compares_with_sampler", False):
      raise InputError(
        f"This PRM compares an episode with the policy that sampled it, so it cannot score "
        f"{training.own_players[0]}. Choose another prm.name, or give that role to the policy."
      )
    for member in members_of(env).values() if trains else ():
      for role in _unpaid(member, training, parts.rollout.max_turns):
        problem = (
          f"The role {role} is trained, but no trial match paid it. Name it in Feedback.payoffs, "
          f"if only with 0, or freeze it with roles.players.{role}=reference."
        )
        if not (reward.terms or reward.group_terms or reward.judge or teaches):
          raise InputError(problem)
        _log.warning(f"{problem} It learns only from the reward terms or the teacher.")

  def _conflicts(self, parts: Any, roles: Mapping[str, int]) -> Iterator[str]:
    for role, estimator in self.estimators.items():
      if parts.rollout.group_size * roles.get(role, 1) < (size := estimator.needs.group_size):
        yield f"rollout.group_size must be {size} or more: {role}'s estimator compares episodes."
    for choice, is_on in (
      ("env.block", any(each.env.block for each in (parts, *parts.members.values()))),
      ("rollout.partial_tasks", parts.rollout.partial),
      (
        "A hint or a closed book, under guidance,",
        parts.plan.gives_hints
        or parts.plan.closed_book
        or any(hasattr(x, "hard") for x in parts.filters),
      ),
      ("memory.name", parts.memory),
      ("replay.demonstration", parts.rollout.demonstrated),
      ("cold_start.hint_rate", parts.cold_start.hint_rate),
      ("replay.oracle", parts.replay and parts.replay.oracle),
      ("eval.search", parts.eval.search),
    ):
      if is_on:
        yield f"{choice} is for one agent, and this environment has roles. Turn it off."


def _default_players(env: Environment[Any]) -> dict[str, str]:
  found: dict[str, str] = {}
  for inner in filter(None, map(multi_agent_in, members_of(env).values())):
    if unknown := [role for role in inner.default_players if role not in inner.roles]:
      raise InputError(f"`default_players` names the role {unknown[0]}, which is not in `roles`.")
    if LEAGUE in inner.default_players.values():
      raise InputError("`default_players` cannot name a league. Set roles.opponent=league.")
    found |= inner.default_players
  return found


def script_named(env: Environment[Any], name: str, whose: str) -> dict[str, Player]:
  """This returns a player's function by its name, or nothing if the player is a model."""
  if name.startswith(OWN):
    with naming(whose):
      check_name(name)
  if name in (POLICY, REFERENCE, LEAGUE) or name.startswith((OWN, FROZEN, *ENDPOINTS)):
    return {}
  if name in (known := players(env)):
    return {name: known[name]}
  if ":" not in name:
    offered = ", ".join([POLICY, "own", REFERENCE, LEAGUE, *known])
    raise InputError(
      f"{whose} has no player{f' called {name}' * bool(name)}. Choose one of {offered}, "
      f"{FROZEN}RUN@STEP, module:function or http://HOST/v1#MODEL."
    )
  function = plugins.checked_function(whose, plugins.resolve(whose, name, ()), ("state", "rng"))
  return {name: lambda state, rng: function(innermost_state(env, state), rng)}


def _check_lineup(lineup: Lineup, env: Environment[Any], section: str) -> None:
  """A run whose opponent or policy never plays would silently train something else."""
  counts, has_policy = [], False
  for member in members_of(env).values():
    seated = [lineup.players.get(role, POLICY) for role in roles_of(member)] or [POLICY]
    counts.append(sum(map(is_trained, seated)))
    has_policy |= POLICY in seated
    if not counts[-1]:
      raise InputError(f"{section}.players gives no role to the policy. Give it one.")
  if section == "roles" and not has_policy:
    raise InputError("roles.players gives no role to the policy, which a run saves. Give it one.")
  if lineup.opponent and max(counts) < 2:
    raise InputError(
      f"The opponent {lineup.opponent} takes all trained roles but one, and there is only one. "
      f"Unset {section}.opponent, or train two roles."
    )


def _unpaid(env: Environment[Any], lineup: Lineup, max_turns: int) -> list[str]:
  """This lists the trained roles that a few matches of each scripted player never pay."""
  roles, acted, paid = roles_of(env), set[str](), set[str]()

  def trial(task: Task, player: Player) -> None:
    match = Match(env, task)
    try:
      match.play(dict.fromkeys(roles, player), rng_at("trial", task.id), max_turns)
    finally:
      env.close(match.state)
    acted.update(map(role_of, match.order))
    paid.update(match.paid)

  for task in env.tasks("train")[:_TRIAL_MATCHES] if roles else ():
    for player in players(env).values():
      attempt(functools.partial(trial, task, player))  # Rollouts will report a fault.
  return [x for x in roles if x in acted - paid and is_trained(lineup.players.get(x, POLICY))]
