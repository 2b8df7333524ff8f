"""This module calls an environment, and says what was expected if it returns something else."""

import contextlib
import json
import numbers
import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from agentrl_jax.core.deadlines import limited
from agentrl_jax.core.errors import InputError, describe
from agentrl_jax.core.faults import verdict
from agentrl_jax.core.records import CallStatus, Feedback, Message, Task, ToolCall, replaced
from agentrl_jax.core.step import to_json
from agentrl_jax.envs.protocol import Environment, TurnLimits
from agentrl_jax.text import shorten

# This is about a million tokens. A longer prompt is refused before it is tokenized.
MAX_PROMPT_CHARACTERS = 1 << 22
# An observation is cut to this at once, so that nothing holds more before its tokens are counted.
MAX_OBSERVATION_CHARACTERS = 1 << 20
_FLAGS = ("done", "success", "valid", "inline", "truncated", "boundary")
_flags_of = operator.attrgetter(*_FLAGS)
_ROLES = ("user", "tool", "system", "developer", "ipython", "function")  # None is the policy's.
_MESSAGE_ROLES, _STATUSES = (*_ROLES, "assistant"), tuple(CallStatus)
# Concrete classes come first in these, since they are much quicker to test for.
_TUPLE, _DICT, _SEQUENCE = tuple | list, dict | Mapping, tuple | list | Sequence
_ANSWER, _ID = None | str | numbers.Real, str | numbers.Integral


def reset(env: Environment[Any], task: Task) -> tuple[Any, tuple[Message, ...]]:
  """This calls `env.reset`, and returns the state with the prompt as messages."""
  check_task(task)
  match result := env.reset(task):
    case (state, str(text)):
      return state, _messages([Message("user", text)], "the prompt")
    case (state, [Message(), *_] as messages):
      return state, _messages(messages, "the prompt")
  raise TypeError(f"`reset` must return (state, text or Messages), not {result!r:.80}")


def step(
  env: Environment[Any], state: Any, action: str, rng: random.Random
) -> tuple[Any, Feedback]:
  """This calls `env.step`, and checks the action and every field of the feedback.

  The feedback that it returns has plain bools and tuples, and no text of unbounded length. The
  caller checks the reward's values, since a demonstration has no use for them.
  """
  if not isinstance(action, str):
    raise TypeError(f"`oracle` and `random_action` must return text, not {action!r:.80}")
  match result := env.step(state, action, rng):
    case (state, Feedback() as feedback):
      return state, _feedback(feedback)
  raise TypeError(f"`step` must return (state, Feedback), not {result!r:.80}")


def observation_for(env: Environment[Any], state: Any, agent: str) -> str | tuple[Message, ...]:
  """This calls a multi-agent environment's `observation_for`, and checks the text or messages."""
  shown = env.observation_for(state, agent)  # type: ignore[attr-defined]
  name = "the result of `observation_for`"
  _expect(name, shown, str | _SEQUENCE, "text or Messages")
  return _cut(shown) if isinstance(shown, str) else _messages(shown, name, _cut)


def next_agent(env: Environment[Any], state: Any) -> str:
  """This calls a multi-agent environment's `next_agent`, and checks that it gives text."""
  agent = env.next_agent(state)  # type: ignore[attr-defined]
  _expect("the result of `next_agent`", agent, str, "the name of a role")
  return agent


def turn_limits(env: Environment[Any], state: Any) -> TurnLimits:
  """This calls `env.turn_limits`, and checks its fields."""
  _expect("the result of `turn_limits`", limits := env.turn_limits(state), TurnLimits, "TurnLimits")
  _check_stop_strings(limits.stop_strings)
  _expect_count("TurnLimits.max_tokens", limits.max_tokens)
  return limits._replace(stop_strings=tuple(limits.stop_strings))


def score_truncated(env: Environment[Any], state: Any) -> Feedback | None:
  """This calls `env.score_truncated`, and checks any feedback as `step` does."""
  feedback = env.score_truncated(state)
  _expect("the result of `score_truncated`", feedback, Feedback | None, "a Feedback or None")
  return feedback and _feedback(feedback)


def _feedback(feedback: Feedback) -> Feedback:
  _expect("Feedback.observation", feedback.observation, str, "text")
  _expect_among("Feedback.role", feedback.role, _ROLES)
  for name in feedback.reward_parts:
    _expect("a key of Feedback.reward", name, str, "text")
  _expect("Feedback.answer", feedback.answer, _ANSWER, "text or None")
  _expect("Feedback.calls", feedback.calls, _TUPLE, "a tuple of ToolCall")
  context = feedback.context
  if feedback.follows is not None:
    _expect_count("Feedback.follows", feedback.follows)
    _expect("Feedback.context, with `follows`,", context, _SEQUENCE, "a tuple of Message")
  if feedback.payoffs != {} or feedback.winners is not None or feedback.info != {}:
    feedback = _with_names_checked(feedback)
  if {*map(type, _flags_of(feedback))} != {bool}:
    flags = {name: verdict(getattr(feedback, name), f"Feedback.{name}") for name in _FLAGS}
    feedback = replaced(feedback, **flags)
  return replaced(
    feedback,
    observation=shorten.around_images(feedback.observation, feedback.images, _cut),
    calls=tuple(map(_call, feedback.calls)),
    context=None if context is None else _messages(context, "Feedback.context", _cut),
    answer=None if feedback.answer is None else _cut(str(feedback.answer)),
  )


