"""This module checks that an environment follows the protocol, and scores scripted policies."""

import contextlib
import dataclasses
import functools
import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from agentrl_jax.core.errors import InputError, describe
from agentrl_jax.core.faults import Fault, attempt, finite
from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.envs import checked
from agentrl_jax.envs.protocol import SHAPING, Environment, Player, players, with_ending

_GARBAGE = (
  *"< > </ <answer> </answer> <think> <tool_call> </tool_call> \\boxed{".split(),
  *"{ } [ \" ' ``` || ; #### -".split(),
  *(" ", "\n", "\0", "\ud800", "é", "٣", "²", "-1", "9" * 5000, "x" * 5000, "[" * 5000),
)
# This many held-out tasks are replayed and forked, and the oracle gets this many training tasks.
_STRICT_TASKS = 8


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
  """
  checks: dict[str, tuple[Callable[[_Harness], str | None], str]] = {
    "the splits share no task": (_splits_are_disjoint, "step"),
    "same seed, same episode": (_is_deterministic, "step"),
    "garbage never raises": (_survives_garbage, "step"),
    "forks are independent": (_forks_are_independent, "fork"),
    "the oracle wins": (_oracle_wins, "oracle"),
  }
  with checked.stopping_on_faults():
    checked.check_attributes(env)
  harness = _Harness(env, max_turns, env.tasks("eval")[:tasks])
  failures: list[str] = []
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


def score(env: Environment[Any], player: Player, max_turns: int, tasks: int) -> Score:
  """This runs a scripted policy once on each of the first `tasks` held-out tasks."""
  harness = _Harness(env, max_turns, env.tasks("eval")[:tasks])
  successes, returns = [], []
  for task in harness.tasks:
    turns = harness.scored(task, player)
    successes.append(turns[-1].success)
    returns.append(sum(sum(feedback.reward_parts.values()) for feedback in turns))
  return Score(statistics.fmean(successes), statistics.fmean(returns))


def reward_names(env: Environment[Any], max_turns: int) -> set[str]:
  """This returns the reward parts that the scripted policies and garbage earn on a few tasks."""
  harness = _Harness(env, max_turns, env.tasks("eval")[:_STRICT_TASKS])
  names: set[str] = set()
  for task, player in itertools.product(harness.playable, [*players(env).values(), _garbage]):
    if not isinstance(outcome := attempt(functools.partial(harness.scored, task, player)), Fault):
      names.update(name for feedback in outcome for name in feedback.reward_parts)
  return names


@dataclasses.dataclass(frozen=True)
class _Harness:
  """A harness runs scripted episodes of one environment, on the tasks that the checks share."""

  env: Environment[Any]
  max_turns: int
  tasks: Sequence[Task]

  @property
  def playable(self) -> list[Task]:
    """These are the tasks that run no agent, and so can be played many times."""
    return [task for task in self.tasks if not self.env.runs_agent(task)]

  @contextlib.contextmanager
  def started(self, task: Task) -> Iterator["_Episode"]:
    """This resets the environment for a task, and closes the episode on exit."""
    episode = _Episode(self.env, task, *checked.reset(self.env, task))
    with contextlib.closing(episode):
      yield episode

  def episode(self, task: Task, player: Player) -> tuple[Any, list[Feedback]]:
    """This runs a whole episode, and returns its prompt and each turn's feedback."""
    with self.started(task) as episode:
      return episode.prompt, episode.run(player, self.max_turns)

  def scored(self, task: Task, player: Player) -> list[Feedback]:
    """This returns an episode's feedback as training has it, with any score for a truncated one."""
    with self.started(task) as episode:
      *turns, last = episode.run(player, self.max_turns)
      ending = None if last.done else checked.score_truncated(self.env, episode.state)
      return [*turns, with_ending(last, ending)]

  def cases(self) -> list[tuple[Task, Player]]:
    """This pairs a few tasks with each scripted policy, or with garbage if there is none."""
    known = list(players(self.env).values()) or [_garbage]
    return [(task, player) for task in self.playable[:_STRICT_TASKS] for player in known]


