"""This module has the base classes for episodes in which the policy calls tools."""

import abc
import dataclasses
import functools
import random
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from agentrl_jax.core.faults import verdict
from agentrl_jax.core.images import ImageFile, with_marks
from agentrl_jax.core.records import Feedback, Message, Task, ToolCall, with_images
from agentrl_jax.envs.protocol import Environment, Prompt, Simulator, chat_prompt, without_thoughts
from agentrl_jax.rewards import extract_answer
from agentrl_jax.text.calls import SYNTAXES, Request, Syntax
from agentrl_jax.text.native_calls import NATIVE, Native, syntax_named
from agentrl_jax.tools.toolbox import Tool, Toolbox

MAX_CALLS_PER_TURN = 8
HOW_TO_ANSWER = "Give your final answer as <answer> ... </answer>."
NO_REWARD = {"correct": 0.0}


@dataclasses.dataclass(frozen=True)
class ToolState:
  """This state holds an episode's task, its tools and the calls that it has made so far."""

  task: Task
  toolbox: Toolbox
  calls: tuple[ToolCall, ...] = ()


State = TypeVar("State", bound=ToolState)


class ToolCalling(Environment[State]):
  """This environment runs a turn's tool calls, and passes a turn without any to `respond`."""

  syntax: str = "tags"
  instructions: bool = True  # A system message describes the tools.
  concurrent_calls: bool = True  # The calls of one turn run at the same time.

  @abc.abstractmethod
  def respond(self, state: State, text: str, rng: random.Random) -> tuple[State, Feedback]:
    """This handles a turn that has no tool call, as `step` would.

    Its thoughts have been removed.
    """

  @property
  def _syntax(self) -> Syntax:
    return syntax_named(self.syntax)

  @functools.cached_property
  def stop_strings(self) -> tuple[str, ...]:  # type: ignore[override]
    """A turn ends after a call or an answer. This resets one task to learn the tools' names."""
    state, _ = self.reset(self.tasks("train")[0])
    self.close(state)
    return self._syntax.stop_strings([*(s["name"] for s in state.toolbox.schemas), "answer"])

  def write_call(self, name: str, /, **arguments: object) -> str:
    """This writes a call in the environment's syntax, for `oracle` and `random_action`."""
    return self._syntax.write_call(name, arguments)

  def _prompt(self, text: str, toolbox: Toolbox, rules: str) -> tuple[Message, ...]:
    """This returns a user's text, after any system message with the tools and the rules."""
    if not self.instructions:
      return chat_prompt(text, None)
    if isinstance(self._syntax, Native):
      return Message("system", rules, tools=tuple(toolbox.schemas)), Message("user", text)
    tools = f"{self._syntax.instructions(toolbox.schemas)}\n" if toolbox.schemas else ""
    return chat_prompt(text, tools + rules)

  def step(self, state: State, action: str, rng: random.Random) -> tuple[State, Feedback]:
    action, syntax = without_thoughts(action), self._syntax
    requests = syntax.parse(action, state.toolbox.schemas)
    if not requests:
      return self.respond(state, action, rng)
    if len(requests) > MAX_CALLS_PER_TURN:
      requests[MAX_CALLS_PER_TURN:] = [Request(problem=f"over {MAX_CALLS_PER_TURN} calls a turn")]
    calls = state.toolbox.run_all(requests, concurrently=self.concurrent_calls)
    images = tuple(image for call in calls for image in call.images)
    results = [with_marks(x.result, len(x.images)) if images else x.result for x in calls]
    observation = syntax.write_results(results, after=action)
    feedback = Feedback(
      observation, NO_REWARD, calls=calls, inline=syntax.inline, role=syntax.role, images=images
    )
    return dataclasses.replace(state, calls=state.calls + calls), feedback

  def close(self, state: State) -> None:
    state.toolbox.close()


class ToolEnvironment(ToolCalling[ToolState]):
  """In this environment the policy calls tools and then answers a question.

  A subclass implements `question`, `tools` and `is_correct`. A right answer earns 1.
  """

  @abc.abstractmethod
  def question(self, task: Task) -> str:
    """This returns the text of the user's message that opens the episode."""

  @abc.abstractmethod
  def tools(self, task: Task) -> Sequence[Tool]:
    """This returns the task's tools. Their names must be the same for every task."""

  @abc.abstractmethod
  def is_correct(self, task: Task, answer: str) -> bool:
    """This grades the answer that was extracted from the policy's last turn."""

  def question_images(self, task: Task) -> Sequence[Any]:
    """This returns the images that open the episode. By default they are its data row's."""
    return row_images(task)

  def rewards(self, task: Task, answer: str, correct: bool) -> Mapping[str, float]:
    """This returns the named parts of an answer's reward. Override it to give partial credit."""
    return {"correct": float(correct)}

  def write_answer(self, answer: str) -> str:
    """This writes a final answer, for `oracle` and `random_action`."""
    return f"<answer> {answer} </answer>"

  def reset(self, task: Task) -> tuple[ToolState, Prompt]:
    toolbox = Toolbox(self.tools(task))
    prompt = self._prompt(self.question(task), toolbox, HOW_TO_ANSWER)
    return ToolState(task, toolbox), with_history(task, prompt, self.question_images(task))

  def respond(self, state: ToolState, text: str, rng: random.Random) -> tuple[ToolState, Feedback]:
    answer = extract_answer(text)
    if answer is None:
      return state, Feedback(f"No call and no answer. {HOW_TO_ANSWER}", NO_REWARD, valid=False)
    correct = verdict(self.is_correct(state.task, answer))
    reward = self.rewards(state.task, answer, correct)
    return state, Feedback(reward=reward, done=True, success=correct, answer=answer)


class StatelessToolEnvironment(ToolEnvironment, Simulator[ToolState]):
  """This environment's tools keep no state, so its episodes can be forked."""


def call_format(env: Environment[Any]) -> dict[str, Any]:
  """This returns an environment's `syntax` and `instructions`, or nothing if it calls no tools."""
  syntax = getattr(env, "syntax", None)
  if not isinstance(syntax, str) or syntax.removeprefix(NATIVE) not in SYNTAXES:
    return {}
  return {"syntax": syntax, "instructions": bool(getattr(env, "instructions", True))}


def row_images(task: Task) -> Sequence[ImageFile]:
  """This returns the images that were read from a task's row."""
  found = task.data.get("images")
  return [each for each in found if isinstance(each, ImageFile)] if type(found) is tuple else ()


def tools_for(task: Task, tools: Sequence[Tool]) -> Sequence[Tool]:
  """This gives a task's images to those tools that have a `with_images` method."""
  return [x.with_images(row_images(task)) if hasattr(x, "with_images") else x for x in tools]


def with_history(
  task: Task, prompt: Sequence[Message], images: Sequence[Any] = ()
) -> list[Message]:
  """This prepends the messages that the task's file has before its question, and adds its images.

  All system messages are merged into one, which comes first.
  """
  if images:
    return with_images(with_history(task, prompt), images, default=-1)
  if not task.data.get("earlier") and not any(m.role == "system" for m in prompt):
    return list(prompt)
  messages = [*(Message(*pair) for pair in task.data.get("earlier", ())), *prompt]
  system = "\n\n".join(message.content for message in messages if message.role == "system")
  merged = Message("system", system, tools=tuple(x for each in messages for x in each.tools))
  return [merged] * bool(system) + [m for m in messages if m.role != "system"]
