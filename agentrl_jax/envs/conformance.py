"""This module checks that an environment follows the protocol, and scores scripted policies."""

import contextlib
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Collection, Mapping
from typing import Any

from agentrl_jax.core.errors import InputError, describe, naming
from agentrl_jax.core.faults import Fault, attempt
from agentrl_jax.core.records import Task
from agentrl_jax.envs import checked, match_checks
from agentrl_jax.envs.harness import STRICT_TASKS, Harness, garbage
from agentrl_jax.envs.mixture import members_of, mixture_in
from agentrl_jax.envs.multi_agent import check_roles, multi_agent_in, roles_of
from agentrl_jax.envs.protocol import SHAPING, Environment, Player, players

_Checks = dict[str, tuple[Callable[[Harness], str | None], str]]  # Each needs a method.


@dataclasses.dataclass(frozen=True)
class Score:
  """A score holds a scripted policy's success rate and mean return."""

  success: float
  reward: float


def check_environment(env: Environment[Any], max_turns: int = 50, tasks: int = 32) -> list[str]:
  """This tests an environment on its first held-out tasks, and names the checks that applied.

  It checks that the splits are disjoint, that a seed fixes an episode, that no text makes `step`
  raise, that forks are independent and that the oracle wins. It raises one `InputError` that lists
  every failure. An agent is run only once, up to its first request.

  With roles, an observation must depend only on the state, each role must act, and each without a
  default player must be paid. In a competition the oracle must only do no worse than chance.
  """
  if not (roles_of(env) and mixture_in(env)):
    game = multi_agent_in(env)
    trained = {*game.roles} - {*game.default_players} if game else ()
    return run_checks(env, max_turns, tasks, trained)
  names = []
  for name, member in members_of(env).items():  # Their roles, and so their checks, differ.
    with naming(f"the mixture's member {name}"):
      names += check_environment(member, max_turns, tasks)
  return list(dict.fromkeys(names))


def run_checks(
  env: Environment[Any], max_turns: int, tasks: int, trained: Collection[str]
) -> list[str]:
  """This is `check_environment` for a caller that knows which roles must be paid."""
  checks: _Checks = {
    "the splits share no task": (_splits_are_disjoint, "step"),
    "same seed, same episode": (_is_deterministic, "step"),
    "garbage never raises": (_survives_garbage, "step"),
    "forks are independent": (_forks_are_independent, "fork"),
    "the oracle wins": (_oracle_wins, "oracle"),
  }
  check_roles(env)
  with checked.stopping_on_faults():
    checked.check_attributes(env)
  harness = Harness(env, max_turns, env.tasks("eval")[:tasks])
  failures: list[str] = []
  if roles_of(env):
    del checks["the oracle wins"]
    checks |= _of_matches(env, trained)
  if any(map(env.runs_agent, harness.tasks)):
    checks["the agent calls the model"] = _agent_starts, "step"
  if all(map(env.runs_agent, harness.tasks)):
    del checks["same seed, same episode"], checks["garbage never raises"]
  names = [name for name, (_, method) in checks.items() if env.supports(method)]
  for name in names:
    check = checks[name][0]
    try:
      failure = check(harness)
    except Exception as error:
      # Every check runs episodes, so an exception says nothing of what this one looks for.
      failure = describe(error)
      name = name if check is _survives_garbage else "an episode failed"
    if failure and not any(known.endswith(failure) for known in failures):
      failures.append(f"{name}: {failure}")
  if failures:
    raise InputError("\n  ".join(["The environment fails these checks:", *failures]))
  return names


def score(
  env: Environment[Any],
  player: Player,
  max_turns: int,
  tasks: int,
  others: Callable[[Mapping[str, int], int], Mapping[str, Player]] = lambda roles, index: {},
) -> Score:
  """This runs a scripted policy once on each of the first `tasks` held-out tasks.

  Given a task's roles and its index, `others` returns the players of those that it does not take.
  """
  harness = Harness(env, max_turns, env.tasks("eval")[:tasks])
  successes, returns = [], []
  for index, task in enumerate(harness.tasks):
    success, rewards = harness.outcome(task, player, others(harness.roles(task), index))
    successes.append(success)
    returns.append(sum(sum(parts.values()) for parts in rewards))
  return Score(statistics.fmean(successes), statistics.fmean(returns))


