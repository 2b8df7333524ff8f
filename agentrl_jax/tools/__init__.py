"""A tool is a Python function with type annotations and a docstring."""

from collections.abc import Callable, Mapping

from agentrl_jax.tools.arithmetic import calculator
from agentrl_jax.tools.toolbox import ToolUnavailableError

TOOLS: Mapping[str, Callable[..., object]] = {"calculator": calculator}

__all__ = ["ToolUnavailableError", "calculator"]
