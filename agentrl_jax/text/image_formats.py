"""This module says how each kind of model cuts an image into tiles, and marks them in a chat."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from PIL.Image import Resampling

from agentrl_jax.core.images import Image, Media, Tile
from agentrl_jax.core.records import Origin, Segment

Grid = tuple[int, int]  # A tile's tokens stand in so many rows and columns.


class ImageFormat(abc.ABC):
  """An image format is the host's half of a vision encoder: its resizing and its special tokens."""

  placeholder: ClassVar[str]  # A tile's features take the places of this token.
  marker: ClassVar[str]  # The chat template writes this for an image.

  @abc.abstractmethod
  def markup(self, image: Image) -> str:
    """This returns the text that replaces the marker, with one placeholder for each tile."""

  @abc.abstractmethod
  def grid(self, image: Image) -> Grid:
    """This returns the rows and columns of the tokens of each of an image's tiles."""

  @abc.abstractmethod
  def pixels(self, tile: Tile) -> np.ndarray:
    """This returns the pixels that the encoder reads, [height, width, 3] uint8."""


@dataclasses.dataclass(frozen=True)
class FixedSize(ImageFormat):
  """A policy from scratch stretches every image to one square, and has a token for each patch."""

  size: int
  patch: int

  placeholder = marker = "<|image|>"
  closing: ClassVar[str] = "<|end_image|>"  # A context's last token must be one of text.

  def markup(self, image: Image) -> str:
    return self.placeholder + self.closing

  def grid(self, image: Image) -> Grid:
    return self.size // self.patch, self.size // self.patch

  def pixels(self, tile: Tile) -> np.ndarray:
    return _resized(tile.image.pixels, self.size, self.size, Resampling.BOX)


@dataclasses.dataclass(frozen=True)
class Tiled(ImageFormat):
  """SmolVLM scales an image's longest edge, and cuts it into square tiles in row order.

  If that gives several, the whole image follows them as one more.
  """

  longest_edge: int
  size: int  # A tile has this many pixels along a side,
  tokens: int  # and this many tokens.
  splits: bool = True

  placeholder = marker = "<image>"

  def markup(self, image: Image) -> str:
    (rows, columns), around = self._tiles(image), "<fake_token_around_image>"
    whole = f"{around}<global-img>{self.placeholder}{around}"
    if rows * columns == 1:
      return whole
    cells = ([f"<row_{r + 1}_col_{c + 1}>" for c in range(columns)] for r in range(rows))
    lines = ("".join(around + cell + self.placeholder for cell in row) for row in cells)
    return "\n".join([*lines, "", whole])

  def grid(self, image: Image) -> Grid:
    return self.tokens, self.tokens

  def pixels(self, tile: Tile) -> np.ndarray:
    size, (rows, columns) = self.size, self._tiles(tile.image)
    stretched = _stretched(tile.image, self._scaled(tile.image), (rows * size, columns * size))
    if tile.number == rows * columns:
      return _resized(stretched, size, size, Resampling.LANCZOS)
    row, column = divmod(tile.number, columns)
    return stretched[row * size : (row + 1) * size, column * size : (column + 1) * size]

  def _scaled(self, image: Image) -> tuple[int, int]:
    short = _other_edge(image.height, image.width, self.longest_edge)
    edges = max(short + short % 2, 1), self.longest_edge
    return edges if image.width >= image.height else edges[::-1]

  def _tiles(self, image: Image) -> tuple[int, int]:
    if not self.splits:
      return 1, 1
    (height, width), long = self._scaled(image), -(-self.longest_edge // self.size)
    short = max(-(-_other_edge(height, width, long * self.size) // self.size), 1)
    return (short, long) if width >= height else (long, short)


@dataclasses.dataclass(frozen=True)
class DynamicResolution(ImageFormat):
  """Qwen2.5-VL keeps an image's shape, and rounds its edges to whole tokens within a budget."""

  unit: int  # A token covers this many pixels along a side.
  min_pixels: int
  max_pixels: int

  placeholder = "<|image_pad|>"
  marker = f"<|vision_start|>{placeholder}<|vision_end|>"

  def markup(self, image: Image) -> str:
    return self.marker

  def grid(self, image: Image) -> Grid:
    edges, unit, area = (image.height, image.width), self.unit, image.height * image.width
    rows, columns = (round(edge / unit) for edge in edges)
    if rows * columns * unit**2 > self.max_pixels:
      excess = math.sqrt(area / self.max_pixels)
      rows, columns = (max(math.floor(edge / excess / unit), 1) for edge in edges)
    elif rows * columns * unit**2 < self.min_pixels:
      rows, columns = (math.ceil(x * math.sqrt(self.min_pixels / area) / unit) for x in edges)
    return rows, columns

  def pixels(self, tile: Tile) -> np.ndarray:
    rows, columns = self.grid(tile.image)
    return _resized(tile.image.pixels, rows * self.unit, columns * self.unit, Resampling.BICUBIC)


def _other_edge(height: int, width: int, longest: int) -> int:
  """This scales the shorter edge with the longer, and rounds exactly as transformers does."""
  return int(longest / (width / height) if width >= height else longest * (width / height))


@functools.lru_cache(4)  # An image's tiles are read one after another.
def _stretched(image: Image, *sizes: tuple[int, int]) -> np.ndarray:
  pixels = image.pixels
  for height, width in sizes:
    pixels = _resized(pixels, height, width, Resampling.LANCZOS)
  return pixels


def _resized(pixels: np.ndarray, height: int, width: int, method: Resampling) -> np.ndarray:
  if pixels.shape[:2] == (height, width):
    return pixels
  return np.asarray(Image("", pixels).to_pillow().resize((width, height), method))


class TileStart(int):
  """In a chat format's output, this is the id of a tile's first placeholder, and knows the tile.

  So a tile is found by its place and never by its id, which a policy could also sample.
  """

  tile: Tile
  length: int


def with_tiles(
  tokens: Sequence[int], placeholder: int, images: Sequence[Image], form: ImageFormat
) -> list[int]:
  """This repeats each tile's placeholder in the encoded markup, once for each of its features."""
  counts = ((image, form.markup(image).count(form.placeholder)) for image in images)
  tiles, expanded = (Tile(image, n) for image, count in counts for n in range(count)), list[int]()
  for token in tokens:
    if token != placeholder:
      expanded.append(token)
      continue
    first = TileStart(token)
    first.tile = next(tiles)
    first.length = math.prod(form.grid(first.tile.image))
    expanded += [first, *[token] * (first.length - 1)]
  return expanded


def context_segment(
  tokens: Sequence[int], origin: Origin, parent: Segment | None = None
) -> Segment:
  """This makes a segment of a chat format's tokens, with the media of any tiles among them."""
  if TileStart not in map(type, tokens):
    return Segment(tuple(tokens), origin, parent)
  media = (Media(x.tile, n, x.length) for n, x in enumerate(tokens) if isinstance(x, TileStart))
  return Segment(tuple(map(int, tokens)), origin, parent, media=tuple(media))
