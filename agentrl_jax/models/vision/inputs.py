"""This module lays out what a batch of tokens needs besides their ids, if some show images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from agentrl_jax.core.images import Media
from agentrl_jax.models.vision.tower import Patches, Tower


class ImageInputs(NamedTuple):
  """These give the features of the image tokens in a batch [B, T], or else the tiles to encode."""

  index: Any  # [B, T] int32. It is -1 for text, and counts through the features of any `tiles`.
  features: Any = None  # [B, T, width] float32, if they are known already.
  tiles: Patches | None = None
  positions: Any = None  # [B, T, 3] int32, under M-RoPE.


def spatial_positions(
  tower: Tower, depths: np.ndarray, subtree_end: np.ndarray, media: Sequence[Media]
) -> np.ndarray:
  """This returns M-RoPE's time, row and column for a tree of tokens [T] with these tiles, [T, 3].

  All three are equal for text. A tile that starts at p has (p, p + row, p + column), and the text
  after it goes on from the largest of those. The `media` must be in order.
  """
  positions = np.repeat(depths[:, None], 3, 1)
  for each in media:
    (rows, columns), end = tower.images.grid(each.tile.image), each.start + each.length
    cells = np.indices((1, rows, columns)).reshape(3, -1).T
    positions[each.start : end] = positions[each.start] + cells
    positions[end : subtree_end[each.start]] += shift_after(tower, each)
  return positions


def shift_after(tower: Tower, media: Media) -> int:
  """This returns what a tile adds to the later tokens' positions under M-RoPE. It is 0 or less."""
  return max(tower.images.grid(media.tile.image)) - media.length
