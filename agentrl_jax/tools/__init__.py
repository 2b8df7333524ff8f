"""This package holds the built-in tools. A tool is a function with annotations and a docstring."""

from typing import Any

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError, ToolUnavailableError
from agentrl_jax.core.parts import Chooser, Factory, Slot
from agentrl_jax.core.settings import PARTS
from agentrl_jax.tools.arithmetic import CalculatorPart, calculator
from agentrl_jax.tools.images import Crop, Draw
from agentrl_jax.tools.mcp import McpPart, mcp_tools
from agentrl_jax.tools.python import Python, PythonPart
from agentrl_jax.tools.retrieval import CorpusSearch, CorpusSearchPart, Retriever, RetrieverPart
from agentrl_jax.tools.sql import Database
from agentrl_jax.tools.tool_search import searchable
from agentrl_jax.tools.toolbox import Tool

TOOLS: dict[str, type] = {
  "calculator": CalculatorPart,
  "crop": Crop,
  "draw": Draw,
  "mcp": McpPart,
  "python": PythonPart,
  "retriever": RetrieverPart,
  "search": CorpusSearchPart,
  "sql": Database,
}


class _OwnTool(Factory):
  """This wraps a user's tool. A class is instantiated, and a function or object used as it is."""

  def build(self, resources: Any) -> Tool:
    try:
      return plugins.checked_function(self.key, self.create(), ())
    except TypeError as error:
      name = plugins.name_of(self.target)
      raise InputError(f"tools.options does not suit {name}: {error}.") from error


def _own_tool(chooser: Chooser, slot: Slot, key: str, target: Any) -> _OwnTool:
  """Only a class gets options, because a function's parameters are the policy's to fill."""
  options = chooser.options_for(slot.prefix, target) if isinstance(target, type) else {}
  return _OwnTool(key, target, options)


TOOLSET = Slot(
  ["calculator"],
  PARTS,
  "The [tools](tools.md) that the policy can call.",
  "env.qa.tools",
  parts=TOOLS,
  section="tools",
  own=_own_tool,
)

__all__ = [
  "CorpusSearch",
  "Crop",
  "Database",
  "Draw",
  "Python",
  "Retriever",
  "ToolUnavailableError",
  "calculator",
  "mcp_tools",
  "searchable",
]
