"""This module shows any grid game as pixels, in place of its text."""

import dataclasses
import functools
import random
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import Image
from agentrl_jax.core.plugins import name_of
from agentrl_jax.core.records import Feedback, Task, replaced
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.core.settings import integer, setting
from agentrl_jax.envs import checked
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.envs.protocol import Environment, Prompt
from agentrl_jax.envs.visual.canvas import COLOURS
from agentrl_jax.envs.wrappers import StateWrapper

_SYMBOLS = {"_": "white", "#": "grey", "P": "red", "G": "green", "O": "blue", "X": "brown"}
_SYMBOLS |= {"*": "yellow", "S": "purple", "?": "teal"}
_LETTERED = 16  # A cell with at least this many pixels along a side also shows its symbol.
_LEGEND = "You see the grid as an image, in which you are the red P."


@functools.lru_cache(256)
def _square(symbol: str, side: int) -> np.ndarray:
  colour = COLOURS.get(_SYMBOLS.get(symbol, "")) or tuple(seed_at(symbol).to_bytes(8)[-3:])
  square = PIL.Image.new("RGB", (side, side), colour)
  if side >= _LETTERED:
    pen = PIL.ImageDraw.Draw(square)
    pen.rectangle((0, 0, side - 1, side - 1), outline="black")
    pen.text((side / 2, side / 2), symbol.strip("_"), "black", anchor="mm", font_size=0.7 * side)
  return np.asarray(square)


@functools.lru_cache(1024)
def draw_grid(text: str, side: int) -> Image:
  """This draws rows of symbols as squares of `side` pixels, with one colour for each symbol."""
  rows = [line.split() for line in text.splitlines() if line.strip()]
  if len(set(map(len, rows))) != 1:
    raise InputError(f"env.pixels needs equally long rows from `render_text`, not {text!r:.80}.")
  return Image.of(np.vstack([np.hstack([_square(symbol, side) for symbol in x]) for x in rows]))


@dataclasses.dataclass(frozen=True)
class Pixels(StateWrapper):
  """This wrapper draws `render_text` in place of the last prompt message and each observation."""

  env: Environment[Any]
  cell: int = setting(
    0,
    integer(0, 256),
    "Above 0, a grid game is an image with cells of so many pixels.",
    switch=True,
  )

  def __post_init__(self) -> None:
    if not self.env.supports("render_text") or roles_of(self.env):
      raise InputError(
        f"env.pixels.cell is for one agent's game with a `render_text` method, which "
        f"{name_of(self.env)} is not."
      )
    if getattr(self.env, "renders_hidden_cells", False):
      raise InputError(
        f"A picture of {name_of(self.env)} would show its hidden goal. Use its text."
      )

  def _view(self, state: Any) -> tuple[Image]:
    return (draw_grid(self.env.render_text(state), self.cell),)

  def reset(self, task: Task) -> tuple[Any, Prompt]:
    state, (*earlier, last) = checked.reset(self.env, task)
    text = _LEGEND if earlier and "P" in self.env.render_text(state).split() else ""
    return state, [*earlier, dataclasses.replace(last, content=text, images=self._view(state))]

  def step(self, state: Any, action: str, rng: random.Random) -> tuple[Any, Feedback]:
    state, feedback = checked.step(self.env, state, action, rng)
    if feedback.context:
      raise InputError("env.pixels.cell needs a game that does not rewrite its context.")
    return state, replaced(feedback, observation="", images=self._view(state))
