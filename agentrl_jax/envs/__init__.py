"""Environments: text in, text out."""

from collections.abc import Mapping
from typing import Any

from agentrl_jax.envs.bandit import Bandit
from agentrl_jax.envs.gridworld import Gridworld
from agentrl_jax.envs.protocol import Environment
from agentrl_jax.envs.questions import QuestionAnswering
from agentrl_jax.envs.search import GraphSearch
from agentrl_jax.envs.tool_use import ToolEnvironment
from agentrl_jax.envs.word_problems import WordProblems
from agentrl_jax.records import Feedback, Message, Task

ENVIRONMENTS: Mapping[str, type[Environment[Any]]] = {
  "bandit": Bandit,
  "gridworld": Gridworld,
  "qa": QuestionAnswering,
  "search": GraphSearch,
  "word_problems": WordProblems,
}

__all__ = ["Environment", "Feedback", "Message", "Task", "ToolEnvironment"]
