"""This module has one small maze, in which most attempts fail although some of their moves help."""

import dataclasses
import random

from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.envs.games import grid
from agentrl_jax.envs.games.grid import Cell
from agentrl_jax.envs.protocol import Prompt, Simulator, reply_of

_PLAN = (
  "____#_",
  "_#G___",
  "__#_#_",
  "______",
  "#_____",
  "##____",
)
_SYMBOLS = {(row, column): _PLAN[row][column] for row, column in grid.cells(len(_PLAN))}
[_GOAL] = (cell for cell, symbol in _SYMBOLS.items() if symbol == "G")
_DISTANCES = grid.distances_over({cell for cell in _SYMBOLS if _SYMBOLS[cell] != "#"}, _GOAL)


@dataclasses.dataclass(frozen=True)
class FixedMaze(Simulator[Cell]):
  """The agent starts on a random cell of a maze that never changes, and earns 1 at the goal.

  It sees only its own cell, after "warmer" if its move shortened the way to the goal and "colder"
  if not. Nothing tells the policy or a PRM what those words mean. An invalid action loses at once,
  and otherwise the episode goes on until `rollout.max_turns`.
  """

  stop_strings = tuple(grid.MOVES)
  turns_needed = max(_DISTANCES.values())

  def reset(self, task: Task) -> tuple[Cell, Prompt]:
    start = random.Random(task.seed).choice([cell for cell in _DISTANCES if cell != _GOAL])
    return start, grid.name(start)

  def step(self, state: Cell, action: str, rng: random.Random) -> tuple[Cell, Feedback]:
    if (move := reply_of(action)) not in grid.MOVES:
      return state, Feedback(done=True, valid=False)
    cell = _moved(state, move)
    hint, won = "warmer" if _DISTANCES[cell] < _DISTANCES[state] else "colder", cell == _GOAL
    return cell, Feedback(f" {hint} {grid.name(cell)}", float(won), won, won, inline=True)

  def progress(self, state: Cell) -> float:
    return -_DISTANCES[state]

  def oracle(self, state: Cell) -> str:
    return min(grid.MOVES, key=lambda move: _DISTANCES[_moved(state, move)])

  def random_action(self, state: Cell, rng: random.Random) -> str:
    return rng.choice(list(grid.MOVES))


def _moved(cell: Cell, move: str) -> Cell:
  return target if (target := grid.moved(cell, move)) in _DISTANCES else cell
