"""This module has a jigsaw puzzle of four pieces, which the policy may swap before it answers."""

import dataclasses
import functools
import random
from collections.abc import Sequence

import numpy as np

from agentrl_jax.core.images import Image
from agentrl_jax.core.records import CallStatus, Task
from agentrl_jax.envs.tool_use import ToolEnvironment, ToolState
from agentrl_jax.envs.visual.canvas import COLOURS, PLAIN_COLOURS, SIDE
from agentrl_jax.tools.toolbox import Tool

LABELS = ("a", "b", "c", "d")  # A piece is named after the place in which it starts.
_HALF = SIDE // 2


@functools.lru_cache(1024)
def _puzzle(seed: int) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
  """This returns the pieces by label, and their labels in the right order."""
  rng, (rows, columns) = random.Random(seed), np.indices((SIDE, SIDE))
  red, green, blue = (rng.randrange(64) for _ in range(3))
  pixels = np.stack([red + 6 * columns, green + 6 * rows, blue + 0 * rows], -1).astype(np.uint8)
  for _ in range(3):
    top, left, size = rng.randrange(SIDE - 8), rng.randrange(SIDE - 8), rng.randint(3, 8)
    pixels[top : top + size, left : left + size] = COLOURS[rng.choice(PLAIN_COLOURS)]
  quarters = pixels.reshape(2, _HALF, 2, _HALF, 3).swapaxes(1, 2).reshape(4, _HALF, _HALF, 3)
  order = tuple(rng.sample(LABELS, 4))
  return dict(zip(order, quarters, strict=True)), order


@dataclasses.dataclass
class _Board:
  """A board holds one episode's pieces in their current order."""

  seed: int
  order: list[str] = dataclasses.field(default_factory=lambda: list(LABELS))

  def image(self) -> Image:
    """This draws the pieces as they lie."""
    pieces = np.reshape([_puzzle(self.seed)[0][x] for x in self.order], (2, 2, _HALF, _HALF, 3))
    return Image.of(pieces.swapaxes(1, 2).reshape(SIDE, SIDE, 3))

  def swap(self, pieces: str) -> Image:
    """Swaps two pieces, such as a c, and shows the result."""
    self.exchange(pieces)
    return self.image()

  def exchange(self, pieces: str) -> None:
    """This swaps the two pieces that a text names."""
    if len(named := pieces.lower().split()) != 2 or not {*named} <= {*LABELS}:
      raise ValueError("name two pieces")
    first, second = map(self.order.index, named)
    self.order[first], self.order[second] = self.order[second], self.order[first]


@dataclasses.dataclass(frozen=True)
class Jigsaw(ToolEnvironment):
  """The policy sees the shuffled quarters of a gradient with squares on it. Chance is 1/24.

  It may `swap` two pieces to see the result, and then names the pieces in their right order.
  """

  syntax: str = "tags"
  instructions: bool = True
  turns_needed = 4
  concurrent_calls = False

  def question(self, task: Task) -> str:
    rules = (
      "These four pieces are a, b, c and d, in row order. In the whole picture, red grows toward "
      "the right and green toward the bottom. Give the pieces in their right order, as in b d a c."
    )
    return rules if self.instructions else "order"

  def question_images(self, task: Task) -> Sequence[Image]:
    return [_Board(task.seed).image()]

  def tools(self, task: Task) -> Sequence[Tool]:
    return [_Board(task.seed).swap]

  def gold(self, task: Task) -> str:
    return " ".join(_puzzle(task.seed)[1])

  def is_correct(self, task: Task, answer: str) -> bool:
    return answer.lower().replace(",", " ").split() == self.gold(task).split()

  def oracle(self, state: ToolState) -> str:
    """This puts the first misplaced piece right, until none is left."""
    board, right = _Board(state.task.seed), _puzzle(state.task.seed)[1]
    for call in (call for call in state.calls if call.status is CallStatus.OK):
      board.exchange(call.arguments["pieces"])
    for here, wanted in (pair for pair in zip(board.order, right, strict=True) if len({*pair}) > 1):
      return self.write_call("swap", pieces=f"{here} {wanted}")
    return self.write_answer(self.gold(state.task))

  def random_action(self, state: ToolState, rng: random.Random) -> str:
    if len(state.calls) < 3 and rng.random() < 0.5:
      return self.write_call("swap", pieces=" ".join(rng.sample(LABELS, 2)))
    return self.write_answer(" ".join(rng.sample(LABELS, 4)))

  def optimal_value(self, state: ToolState) -> float:
    return 1.0
