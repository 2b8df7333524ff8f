"""This module has environments that delegate their calls to another environment."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.core.deadlines import call_limited
from agentrl_jax.core.plugins import name_of
from agentrl_jax.core.records import Criterion, Feedback, Task
from agentrl_jax.envs.protocol import ContextFormat, Environment, Player, Prompt, State, TurnLimits
from agentrl_jax.text.chat import ChatFormat


class Wrapper(Environment[State]):
  """A wrapper delegates to `env`, and shares its attributes.

  A public attribute that the wrapper lacks, such as a user's own method, is read from `env` as it
  is, without a time limit. A subclass overrides `_inner` or `_owner` if another environment handles
  a state or a task.
  """

  env: Environment[Any]

  def __getattr__(self, name: str) -> Any:
    # Copying and unpickling look for hooks before `env` is set, and a property may have raised.
    if name.startswith("_") or name == "env" or hasattr(type(self), name):
      return object.__getattribute__(self, name)
    return getattr(self.env, name)

  def _inner(self, state: State) -> tuple[Environment[Any], Any]:
    """This returns the environment that handles a state, and that environment's own state."""
    return self.env, state

  def _owner(self, task: Task) -> Environment[Any]:
    """This returns the environment that handles a task."""
    return self.env

  def _call(self, env: Environment[Any], method: str, *args: Any) -> Any:
    return getattr(env, method)(*args)

  def _delegate(self, method: str, state: State, *more: Any) -> Any:
    env, inner = self._inner(state)
    return self._call(env, method, inner, *more)

  @property
  def __name__(self) -> str:
    return name_of(self.env)

  @property
  def stop_strings(self) -> tuple[str, ...]:  # type: ignore[override]
    return self.env.stop_strings

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return self.env.turns_needed

  @property
  def reads_thoughts(self) -> bool:  # type: ignore[override]
    return self.env.reads_thoughts

  def tasks(self, split: str) -> Sequence[Task]:
    return self.env.tasks(split)

  def supports(self, method: str) -> bool:
    return self.env.supports(method)

  def close(self, state: State) -> None:
    self._delegate("close", state)

  def turn_limits(self, state: State) -> TurnLimits:
    return self._delegate("turn_limits", state)

  def score_truncated(self, state: State) -> Feedback | None:
    return self._delegate("score_truncated", state)

  def next_agent(self, state: State) -> str:
    """This asks a multi-agent environment who acts next."""
    return self._delegate("next_agent", state)

  def observation_for(self, state: State, agent: str) -> Prompt:
    """This asks a multi-agent environment what an agent is shown."""
    return self._delegate("observation_for", state, agent)

  def runs_agent(self, task: Task) -> bool:
    return self._owner(task).runs_agent(task)

  def context_format(self, task: Task, chat: ChatFormat) -> ContextFormat:
    return self._owner(task).context_format(task, chat)

  def oracle(self, state: State) -> str:
    return self._delegate("oracle", state)

  def random_action(self, state: State, rng: random.Random) -> str:
    return self._delegate("random_action", state, rng)

  def optimal_value(self, state: State) -> float:
    return self._delegate("optimal_value", state)

  def progress(self, state: State) -> float:
    return self._delegate("progress", state)

  def render_text(self, state: State) -> str:
    return self._delegate("render_text", state)

  def gold(self, task: Task) -> str:
    return self._call(self._owner(task), "gold", task)

  def same_answer(self, task: Task, first: str, second: str) -> bool:
    return self._call(self._owner(task), "same_answer", task, first, second)

  def rubric(self, task: Task) -> Sequence[Criterion]:
    return self._call(self._owner(task), "rubric", task)


def innermost_state(env: Environment[Any], state: Any) -> Any:
  """This returns the state of the environment that the wrappers around it delegate to."""
  while isinstance(env, Wrapper):
    env, state = env._inner(state)
  return state


class StateWrapper(Wrapper[Any]):
  """This wrapper's state is that of `env` itself."""

  def fork(self, state: Any) -> Any:
    return self._delegate("fork", state)

  def baselines(self) -> Mapping[str, Player]:
    return self.env.baselines()


class TimeLimited(StateWrapper):
  """This wrapper gives each call about a state or a task a deadline, which covers its tools."""

  def __init__(self, env: Environment[Any], seconds: float) -> None:
    self.env, self._seconds = env, seconds

  def _call(self, env: Environment[Any], method: str, *args: Any) -> Any:
    return call_limited(self._seconds, getattr(env, method), args)

  def reset(self, task: Task) -> tuple[Any, Prompt]:
    return self._call(self.env, "reset", task)

  def step(self, state: Any, action: str, rng: random.Random) -> tuple[Any, Feedback]:
    return self._call(self.env, "step", state, action, rng)
