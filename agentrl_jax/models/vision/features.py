"""This module keeps the features that a tower has computed, for as long as its weights exist."""

import collections
import functools
import math
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from agentrl_jax.core.images import Tile
from agentrl_jax.models.compiling import Jit
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.sharding import constrain, shard_count
from agentrl_jax.models.vision import encoders
from agentrl_jax.models.vision.tower import TOWER, Patches, patch_count, patches_of

MAX_BYTES = 1 << 29  # This holds about 3,600 of SmolVLM-256M's tiles.
_SMALL_TILES = 64  # The encoder of a policy from scratch reads this many at once.
_CACHES: dict[tuple[Any, ...], "FeatureCache"] = {}


class FeatureCache:
  """A feature cache holds one set of weights' features of the tiles that were used most recently.

  The sampler and the learner share one if they have the same mesh, so a frozen tower reads an image
  once for both. An update makes new weights, whose cache starts empty.
  """

  def __init__(self) -> None:
    self._kept = collections.OrderedDict[tuple[str, int], np.ndarray]()
    self._bytes, self._lock = 0, threading.Lock()
    self.encoded = 0  # The tower has read this many tiles.

  @classmethod
  def of(cls, decoder: Decoder, params: Mapping[str, Any]) -> "FeatureCache":
    """This returns the cache for the tower among `params`, as a decoder computes it."""
    marker = params[TOWER]["patch"]  # Arrays never change, so this one stands for all.
    key = id(marker), decoder.mesh, decoder.dtype, decoder.architecture.tower
    if (cache := _CACHES.setdefault(key, new := cls())) is new:
      weakref.finalize(marker, _CACHES.pop, key)
    return cache

  def features(
    self, decoder: Decoder, weights: Params, tiles: Iterable[Tile]
  ) -> dict[Tile, np.ndarray]:
    """This returns each tile's features [tokens, width], and runs the tower on those it lacks."""
    with self._lock:
      found = {tile: self._kept.get(_key(tile)) for tile in tiles}
      missing = [tile for tile, features in found.items() if features is None]
      whole: Any = found | _encoded(decoder, weights, missing)
      self.encoded += len(missing)
      for tile in missing:
        self._kept[_key(tile)] = whole[tile]
        self._bytes += whole[tile].nbytes
      for tile in whole:
        self._kept.move_to_end(_key(tile))
      while self._bytes > MAX_BYTES:
        self._bytes -= self._kept.popitem(last=False)[1].nbytes
      return whole


def _key(tile: Tile) -> tuple[str, int]:
  return tile.image.sha256, tile.number  # The tile itself would keep its pixels alive.


def _encoded(decoder: Decoder, weights: Params, tiles: list[Tile]) -> dict[Tile, np.ndarray]:
  """A tile's batch has a shape that depends on it alone, so its features never depend on others."""
  tower, by_size, found = encoders.tower_of(decoder), collections.defaultdict(list), {}
  count = shard_count(decoder.mesh, "batch") if tower.is_pretrained else _SMALL_TILES
  for tile in tiles:
    by_size[patch_count(tower, tile)].append(tile)
  for size, own in by_size.items():
    for batch in (own[start : start + count] for start in range(0, len(own), count)):
      features = np.asarray(encode(decoder, weights, patches_of(tower, batch, count, size)))
      for tile, each in zip(batch, features, strict=False):
        found[tile] = each[: math.prod(tower.images.grid(tile.image))].copy()
  return found


@functools.partial(Jit, static_argnums=0)
def encode(decoder: Decoder, weights: Params, tiles: Patches) -> jax.Array:
  """This is `encoders.encode` with its result replicated, so that every host can read it."""
  return constrain(encoders.encode(decoder, weights, tiles), decoder.mesh)
