"""This module has a task whose answer is too fine to see until the policy zooms in on it."""

import dataclasses
import functools
import random
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agentrl_jax.core.images import Image
from agentrl_jax.core.records import CallStatus, Feedback, Task, replaced
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.core.settings import FRACTION, integer, setting
from agentrl_jax.envs.tool_use import StatelessToolEnvironment, ToolState
from agentrl_jax.envs.visual.canvas import COLOURS, SIDE, blank, enlarged
from agentrl_jax.tools.knowledge_graph import NAMES
from agentrl_jax.tools.toolbox import Tool

_Y, _X = np.indices((SIDE, SIDE))
# Each 4 by 4 block of each pattern is half ink, so their averages are all the same.
_INK = {
  "rows": _Y // 2,
  "columns": _X // 2,
  "checks": _Y // 2 + _X // 2,
  "diagonals": (_Y + _X) // 2,
}
PATTERNS = tuple(_INK)
CELLS = tuple(string.ascii_lowercase[:16])  # A letter is one token.


class Cell(NamedTuple):
  """A cell has a colour and a pattern. A legible pattern is four times as coarse."""

  colour: str
  pattern: str
  is_legible: bool


_BLANK = Cell("", "", False)


@functools.cache
def _close_view(cell: Cell) -> Image:
  if cell == _BLANK:
    return Image.of(blank())
  ink = _INK[cell.pattern] % 2
  ink = enlarged(ink, 4)[:SIDE, :SIDE] if cell.is_legible else ink
  return Image.of((0.65 * np.array(COLOURS[cell.colour]) + 88 * ink[..., None]).astype(np.uint8))