@dataclasses.dataclass
class _Episode:
  """This is an episode in progress. Its random draws depend only on its task and turn."""

  env: Environment[Any]
  task: Task
  state: Any
  prompt: Any
  turns: list[Feedback] = dataclasses.field(default_factory=list)

  def run(self, player: Player, until: int) -> list[Feedback]:
    """This steps the episode until it ends or has `until` turns, and returns all its feedback."""
    while len(self.turns) < until and not (self.turns and self.turns[-1].done):
      address = self.task.id, len(self.turns)
      action = player(self.state, rng_at(*address, "player"))
      self.state, feedback = checked.step(self.env, self.state, action, rng_at(*address, "luck"))
      finite(feedback.reward_parts)
      self.turns.append(feedback)
    return self.turns

  def close(self) -> None:
    """This lets the environment release the episode's state."""
    self.env.close(self.state)


def _garbage(state: Any, rng: random.Random) -> str:
  return "".join(rng.choices(_GARBAGE, k=rng.randrange(5)))


def _splits_are_disjoint(harness: _Harness) -> str | None:
  def content(task: Task) -> str:
    return str(task.data.get("question", task))

  trained = set(map(content, harness.env.tasks("train")[:10_000]))
  shared = [task.id for task in harness.tasks if content(task) in trained]
  return f"task {shared[0]} is in both splits" if shared else None


def _is_deterministic(harness: _Harness) -> str | None:
  for task, player in harness.cases():
    # Both are open at once, as in a group, which exposes state kept on the environment itself.
    with harness.started(task) as first, harness.started(task) as second:
      if any(each.run(player, harness.max_turns) != first.turns for each in (first, second)):
        return f"task {task.id} went two ways. Draw only from `rng`, and keep data in the state."
      if first.prompt != second.prompt:
        return f"task {task.id} has two prompts. Build the world from the task alone."
  return None


def _survives_garbage(harness: _Harness) -> None:
  for task in harness.playable:
    harness.episode(task, _garbage)


def _agent_starts(harness: _Harness) -> None:
  state, _ = checked.reset(harness.env, next(filter(harness.env.runs_agent, harness.tasks)))
  harness.env.close(state)


def _forks_are_independent(harness: _Harness) -> str | None:
  for task, player in harness.cases():
    expected = harness.episode(task, player)[1]
    with harness.started(task) as episode:
      episode.run(player, len(expected) // 2)
      state = harness.env.fork(episode.state)
      fork = dataclasses.replace(episode, state=state, turns=list(episode.turns))
      with contextlib.closing(fork):
        if any(each.run(player, harness.max_turns) != expected for each in (fork, episode)):
          return f"on task {task.id}, a fork and its origin did not both go on as if alone"
  return None


def _oracle_wins(harness: _Harness) -> str | None:
  """The oracle must win, or else average its `optimal_value` within four standard errors."""
  env, has_value, gaps = harness.env, harness.env.supports("optimal_value"), []
  for task in [*harness.tasks, *env.tasks("train")[:_STRICT_TASKS]]:
    with harness.started(task) as episode:
      value = env.optimal_value(episode.state) if has_value else 0
      turns = episode.run(players(env)["oracle"], harness.max_turns)
    if not has_value and not turns[-1].success:
      return f"it did not win task {task.id}: after {len(turns)} turn(s), `success` was not set"
    parts = (part for feedback in turns for part in feedback.reward_parts.items())
    gaps.append(sum(reward for name, reward in parts if name != SHAPING) - value)
  gap, error = statistics.fmean(gaps), statistics.pstdev(gaps) / len(gaps) ** 0.5
  wrong = has_value and abs(gap) > 4 * error + 1e-9
  return f"its mean return is {gap:+.3f} from `optimal_value`" if wrong else None
