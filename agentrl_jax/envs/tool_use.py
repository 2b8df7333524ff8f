"""Episodes in which the policy calls tools and then answers a question."""

import abc
import dataclasses
import random
from collections.abc import Sequence

from agentrl_jax.envs.protocol import Environment, Prompt, opening
from agentrl_jax.records import Feedback, Task, ToolCall
from agentrl_jax.rewards import extract_answer
from agentrl_jax.text.calls import SYNTAXES, Request, Syntax
from agentrl_jax.tools.toolbox import Tool, Toolbox

MAX_CALLS_PER_TURN = 8
_HOW_TO_ANSWER = "Give your final answer as <answer> ... </answer>."
_NO_REWARD = {"correct": 0.0}


@dataclasses.dataclass(frozen=True)
class ToolState:
  task: Task
  toolbox: Toolbox
  calls: tuple[ToolCall, ...] = ()


class ToolEnvironment(Environment[ToolState]):
  """Subclasses write `question`, `tools` and `is_correct`. A right answer earns 1."""

  syntax: str = "tags"  # Or "hermes".
  instructions: bool = True  # Describe the tools in a system message.

  @abc.abstractmethod
  def question(self, task: Task) -> str: ...

  @abc.abstractmethod
  def tools(self, task: Task) -> Sequence[Tool]:
    """Every task's tools must have the same names."""

  @abc.abstractmethod
  def is_correct(self, task: Task, answer: str) -> bool: ...

  @property
  def _syntax(self) -> Syntax:
    return SYNTAXES[self.syntax]

  @property
  def stop_strings(self) -> tuple[str, ...]:  # type: ignore[override]
    schemas = Toolbox(self.tools(self.tasks("train")[0])).schemas
    return self._syntax.stop_strings([*(schema["name"] for schema in schemas), "answer"])

  def write_call(self, name: str, /, **arguments: object) -> str:
    """A call in this environment's syntax, for `oracle` and `random_action`."""
    return self._syntax.write_call(name, arguments)

  def write_answer(self, answer: str) -> str:
    return f"<answer> {answer} </answer>"

  def reset(self, task: Task) -> tuple[ToolState, Prompt]:
    toolbox = Toolbox(self.tools(task))
    instructions = _HOW_TO_ANSWER if self.instructions else None
    if instructions and toolbox.schemas:
      instructions = f"{self._syntax.instructions(toolbox.schemas)}\n{instructions}"
    return ToolState(task, toolbox), opening(self.question(task), instructions)

  def step(self, state: ToolState, action: str, rng: random.Random) -> tuple[ToolState, Feedback]:
    action = action.rpartition("</think>")[2].partition("<think>")[0]  # Thoughts are not actions.
    requests = self._syntax.parse(action, state.toolbox.schemas)
    if not requests:
      answer = extract_answer(action)
      if answer is None:
        return state, Feedback(f"No call and no answer. {_HOW_TO_ANSWER}", _NO_REWARD, valid=False)
      correct = bool(self.is_correct(state.task, answer))
      return state, Feedback(reward={"correct": float(correct)}, done=True, success=correct)

    if len(requests) > MAX_CALLS_PER_TURN:
      requests[MAX_CALLS_PER_TURN:] = [Request(problem=f"over {MAX_CALLS_PER_TURN} calls a turn")]
    calls = tuple(state.toolbox.run(request) for request in requests)
    observation = self._syntax.write_results([call.result for call in calls])
    feedback = Feedback(observation, _NO_REWARD, calls=calls, inline=self._syntax.inline)
    return dataclasses.replace(state, calls=state.calls + calls), feedback
