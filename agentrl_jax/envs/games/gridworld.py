"""This module has a game of walking to a goal on a square grid with walls."""

import dataclasses
import random

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Feedback, replaced
from agentrl_jax.core.settings import FLAG, integer, setting
from agentrl_jax.envs.games import grid
from agentrl_jax.envs.games.grid import Cell
from agentrl_jax.envs.games.walk import SIZE, Walk, WalkState


@dataclasses.dataclass(frozen=True)
class Maze:
  """A maze is a goal and the walls, with the distance from each cell that can reach the goal."""

  goal: Cell
  walls: tuple[Cell, ...]
  distances: dict[Cell, int] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Gridworld(Walk[Maze, Cell]):
  """In this game the agent walks to a goal. Evaluation has unseen pairs of start and goal."""

  rules = f"Walk to the goal. Walls and edges block the way. {grid.CELL_NAMES}"

  size: int = SIZE.field()
  walls: int = setting(1, integer(0), "Blocked cells.")
  hints: bool = setting(False, FLAG, 'After a move, the agent is told "warmer" or "colder".')

  def __post_init__(self) -> None:
    if self.walls > self.size**2 // 3:
      raise InputError(f"env.gridworld.walls can be {self.size**2 // 3} at most at this size.")

  def generate(self, rng: random.Random) -> tuple[Maze, Cell] | None:
    start, goal, *walls = rng.sample(grid.cells(self.size), 2 + self.walls)
    distances = grid.distances_over(set(grid.cells(self.size)) - set(walls), goal)
    reachable = start in distances and distances[start] <= self.steps
    return (Maze(goal, tuple(sorted(walls)), distances), start) if reachable else None

  def step(
    self, state: WalkState[Maze, Cell], action: str, rng: random.Random
  ) -> tuple[WalkState[Maze, Cell], Feedback]:
    after, feedback = super().step(state, action, rng)
    if not self.hints:
      return after, feedback
    hint = "warmer" if self.progress(after) > self.progress(state) else "colder"
    hint = f"You are getting {hint}." if self.instructions else hint
    return after, replaced(feedback, observation=f"{hint} {feedback.observation}")

  def identity(self, level: Maze, start: Cell) -> str:
    return f"{start} {level.goal}"

  def transition(self, level: Maze, position: Cell, move: str) -> Cell:
    return target if (target := grid.moved(position, move)) in level.distances else position

  def distance(self, level: Maze, position: Cell) -> int:
    return level.distances[position]

  def draw(self, level: Maze, position: Cell) -> str:
    symbols = dict.fromkeys(level.walls, "#") | {level.goal: "G", position: "P"}
    return grid.render_text(self.size, symbols)

  def observe(self, level: Maze, position: Cell, *, first: bool) -> str:
    fixed = [*(("wall", wall) for wall in level.walls), ("goal", level.goal)] if first else []
    if self.instructions:
      facts = [f"There is a {thing} at {grid.name(cell)}." for thing, cell in fixed]
      facts += [f"The grid is {self.size} by {self.size}."] * first
      return " ".join([*facts, f"You are at {grid.name(position)}."])
    return " ".join(f"{thing} {grid.name(cell)}" for thing, cell in [*fixed, ("at", position)])
