"""This module has more tools than a prompt could list, of which each task needs one."""

import dataclasses
import functools
import random
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.core.records import Task
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.core.settings import FLAG, integer, setting
from agentrl_jax.envs.retrieval.catalogue import PASSAGES, random_description, request_for
from agentrl_jax.envs.tool_use import StatelessToolEnvironment, ToolState
from agentrl_jax.rewards import exact_match
from agentrl_jax.tools.knowledge_graph import NAMES
from agentrl_jax.tools.ranking import Ranking
from agentrl_jax.tools.tool_search import FindTools, UseTool
from agentrl_jax.tools.toolbox import DescribedTool, Tool, Toolbox

_SCHEMAS: list[dict[str, Any]] = [
  {"name": name, "description": text, "parameters": {"type": "object", "properties": {}}}
  for name, text in PASSAGES
]


@dataclasses.dataclass(frozen=True)
class ManyTools(StatelessToolEnvironment):
  """Each of the catalogue's 64 items has a tool, which says who has that item in this task.

  The question describes an item, and the policy must name its tool in `use_tool`. It can learn the
  names, or ask `find_tools`, which knows only the catalogue's words. Evaluation has the same tools.
  """

  results: int = setting(1, integer(0, 8), "Tools that `find_tools` shows. With 0 there is none.")
  own_words: bool = setting(False, FLAG, "A question has its tool's description, word for word.")
  syntax: str = "tags"
  instructions: bool = True

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return 3 if self.results else 2

  @functools.cached_property
  def _finders(self) -> list[Tool]:
    return [FindTools(_SCHEMAS, Ranking("words"), self.results)] if self.results else []

  def question(self, task: Task) -> str:
    item = _item(task)
    return f"who has the {PASSAGES[item].text if self.own_words else request_for(item)} ?"

  def tools(self, task: Task) -> Sequence[Tool]:
    return [*self._finders, _use_tool(task.seed)]

  def gold(self, task: Task) -> str:
    return _owner(task.seed, PASSAGES[_item(task)].title, {})

  def is_correct(self, task: Task, answer: str) -> bool:
    return exact_match(answer, self.gold(task))

  def oracle(self, state: ToolState) -> str:
    name, text = PASSAGES[_item(state.task)]
    if self.results and not state.calls:
      return self.write_call("find_tools", query=text)
    if {"name": name} not in [call.arguments for call in state.calls]:
      return self.write_call("use_tool", name=name)
    return self.write_answer(self.gold(state.task))

  def random_action(self, state: ToolState, rng: random.Random) -> str:
    """This uses a random tool, or the first that a random query finds, and repeats its result."""
    last = state.calls[-1] if state.calls else None
    if last and last.name == "use_tool":
      return self.write_answer(last.result)
    if self.results and not last:
      return self.write_call("find_tools", query=random_description(rng))
    return self.write_call(
      "use_tool", name=last.result.split()[0] if last else rng.choice(PASSAGES).title
    )


def _item(task: Task) -> int:
  return random.Random(task.seed).randrange(len(PASSAGES))


def _owner(seed: int, name: str, arguments: Mapping[str, Any]) -> str:
  return NAMES[seed_at("owner", seed, name) % len(NAMES)]


@functools.lru_cache(maxsize=256)
def _use_tool(seed: int) -> UseTool:
  return UseTool(
    Toolbox([DescribedTool(x, functools.partial(_owner, seed, x["name"])) for x in _SCHEMAS])
  )
