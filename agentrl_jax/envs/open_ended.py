"""This module gives the policy prompts from files that have no answers to check."""

import dataclasses
import functools
import random
from collections.abc import Mapping, Sequence

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.envs.protocol import Prompt
from agentrl_jax.envs.tool_use import ToolCalling, ToolState, row_images, tools_for, with_history
from agentrl_jax.tools import TOOLSET
from agentrl_jax.tools.toolbox import Tool, Toolbox

_TOOLS = TOOLSET.but(key="env.open_ended.tools", default=[])


@dataclasses.dataclass(eq=False)
class OpenEnded(ToolCalling[ToolState]):
  """In this environment, the first reply without a tool call ends the episode.

  Nothing checks that reply, so there is no success, and all the reward comes from reward terms.
  """

  splits: Mapping[str, Sequence[Task]] = dataclasses.field(repr=False)
  toolset: Sequence[Tool] = _TOOLS.argument(default=())
  syntax: str = "tags"
  instructions: bool = True

  def __post_init__(self) -> None:
    self.instructions = self.instructions and bool(self.toolset)  # They only describe the tools.
    for split, tasks in self.splits.items():
      for task in (task for task in tasks if not isinstance(task.data.get("question"), str)):
        raise InputError(
          f"data.{split}: task {task.id} has no question, or no chat that ends with the user's "
          f"message, among {list(task.data)[:10]}. Name its column with data.columns.question."
        )

  def tasks(self, split: str) -> Sequence[Task]:
    return self.splits[split]

  @functools.cached_property
  def stop_strings(self) -> tuple[str, ...]:  # type: ignore[override]
    """A turn ends after a call."""
    return super().stop_strings if self.toolset else ()

  def reset(self, task: Task) -> tuple[ToolState, Prompt]:
    toolbox = Toolbox(tools_for(task, self.toolset))
    prompt = self._prompt(task.data["question"], toolbox, "A reply without a call is your answer.")
    return ToolState(task, toolbox), with_history(task, prompt, row_images(task))

  def step(self, state: ToolState, action: str, rng: random.Random) -> tuple[ToolState, Feedback]:
    return (super().step if self.toolset else self.respond)(state, action, rng)

  def respond(self, state: ToolState, text: str, rng: random.Random) -> tuple[ToolState, Feedback]:
    return state, Feedback(done=True, answer=text.strip())