@functools.cache
def _far_view(cell: Cell) -> np.ndarray:
  blocks = _close_view(cell).pixels.reshape(SIDE // 4, 4, SIDE // 4, 4, 3)
  return blocks.mean((1, 3)).astype(np.uint8)


class Page(NamedTuple):
  """A page is 16 cells in row order, with the view of them all at a quarter of their size."""

  cells: tuple[Cell, ...]
  asked: int  # A question about the page is about this cell.
  overview: Image


@functools.lru_cache(1024)
def _page(seed: int, name: str, legible: float, count: int) -> Page:
  rng = rng_at("zoom", seed, name)
  colours, is_legible = rng.sample(list(COLOURS), len(CELLS)), rng.random() < legible
  cells = tuple(Cell(colour, rng.choice(PATTERNS), is_legible) for colour in colours)
  filled = rng.sample(range(len(CELLS)), count)
  cells = tuple(cell if n in filled else _BLANK for n, cell in enumerate(cells))
  views = np.reshape(list(map(_far_view, cells)), (4, 4, SIDE // 4, SIDE // 4, 3))
  return Page(cells, filled[0], Image.of(views.swapaxes(1, 2).reshape(SIDE, SIDE, 3)))


class _Tools(NamedTuple):
  """These are one task's tools."""

  seed: int
  names: Sequence[str]  # These are the pages' names. A single page has the empty one.
  legible: float
  cells: int

  def zoom(self, cell: str) -> Image:
    """Shows one cell up close, such as f. If there are several pages, name the page first."""
    words = cell.lower().split() or [""]
    name, place = words[0] if self.names[0] else "", words[-1]  # Words between them are free.
    if name not in self.names or place not in CELLS:
      raise ValueError("no such cell")
    return _close_view(_page(self.seed, name, self.legible, self.cells).cells[CELLS.index(place)])

  def search(self, page: str) -> Image:
    """Shows the page that has this name."""
    if (name := page.strip().lower()) not in self.names:
      raise ValueError("no such page")
    return _page(self.seed, name, self.legible, self.cells).overview


@dataclasses.dataclass(frozen=True)
class Zoom(StatelessToolEnvironment):
  """The policy sees 16 coloured cells, and is asked for the pattern of one colour. Chance is 1/4.

  The overview averages the patterns away, and the tool `zoom` shows one cell. With `pages`, the
  prompt has no image, and the tool `search` finds the page that the question names.
  """

  legible: float = setting(0.0, FRACTION, "The share of pages whose overview shows the patterns.")
  pages: int = setting(0, integer(0, len(NAMES)), "Above 0, so many pages must be searched.")
  cells: int = setting(16, integer(1, 16), "The coloured cells. Any others are black.")
  syntax: str = "tags"
  instructions: bool = True

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return 1 + (not self.legible) + bool(self.pages)

  @property
  def _names(self) -> tuple[str, ...]:
    return tuple(name.lower() for name in NAMES[: self.pages]) or ("",)

  def _asked(self, task: Task) -> tuple[str, str, Cell]:
    """This returns the name of the page that a task asks about, the cell's name and the cell."""
    page = self._page(task, name := _asked_page(task.seed, self._names))
    return name, CELLS[page.asked], page.cells[page.asked]

  def _page(self, task: Task, name: str) -> Page:
    return _page(task.seed, name, self.legible, self.cells)

  def question(self, task: Task) -> str:
    name, _, cell = self._asked(task)
    if not self.instructions:
      return f"{name} {cell.colour}".strip()
    where = f" on the page {name}" * bool(name)
    patterns = f"Say one of {', '.join(PATTERNS)}."
    return (
      f"The cells are a to p, in row order. What is on the {cell.colour} one{where}? {patterns}"
    )

  def question_images(self, task: Task) -> Sequence[Image]:
    return [] if self.pages else [self._page(task, "").overview]

  def tools(self, task: Task) -> Sequence[Tool]:
    own = _Tools(task.seed, self._names, self.legible, self.cells)
    return [own.search, own.zoom] if self.pages else [own.zoom]

  def gold(self, task: Task) -> str:
    return self._asked(task)[2].pattern

  def is_correct(self, task: Task, answer: str) -> bool:
    words, cell = answer.lower().split(), self._asked(task)[2]
    return words in ([cell.pattern], [cell.colour, cell.pattern])

  def respond(self, state: ToolState, text: str, rng: random.Random) -> tuple[ToolState, Feedback]:
    state, feedback = super().respond(state, text, rng)
    name, _, cell = self._asked(state.task)
    calls = [call for call in state.calls if call.status is CallStatus.OK]
    zoomed = any(call.name == "zoom" for call in calls)
    info: dict[str, object] = {"zoomed": zoomed, "needless_zoom": zoomed and cell.is_legible}
    if self.pages:
      found = [x.arguments["page"].strip().lower() for x in calls if x.name == "search"]
      info |= {"retrieved": found, "relevant": [name], "recall": name in found}
    return state, replaced(feedback, info=info if feedback.done else {})

  def oracle(self, state: ToolState) -> str:
    name, place, cell = self._asked(state.task)
    return self._script(state, name, None if cell.is_legible else place, cell.pattern)

  def random_action(self, state: ToolState, rng: random.Random) -> str:
    place = rng.choice(CELLS) if rng.random() < 0.5 else None
    return self._script(state, rng.choice(self._names), place, rng.choice(PATTERNS))

  def _script(self, state: ToolState, name: str, place: str | None, pattern: str) -> str:
    if self.pages and not state.calls:
      return self.write_call("search", page=name)
    if len(state.calls) > bool(self.pages):
      return self.write_answer(pattern)
    # A small policy finds a colour several times sooner if that is the last word it wrote.
    colour = self._asked(state.task)[2].colour * (not self.instructions)
    if place:
      return self.write_call("zoom", cell=" ".join(filter(None, [name, colour, place])))
    return self.write_answer(f"{colour} {pattern}".strip())

  def optimal_value(self, state: ToolState) -> float:
    return 1.0


@functools.lru_cache(1024)
def _asked_page(seed: int, names: tuple[str, ...]) -> str:
  return random.Random(seed).choice(names)
