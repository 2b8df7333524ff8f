"""Walk to a goal on a square grid with walls."""

import dataclasses
import itertools
import random
import string

from agentrl_jax.envs.protocol import Environment, Prompt, belongs_to, opening
from agentrl_jax.errors import InputError
from agentrl_jax.records import Feedback, Task

Cell = tuple[int, int]  # (row, column), from the top left.
_MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_RULES = (
  "Walk to the goal. Columns are letters and rows are numbers, from a1 at the top left. "
  "Reply with up, down, left or right and nothing else."
)


@dataclasses.dataclass(frozen=True)
class GridState:
  position: Cell
  distances: dict[Cell, int]  # Moves to the goal, for every cell that can reach it.


@dataclasses.dataclass(frozen=True)
class Gridworld(Environment[GridState]):
  """The goal pays 1. A move into a wall or off the grid goes nowhere.

  Evaluation uses pairs of start and goal that training never sees.
  """

  size: int = 4
  walls: int = 1
  instructions: bool = True

  def __post_init__(self) -> None:
    if self.walls > self.size**2 // 3:
      raise InputError(f"env.gridworld.walls can be {self.size**2 // 3} at most at this size.")

  def reset(self, task: Task) -> tuple[GridState, Prompt]:
    rng = random.Random(task.seed)
    cells = [(row, column) for row, column in itertools.product(range(self.size), repeat=2)]
    while True:
      start, goal, *walls = rng.sample(cells, 2 + self.walls)
      distances = _distances(goal, set(cells) - set(walls))
      if start in distances and belongs_to(task, f"{start} {goal}"):
        break
    places = [*(("wall", wall) for wall in sorted(walls)), ("goal", goal), ("at", start)]
    text = " ".join(_describe(*place) for place in places)
    return GridState(start, distances), opening(text, _RULES if self.instructions else None)

  def step(self, state: GridState, action: str, rng: random.Random) -> tuple[GridState, Feedback]:
    move = action.strip().lower().rstrip(".")
    if move in _MOVES and (target := _moved(state.position, move)) in state.distances:
      state = dataclasses.replace(state, position=target)
    arrived = state.distances[state.position] == 0
    return state, Feedback(
      _describe("at", state.position),
      reward={"goal": float(arrived)},
      done=arrived,
      success=arrived,
      valid=move in _MOVES,
    )

  def fork(self, state: GridState) -> GridState:
    return state

  def oracle(self, state: GridState) -> str:
    return min(_MOVES, key=lambda m: state.distances.get(_moved(state.position, m), self.size**2))

  def random_action(self, state: GridState, rng: random.Random) -> str:
    return rng.choice(list(_MOVES))


def _describe(name: str, cell: Cell) -> str:
  return f"{name} {string.ascii_lowercase[cell[1]]}{cell[0] + 1}"


def _moved(cell: Cell, move: str) -> Cell:
  return cell[0] + _MOVES[move][0], cell[1] + _MOVES[move][1]


def _distances(goal: Cell, floor: set[Cell]) -> dict[Cell, int]:
  distances, queue = {goal: 0}, [goal]
  for cell in queue:
    for neighbour in (_moved(cell, move) for move in _MOVES):
      if neighbour in floor and neighbour not in distances:
        distances[neighbour] = distances[cell] + 1
        queue.append(neighbour)
  return distances
