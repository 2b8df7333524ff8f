"""This module describes a vision encoder, and cuts a tile into the patches that it reads."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agentrl_jax.core.images import Tile
from agentrl_jax.text.image_formats import ImageFormat

TOWER = "vision"  # A model's weights hold the tower's under this key, with its connector's.


@dataclasses.dataclass(frozen=True)
class Tower:
  """A tower gives the sizes of a vision encoder. Its `kind` is a key of `encoders.ENCODERS`."""

  kind: str
  images: ImageFormat
  patch: int  # A patch has this many pixels along a side,
  merge: int = 1  # and a token this many patches.
  layers: int = 0
  width: int = 0
  heads: int = 0
  mlp_width: int = 0
  norm_eps: float = 1e-6
  mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # These standardise colours that run from 0 to 1.
  std: tuple[float, ...] = (0.5, 0.5, 0.5)
  side: int = 0  # Its learned positions cover this many patches along a side.
  frames: int = 1  # The patch embedding is for so many frames of a video. An image repeats itself.
  window: int = 0  # Patches attend within squares of this many along a side,
  global_layers: tuple[int, ...] = ()  # except in these layers.

  @property
  def is_pretrained(self) -> bool:
    """This is false for the small encoder of a policy from scratch, which is always trained."""
    return self.kind != "patches"


class Patches(NamedTuple):
  """These are N tiles of up to P patches. The patches of one token are adjacent, in row order."""

  pixels: np.ndarray  # [N, P, 3, patch, patch] uint8
  places: np.ndarray  # [N, P, 2] int32, each patch's row and column. They are -1 in the padding.


def patch_count(tower: Tower, tile: Tile) -> int:
  """This returns P for a tile. Where sizes vary it is rounded up, so that few are compiled."""
  rows, columns = tower.images.grid(tile.image)
  tokens = rows * columns
  if not tower.side:  # The buckets are the powers of two, and the sizes halfway between them.
    tokens += -tokens % (1 << max(tokens.bit_length() - 2, 3))
  return tokens * tower.merge**2


def patches_of(tower: Tower, tiles: Sequence[Tile], count: int, size: int) -> Patches:
  """This cuts up tiles, and pads them to `count` tiles of `size` patches."""
  edge, merge = tower.patch, tower.merge
  pixels = np.zeros((count, size, 3, edge, edge), np.uint8)
  places = np.full((count, size, 2), -1, np.int32)
  by_grid: dict[tuple[int, int], list[int]] = {}
  for n, tile in enumerate(tiles):
    by_grid.setdefault(tower.images.grid(tile.image), []).append(n)
  for (rows, columns), own in by_grid.items():
    used, whole = rows * columns * merge**2, np.stack([tower.images.pixels(tiles[n]) for n in own])
    cut = whole.reshape(-1, rows, merge, edge, columns, merge, edge, 3)
    pixels[own, :used] = cut.transpose(0, 1, 4, 2, 5, 7, 3, 6).reshape(-1, used, 3, edge, edge)
    cells = np.indices((rows * merge, columns * merge)).reshape(2, rows, merge, columns, merge)
    places[own, :used] = cells.transpose(1, 3, 2, 4, 0).reshape(used, 2)
  return Patches(pixels, places)