def reward_names(env: Environment[Any], max_turns: int) -> set[str]:
  """This returns the reward parts that the scripted policies and garbage earn on a few tasks."""
  harness = Harness(env, max_turns, env.tasks("eval")[:STRICT_TASKS])
  names: set[str] = set()
  for task, player in itertools.product(harness.playable, [*players(env).values(), garbage]):
    if not isinstance(outcome := attempt(functools.partial(harness.outcome, task, player)), Fault):
      names.update(name for parts in outcome[1] for name in parts)
  return names


def _of_matches(env: Environment[Any], trained: Collection[str]) -> _Checks:
  """Garbage alone may never reach some roles, so only scripted players can show that all act."""
  take_part = functools.partial(match_checks.roles_act_and_are_paid, trained=trained)
  return {
    "observations depend only on the state": (match_checks.observations_follow_the_state, "step"),
    **({"every role acts and is paid": (take_part, "step")} if players(env) else {}),
    "the oracle plays well": (match_checks.oracle_plays_well, "oracle"),
  }


def shows_images(env: Environment[Any]) -> bool:
  """This says whether the prompt of the first held-out task has an image."""
  harness = Harness(env, 1, env.tasks("eval")[:1])
  for task in harness.playable:
    with harness.started(task) as episode:
      return any(message.images for message in episode.prompt or ())
  return False


def _splits_are_disjoint(harness: Harness) -> str | None:
  def content(task: Task) -> str:
    return str([task.data.get("question", task), task.data.get("images")])

  trained = set(map(content, harness.env.tasks("train")[:10_000]))
  shared = [task.id for task in harness.tasks if content(task) in trained]
  return f"task {shared[0]} is in both splits" if shared else None


def _is_deterministic(harness: Harness) -> str | None:
  for task, player in harness.cases():
    # Both are open at once, as in a group, which exposes state kept on the environment itself.
    with harness.started(task) as first, harness.started(task) as second:
      if any(each.run(player) != first.turns for each in (first, second)):
        return f"task {task.id} went two ways. Draw only from `rng`, and keep data in the state."
      if first.prompt != second.prompt:
        return f"task {task.id} has two prompts (text or images). Build them from the task alone."
  return None


def _survives_garbage(harness: Harness) -> None:
  for task in harness.playable:
    harness.played(task, garbage)
  if roles_of(harness.env):
    match_checks.survives_late_garbage(harness)


def _agent_starts(harness: Harness) -> None:
  state, _ = checked.reset(harness.env, next(filter(harness.env.runs_agent, harness.tasks)))
  harness.env.close(state)


def _forks_are_independent(harness: Harness) -> str | None:
  for task, player in harness.cases():
    expected = harness.played(task, player).turns
    with harness.started(task) as episode:
      episode.run(player, len(expected) // 2)
      with contextlib.closing(episode.fork()) as fork:
        if any(each.run(player) != expected for each in (fork, episode)):
          return f"on task {task.id}, a fork and its origin did not both go on as if alone"
  return None


def _oracle_wins(harness: Harness) -> str | None:
  """The oracle must win, or else average its `optimal_value` within four standard errors."""
  env, has_value, gaps = harness.env, harness.env.supports("optimal_value"), []
  for task in [*harness.tasks, *env.tasks("train")[:STRICT_TASKS]]:
    with harness.started(task) as episode:
      value = env.optimal_value(episode.state) if has_value else 0
      turns = episode.run(players(env)["oracle"])
    if not has_value and not turns[-1].success:
      return f"it did not win task {task.id}: after {len(turns)} turn(s), `success` was not set"
    parts = (part for feedback in turns for part in feedback.reward_parts.items())
    gaps.append(sum(reward for name, reward in parts if name != SHAPING) - value)
  gap = has_value and match_checks.significant_mean(gaps)
  return f"its mean return is {gap:+.3f} from `optimal_value`" if gap else None
