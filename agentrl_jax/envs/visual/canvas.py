"""This module has the colours and the canvas that the visual environments draw with."""

import numpy as np

SIDE = 32  # A view has this many pixels along a side.
COLOURS = {
  "red": (230, 25, 25),
  "green": (20, 160, 40),
  "blue": (30, 70, 240),
  "yellow": (250, 225, 20),
  "purple": (140, 30, 180),
  "orange": (250, 135, 20),
  "cyan": (40, 230, 240),
  "pink": (255, 170, 200),
  "brown": (125, 75, 25),
  "lime": (150, 255, 60),
  "teal": (0, 128, 128),
  "navy": (10, 10, 110),
  "olive": (128, 128, 0),
  "magenta": (250, 30, 230),
  "grey": (128, 128, 128),
  "white": (255, 255, 255),
}
PLAIN_COLOURS = tuple(COLOURS)[:6]  # These are the easiest to tell apart, and to name.


def blank(colour: tuple[int, int, int] = (0, 0, 0)) -> np.ndarray:
  """This returns a view in one colour, [SIDE, SIDE, 3] uint8."""
  return np.full((SIDE, SIDE, 3), colour, np.uint8)


def enlarged(pixels: np.ndarray, factor: int) -> np.ndarray:
  """This turns each pixel of an array [H, W, ...] into a square of `factor` along a side."""
  return pixels.repeat(factor, 0).repeat(factor, 1)
