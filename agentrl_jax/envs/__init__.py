"""This package holds the environments, which take the policy's text and reply with text."""

from typing import Any

from agentrl_jax.core.records import Criterion, Feedback, Image, Message, Task
from agentrl_jax.envs import retrieval, search_teams, teams, two_player, visual
from agentrl_jax.envs.adapters.agentgym import AgentGym
from agentrl_jax.envs.adapters.gem import Gem
from agentrl_jax.envs.adapters.gymnasium import Gymnasium
from agentrl_jax.envs.adapters.openenv import OpenEnv
from agentrl_jax.envs.adapters.reasoning_gym import ReasoningGym
from agentrl_jax.envs.adapters.textarena import TextArena
from agentrl_jax.envs.adapters.textworld import TextWorld
from agentrl_jax.envs.adapters.verifiers import Verifiers
from agentrl_jax.envs.adapters.verl_tool import VerlTool
from agentrl_jax.envs.agent import Agent
from agentrl_jax.envs.bandit import Bandit
from agentrl_jax.envs.conformance import check_environment
from agentrl_jax.envs.decisions import Decision
from agentrl_jax.envs.diagnostics.advice import Advice
from agentrl_jax.envs.diagnostics.corridor import Corridor
from agentrl_jax.envs.diagnostics.filler import Filler
from agentrl_jax.envs.diagnostics.locks import Locks
from agentrl_jax.envs.diagnostics.lookup import Lookup
from agentrl_jax.envs.diagnostics.maze import FixedMaze
from agentrl_jax.envs.diagnostics.passwords import Passwords
from agentrl_jax.envs.diagnostics.tool_chain import ToolChain
from agentrl_jax.envs.diagnostics.trade import Trade
from agentrl_jax.envs.diagnostics.verbosity import Verbosity
from agentrl_jax.envs.diagnostics.witnesses import Witnesses
from agentrl_jax.envs.games.dark import DarkRoom, KeyToDoor
from agentrl_jax.envs.games.frozen_lake import FrozenLake
from agentrl_jax.envs.games.gridworld import Gridworld
from agentrl_jax.envs.games.minesweeper import Minesweeper
from agentrl_jax.envs.games.sokoban import Sokoban
from agentrl_jax.envs.memory import Memory
from agentrl_jax.envs.mixture import Mixture
from agentrl_jax.envs.multi_agent import MultiAgentEnvironment
from agentrl_jax.envs.open_ended import OpenEnded
from agentrl_jax.envs.protocol import Environment, Player, Prompt, TurnLimits
from agentrl_jax.envs.questions import QuestionAnswering
from agentrl_jax.envs.sat import Sat
from agentrl_jax.envs.search import GraphSearch
from agentrl_jax.envs.searchgym import SearchGym
from agentrl_jax.envs.sql import TextToSql
from agentrl_jax.envs.support.environment import Support
from agentrl_jax.envs.svamp import Svamp
from agentrl_jax.envs.tool_use import ToolEnvironment, ToolState
from agentrl_jax.envs.trivia import Trivia
from agentrl_jax.envs.word_problems import WordProblems
from agentrl_jax.tools.toolbox import Tool

ENVIRONMENTS: dict[str, type[Environment[Any]]] = {
  "advice": Advice,
  "agent": Agent,
  "agentgym": AgentGym,
  "bandit": Bandit,
  "corridor": Corridor,
  "dark_room": DarkRoom,
  "filler": Filler,
  "frozen_lake": FrozenLake,
  "gem": Gem,
  "gridworld": Gridworld,
  "gymnasium": Gymnasium,
  "key_to_door": KeyToDoor,
  "locks": Locks,
  "lookup": Lookup,
  "maze": FixedMaze,
  "memory": Memory,
  "minesweeper": Minesweeper,
  "open_ended": OpenEnded,
  "openenv": OpenEnv,
  "passwords": Passwords,
  "qa": QuestionAnswering,
  "reasoning_gym": ReasoningGym,
  "sat": Sat,
  "search": GraphSearch,
  "searchgym": SearchGym,
  "sokoban": Sokoban,
  "sql": TextToSql,
  "support": Support,
  "svamp": Svamp,
  "textarena": TextArena,
  "textworld": TextWorld,
  "tool_chain": ToolChain,
  "trade": Trade,
  "trivia": Trivia,
  "verbosity": Verbosity,
  "verifiers": Verifiers,
  "verl_tool": VerlTool,
  "witnesses": Witnesses,
  "word_problems": WordProblems,
  **retrieval.ENVIRONMENTS,
  **visual.ENVIRONMENTS,
  **two_player.ENVIRONMENTS,
  **teams.ENVIRONMENTS,
  **search_teams.ENVIRONMENTS,
}

__all__ = [
  "Criterion",
  "Decision",
  "Environment",
  "Feedback",
  "Image",
  "Message",
  "Mixture",
  "MultiAgentEnvironment",
  "Player",
  "Prompt",
  "Task",
  "Tool",
  "ToolEnvironment",
  "ToolState",
  "TurnLimits",
  "check_environment",
]
