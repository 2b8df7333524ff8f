"""This module has a grounding task: find a coloured widget on a screen."""

import dataclasses
import functools
import random
import re
import string
from typing import NamedTuple

from agentrl_jax.core.images import Image
from agentrl_jax.core.records import Feedback, Message, Task
from agentrl_jax.core.settings import FLAG, one_of, setting
from agentrl_jax.envs.protocol import Prompt, Simulator, reply_of
from agentrl_jax.envs.visual.canvas import COLOURS, PLAIN_COLOURS, SIDE, blank
from agentrl_jax.rewards.grounding import Region, grounding_info

LATTICE = 16
_SMALLEST, _LARGEST = 2, 6  # A widget's edges have so many cells of the lattice.
_LETTERS = string.ascii_lowercase[:LATTICE]
_COORDINATES = {name: n for n in range(LATTICE) for name in (str(n), _LETTERS[n])}
_TEXTS = {"type": ("hello", "thanks", "later", "sorry"), "scroll": ("up", "down")}
Cells = tuple[int, ...]  # These are a point's x and y, or a box's left, top, right and bottom cell.


class Screen(NamedTuple):
  """A screen is an image, with the action that its task asks for."""

  image: Image
  action: str  # It is "click", "type" or "scroll".
  word: str  # This is the widget's colour, the text or the direction.
  target: Cells


@dataclasses.dataclass(frozen=True)
class Click(Simulator[Screen]):
  """The policy sees 3 to 6 widgets, and points at the one of a named colour, in one turn.

  It writes a point or a box on a lattice of 16 by 16 cells, and succeeds if the centre of that is
  in the widget. A coordinate is a number from 0, or a letter, which is one token. The
  coordinates may follow the widget's colour.
  """

  answer: str = setting("point", one_of("point", "box"), "What the policy is asked to write.")
  actions: bool = setting(False, FLAG, "A third of the tasks ask it to type or scroll instead.")
  instructions: bool = True

  def reset(self, task: Task) -> tuple[Screen, Prompt]:
    screen = _screen(task.seed, self.actions)
    asked = f"{screen.action} {screen.word}" if self.actions else screen.word
    if not self.instructions:
      return screen, [Message("user", asked, images=[screen.image])]
    form = "X Y" if self.answer == "point" else "LEFT TOP RIGHT BOTTOM"
    form = f"click {form}, type TEXT or scroll DIRECTION" if self.actions else form
    rules = f"Reply only with {form}. Coordinates run from 0 at the top left to {LATTICE - 1}."
    asked = f"Click the {screen.word} widget." if screen.action == "click" else f"{asked}."
    return screen, [Message("system", rules), Message("user", asked, images=[screen.image])]

  def step(self, screen: Screen, action: str, rng: random.Random) -> tuple[Screen, Feedback]:
    is_click, box = screen.action == "click", _as_fractions(screen.target)
    target = Region(screen.action, box) if is_click else Region(screen.action, (), screen.word)
    guess = self._read(action)
    won = guess is not None and guess.label == target.label
    won = won and guess is not None and (target.holds(guess) if is_click else guess == target)
    # GUI-G1 weights a task from 1.5 for the smallest target to 0.5 for the largest.
    share = (target.area * LATTICE**2 - _SMALLEST**2) / (_LARGEST**2 - _SMALLEST**2)
    info = grounding_info([target], [guess] if guess else [], 1.5 - share if is_click else 1.0)
    return screen, Feedback("", float(won), True, won, valid=guess is not None, info=info)

  def _read(self, action: str) -> Region | None:
    words = re.findall(r"[^\s,()\[\]]+", reply_of(action).lower().rstrip("."))
    kind, *rest = words if self.actions and words else ("click", *words)
    if kind in _TEXTS and rest:
      return Region(kind, (), " ".join(rest))
    rest = rest[1:] if rest and rest[0] in PLAIN_COLOURS else rest
    if kind != "click" or len(rest) != self._count or not {*rest} <= _COORDINATES.keys():
      return None
    cells = tuple(_COORDINATES[word] for word in rest)
    is_ordered = len(cells) == 2 or (cells[0] <= cells[2] and cells[1] <= cells[3])
    return Region(kind, _as_fractions(cells)) if is_ordered else None

  @property
  def _count(self) -> int:
    return 2 if self.answer == "point" else 4

  def _written(self, colour: str, box: Cells) -> str:
    cells = box if self.answer == "box" else ((box[0] + box[2]) // 2, (box[1] + box[3]) // 2)
    words = (str(x) if self.instructions else _LETTERS[x] for x in cells)
    # A small policy finds a colour several times sooner if that is the last word it wrote.
    opening = ["click"] * self.actions + [colour] * (not self.instructions)
    return " ".join([*opening, *words])

  def oracle(self, screen: Screen) -> str:
    is_click = screen.action == "click"
    return (
      self._written(screen.word, screen.target) if is_click else f"{screen.action} {screen.word}"
    )

  def random_action(self, screen: Screen, rng: random.Random) -> str:
    if self.actions and (kind := _random_kind(rng)) != "click":
      return f"{kind} {rng.choice(_TEXTS[kind])}"
    colour = screen.word if screen.action == "click" else rng.choice(PLAIN_COLOURS)
    return self._written(colour, _random_box(rng))

  def optimal_value(self, screen: Screen) -> float:
    return 1.0


def _as_fractions(cells: Cells) -> tuple[float, ...]:
  """A point is the middle of its cell, and a box includes its last cells."""
  offsets = (0.5, 0.5) if len(cells) == 2 else (0, 0, 1, 1)
  return tuple((cell + offset) / LATTICE for cell, offset in zip(cells, offsets, strict=True))


def _random_kind(rng: random.Random) -> str:
  return rng.choice(("click",) * 4 + tuple(_TEXTS))


def _random_box(rng: random.Random) -> Cells:
  width, height = (rng.randint(_SMALLEST, _LARGEST) for _ in range(2))
  left, top = rng.randint(0, LATTICE - width), rng.randint(0, LATTICE - height)
  return left, top, left + width - 1, top + height - 1


@functools.lru_cache(1024)
def _screen(seed: int, has_actions: bool) -> Screen:
  rng, pixels, boxes = random.Random(seed), blank(), list[Cells]()
  colours, scale = rng.sample(PLAIN_COLOURS, rng.randint(3, 6)), SIDE // LATTICE
  while len(boxes) < len(colours):
    left, top, right, bottom = box = _random_box(rng)
    area = pixels[top * scale : (bottom + 1) * scale, left * scale : (right + 1) * scale]
    if not area.any():
      area[:] = COLOURS[colours[len(boxes)]]
      boxes.append(box)
  index, kind = rng.randrange(len(boxes)), _random_kind(rng) if has_actions else "click"
  word = colours[index] if kind == "click" else rng.choice(_TEXTS[kind])
  return Screen(Image.of(pixels), kind, word, boxes[index])