def _with_names_checked(feedback: Feedback) -> Feedback:
  """This checks `payoffs`, `winners` and `info`. The last becomes plain JSON values."""
  _expect("Feedback.payoffs", feedback.payoffs, _DICT, "a dict by role")
  _expect("Feedback.winners", feedback.winners, _TUPLE | None, "a tuple of roles, or None")
  _expect("Feedback.info", feedback.info, _DICT, "a dict")
  for payoff in feedback.payoffs.values():
    for name in payoff if isinstance(payoff, _DICT) else ():
      _expect("a key of a payoff", name, str, "text")
  try:
    info = json.loads(to_json(dict(feedback.info))) if feedback.info else {}
  except (AttributeError, TypeError) as error:
    raise TypeError(f"Feedback.info must hold JSON values, not {feedback.info!r:.80}") from error
  return replaced(feedback, info=info)


def _cut(text: str) -> str:
  return shorten.to_characters(text, MAX_OBSERVATION_CHARACTERS)


def _call(call: ToolCall) -> ToolCall:
  _expect("each of Feedback.calls", call, ToolCall, "a ToolCall")
  _expect("ToolCall.name", call.name, str, "text")
  _expect("ToolCall.arguments", call.arguments, _DICT, "a dict")
  for name in call.arguments:
    _expect("a key of ToolCall.arguments", name, str, "text")
  _expect_among("ToolCall.status", call.status, _STATUSES)
  _expect("ToolCall.result", call.result, str, "text")
  return replaced(
    call,
    arguments=dict(call.arguments),
    status=call.status if type(call.status) is CallStatus else CallStatus(call.status),
    result=shorten.tool_result(call.result, call.images),
    raised=verdict(call.raised, "ToolCall.raised"),
  )


def _messages(
  messages: Sequence[Message], name: str, cut: Callable[[str], str] | None = None
) -> tuple[Message, ...]:
  """This checks a prompt or a context. With `cut`, its observations are cut and not counted."""
  _expect(name, messages, _SEQUENCE, "a tuple of Message")
  if not messages:
    raise TypeError(f"{name} must have a message, or be None")
  for message in messages:
    _expect(f"each item of {name}", message, Message, "a Message")
    _expect_among("Message.role", message.role, _MESSAGE_ROLES)
    _expect("Message.content", message.content, str, "text")
    _expect("Message.reasoning", message.reasoning, str, "text")
    if message.tool_calls == message.tools == ():
      continue
    for field in ("tool_calls", "tools"):
      _expect(f"Message.{field}", items := getattr(message, field), _TUPLE, "a tuple")
      for item in items:
        _expect(f"each of Message.{field}", item, Mapping, "a dict")
    for call in message.tool_calls:
      _expect('the "name" in Message.tool_calls', call.get("name"), str, "text")
      _expect('the "arguments" in Message.tool_calls', call.get("arguments"), Mapping, "a dict")
  counted = shorten.observations(messages, lambda _: "") if cut else messages
  if (length := sum(len(message.content) for message in counted)) > MAX_PROMPT_CHARACTERS:
    raise ValueError(f"a prompt has {length:,} characters, and may have {MAX_PROMPT_CHARACTERS:,}")
  return shorten.observations(messages, cut) if cut else tuple(messages)


def check_task(task: Task) -> None:
  """This raises `TypeError` unless it is given a `Task` with a usable id."""
  _expect("each item of `tasks`", task, Task, "a Task")
  _expect("Task.id", task.id, _ID, "text")  # Only the environment reads the rest.


def _expect(name: str, value: Any, kind: Any, description: str) -> None:
  if not isinstance(value, kind):
    raise TypeError(f"{name} must be {description}, not {value!r:.80}")


def _expect_count(name: str, value: Any) -> None:
  if not isinstance(value, int) or value < 0:
    raise TypeError(f"{name} must be an integer of 0 or more, not {value!r:.80}")


def _expect_among(name: str, value: Any, choices: Sequence[str]) -> None:
  if not isinstance(value, str) or value not in choices:
    raise TypeError(f"{name} must be one of {', '.join(choices)}, not {value!r:.80}")


def check_attributes(env: Environment[Any], seconds: float = 0) -> None:
  """This raises `TypeError` if the environment's `tasks` or `stop_strings` are malformed.

  Reading `stop_strings` may reset the environment, so it has a limit of `seconds`, unless that is
  0.
  """
  for split in ("train", "eval"):
    tasks = env.tasks(split)
    if not hasattr(tasks, "__getitem__") or not len(tasks) or not isinstance(tasks[0], Task):
      raise TypeError(f"`tasks({split!r})` must return a non-empty list of Task")
    for task in tasks if isinstance(tasks, list | tuple) else [tasks[0]]:  # Others may be lazy.
      check_task(task)
  _check_stop_strings(limited(seconds, lambda: env.stop_strings)())


def _check_stop_strings(stops: Sequence[str]) -> None:
  if isinstance(stops, str) or not all(stop and isinstance(stop, str) for stop in stops):
    raise TypeError("`stop_strings` must be a tuple of non-empty strings")


@contextlib.contextmanager
def stopping_on_faults() -> Iterator[None]:
  """This turns an environment's exception into an `InputError`, which stops the run.

  Use it outside rollouts, where there is no episode that could be marked as failed.
  """
  try:
    yield
  except InputError:
    raise
  except Exception as error:
    raise InputError(f"env.name: the environment failed with {describe(error)}") from error
