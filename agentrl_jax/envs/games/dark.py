"""This module has Dark Room and Key-to-Door (Laskin et al. 2022).

The agent sees only its own cell.
"""

import dataclasses
import random

from agentrl_jax.core.settings import FLAG, setting
from agentrl_jax.envs.games import grid
from agentrl_jax.envs.games.grid import Cell
from agentrl_jax.envs.games.walk import SIZE, STEPS, Walk

_MOVES = ("stay", *grid.MOVES)


def _observe(cell: Cell, found: str, *, in_words: bool) -> str:
  if in_words:
    return f"You are at {grid.name(cell)}." + f" You have found the {found}!" * bool(found)
  return f"at {grid.name(cell)} {found}".strip()


@dataclasses.dataclass(frozen=True)
class DarkRoom(Walk[Cell, Cell]):
  """In this game the agent looks for a hidden goal cell, which is the level.

  Every step that ends on the goal pays 1. With `once`, the first such step ends the episode.
  """

  rules = f"A goal is hidden in a dark room. Find it and stay on it. {grid.CELL_NAMES}"
  renders_hidden_cells = True
  moves = actions = _MOVES

  size: int = SIZE.field(default=9)
  steps: int = STEPS.field(default=20)
  once: bool = setting(False, FLAG, "Reaching the goal ends the episode.")
  unseen_goals: bool = setting(True, FLAG, "Evaluation uses goals that training never does.")

  def generate(self, rng: random.Random) -> tuple[Cell, Cell] | None:
    goal, centre = rng.choice(grid.cells(self.size)), (self.size // 2,) * 2
    return (goal, centre) if 0 < grid.manhattan(goal, centre) <= self.steps else None

  def identity(self, level: Cell, start: Cell) -> str | None:
    return f"goal {level}" if self.unseen_goals else None

  def transition(self, level: Cell, position: Cell, move: str) -> Cell:
    return grid.moved_within(self.size, position, move)

  def distance(self, level: Cell, position: Cell) -> int:
    return grid.manhattan(level, position)

  def is_terminal(self, level: Cell, position: Cell) -> bool:
    return self.once and position == level

  def draw(self, level: Cell, position: Cell) -> str:
    return grid.render_text(self.size, {level: "G", position: "P"})

  def observe(self, level: Cell, position: Cell, *, first: bool) -> str:
    return _observe(position, "goal" * (position == level), in_words=self.instructions)


@dataclasses.dataclass(frozen=True)
class Agent:
  """This holds the agent's cell in Key-to-Door, and whether it has the key."""

  cell: Cell
  has_key: bool = False
  just_found: bool = False  # The key is mentioned once, and must be remembered.


@dataclasses.dataclass(frozen=True)
class KeyToDoor(Walk[tuple[Cell, Cell], Agent]):
  """In this game the agent finds a hidden key, which pays 1, and then a door, which pays 1."""

  rules = f"Find the key hidden in a dark room, and then the hidden door. {grid.CELL_NAMES}"
  renders_hidden_cells = True
  moves = actions = _MOVES

  size: int = SIZE.field(default=9)
  steps: int = STEPS.field(default=50)

  def generate(self, rng: random.Random) -> tuple[tuple[Cell, Cell], Agent] | None:
    key, door, cell = rng.sample(grid.cells(self.size), 3)
    level, start = (key, door), Agent(cell)
    return (level, start) if self.distance(level, start) <= self.steps else None

  def identity(self, level: tuple[Cell, Cell], start: Agent) -> str:
    return str(level)

  def transition(self, level: tuple[Cell, Cell], position: Agent, move: str) -> Agent:
    cell = grid.moved_within(self.size, position.cell, move)
    found = cell == level[0] and not position.has_key
    return Agent(cell, position.has_key or found, found)

  def distance(self, level: tuple[Cell, Cell], position: Agent) -> int:
    key, door = level
    if position.has_key:
      return grid.manhattan(position.cell, door)
    return grid.manhattan(position.cell, key) + grid.manhattan(key, door)

  def payout(self, level: tuple[Cell, Cell], position: Agent) -> float:
    return float(position.just_found or self.is_terminal(level, position))

  def draw(self, level: tuple[Cell, Cell], position: Agent) -> str:
    key = {} if position.has_key else {level[0]: "K"}
    return grid.render_text(self.size, key | {level[1]: "G", position.cell: "P"})

  def observe(self, level: tuple[Cell, Cell], position: Agent, *, first: bool) -> str:
    found = "door" if self.is_terminal(level, position) else "key" * position.just_found
    return _observe(position.cell, found, in_words=self.instructions)
