"""This module puts many tools behind two, so that the policy finds what it needs (Toolshed)."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from agentrl_jax.core.images import IMAGE_MARK
from agentrl_jax.core.records import CallStatus
from agentrl_jax.core.settings import integer, setting
from agentrl_jax.text.calls import Request, Schema
from agentrl_jax.tools.ranking import Ranking
from agentrl_jax.tools.toolbox import Tool, Toolbox

_MAX_NEEDS = 8  # A query is split into at most this many parts.


def _described(schema: Schema) -> str:
  """The arguments' names and descriptions are indexed too, since they say what a tool is for."""
  parameters = schema["parameters"]
  line = f"{schema['name']} : {schema['description']}"
  arguments = f" Arguments: {json.dumps(parameters, ensure_ascii=False)}"
  return line + arguments if parameters.get("properties") else line


class FindTools:
  """Finds tools by what they do. Separate several needs with semicolons."""

  __name__ = "find_tools"

  def __init__(self, schemas: Sequence[Schema], ranking: Ranking, results: int) -> None:
    self._lines, self._results = list(map(_described, schemas)), results
    self._index = ranking.index([line.replace("_", " ") for line in self._lines])

  def __call__(self, query: str) -> str:
    needs = [need for need in query.replace("_", " ").split(";", _MAX_NEEDS - 1) if need.strip()]
    ranks = itertools.zip_longest(*(self._index.ranked(need)[: self._results] for need in needs))
    found = dict.fromkeys(index for rank in ranks for index in rank if index is not None)
    return (
      "\n".join(self._lines[index] for index in list(found)[: self._results]) or "nothing found"
    )


class UseTool:
  """Calls a tool by its name, with any arguments."""

  __name__ = "use_tool"

  def __init__(self, toolbox: Toolbox) -> None:
    self._toolbox = toolbox

  def __call__(self, name: str, arguments: dict[str, Any] = {}) -> Any:  # noqa: B006
    call = self._toolbox.run(Request(name, arguments))
    if call.status is CallStatus.UNKNOWN_TOOL:  # Its own message would list all the tools.
      raise ValueError("no such tool")
    if call.status is not CallStatus.OK:
      raise (RuntimeError if call.raised else ValueError)(call.result.removeprefix("Error: "))
    return [call.result.replace(IMAGE_MARK, ""), *call.images] if call.images else call.result

  def close(self) -> None:
    """This closes the tools that keep state."""
    self._toolbox.close()


class _UseStatefulTool:
  """This gives each episode its own copies of the tools that keep state."""

  __name__ = UseTool.__name__

  def __init__(self, tools: Sequence[Tool]) -> None:
    self._tools = tools

  def for_episode(self) -> UseTool:
    """This returns the tool that one episode calls."""
    return UseTool(Toolbox(self._tools))


class ToolSearch(Ranking):
  """This replaces a list of tools by `find_tools` and `use_tool`."""

  results: int = setting(
    0,
    integer(0),
    "Above 0, the prompt lists no tool, and [a search](tools.md#many-tools) shows so many.",
    switch=True,
  )

  def tools(self, tools: Sequence[Tool]) -> list[Tool]:
    """This returns the two tools, and any that read a task's images, which stay in the prompt."""
    hidden = [tool for tool in tools if not hasattr(tool, "with_images")]
    if not hidden:
      return list(tools)
    (toolbox := Toolbox(hidden)).close()
    use: Any = _UseStatefulTool(hidden) if toolbox.has_state else UseTool(toolbox)
    shown = [tool for tool in tools if hasattr(tool, "with_images")]
    return [FindTools(toolbox.schemas, self, self.results), use, *shown]


def searchable(
  tools: Sequence[Tool], results: int = 5, encoder: str = "bm25", reranker: str = ""
) -> list[Tool]:
  """This returns `find_tools`, which shows the best `results` of many tools, and `use_tool`.

  It indexes the tools, so call it once and not for each task.
  """
  return ToolSearch(encoder, reranker, results=results).tools(tools)
