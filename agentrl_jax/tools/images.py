"""These tools crop and draw on the images of a task's question."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import PIL.ImageDraw

from agentrl_jax.core.images import Image
from agentrl_jax.core.settings import Setting, integer

_SCALE = Setting(
  1000,
  integer(0),
  "The image tools' coordinates run from 0 to this along each edge. With 0 they are pixels.",
  "tools.coordinates",
)


@dataclasses.dataclass(frozen=True)
class _ImageTool:
  """An image tool has its own description, and gets a task's images from `with_images`."""

  scale: int = _SCALE.field()
  images: Sequence[Image] = ()

  def __post_init__(self) -> None:
    unit = f"run from 0 to {self.scale}" if self.scale else "are pixels"
    summary = (type(self).__call__.__doc__ or "").strip()
    text = f"{summary} Coordinates {unit}, from the top left. `image` counts from 1."
    vars(self).update(__doc__=text, __name__=type(self).__name__.lower())

  def with_images(self, images: Sequence[Any]) -> Self:
    """This returns the tool for one task, given the images of its question."""
    return dataclasses.replace(self, images=list(map(Image.of, images)))

  def _located(self, number: int, *coordinates: float) -> tuple[Image, list[int]]:
    """This returns an image, and some x and y in turn as pixels that are clamped to its edges."""
    if not 1 <= number <= len(self.images):
      raise ValueError(f"the question has {len(self.images)} image(s)")
    image = self.images[number - 1]
    pairs = zip(coordinates, (image.width, image.height) * 2, strict=True)
    return image, [round(min(max(x * n / (self.scale or n), 0), n)) for x, n in pairs]


class Crop(_ImageTool):
  """This tool shows a part of an image at its full resolution."""

  def __call__(self, left: float, top: float, right: float, bottom: float, image: int = 1) -> Image:
    """Shows a box of the question's image up close."""
    whole, (x0, y0, x1, y1) = self._located(image, left, top, right, bottom)
    if x0 >= x1 or y0 >= y1:
      raise ValueError("the box is empty")
    return Image.of(whole.pixels[y0:y1, x0:x1])


class Draw(_ImageTool):
  """This tool shows an image with a line on it, as an aid to reading a chart."""

  def __call__(self, x1: float, y1: float, x2: float, y2: float, image: int = 1) -> Image:
    """Shows the question's image with a red line between two points."""
    whole, ends = self._located(image, x1, y1, x2, y2)
    inside = [min(x, n - 1) for x, n in zip(ends, (whole.width, whole.height) * 2, strict=True)]
    canvas, thickness = whole.to_pillow(), max(whole.width, whole.height) // 256 + 1
    PIL.ImageDraw.Draw(canvas).line(inside, "red", thickness)
    return Image.of(canvas)
