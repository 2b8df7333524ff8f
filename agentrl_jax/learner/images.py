"""This module gives a micro-batch the inputs of its image tokens.

Images share one placeholder token, so packing would merge contexts that differ only in their
images. It is therefore given a negative id for each distinct tile, in the placeholders' stead.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.core.images import Media, Tile
from agentrl_jax.core.records import Episode
from agentrl_jax.learner.packing import MicroBatch
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.sharding import constrain, shard_count
from agentrl_jax.models.vision import encoders
from agentrl_jax.models.vision.features import FeatureCache
from agentrl_jax.models.vision.inputs import ImageInputs, spatial_positions
from agentrl_jax.models.vision.tower import TOWER, patch_count, patches_of


def tiles_of(episodes: Sequence[Episode]) -> list[Tile]:
  """This lists the distinct tiles in the episodes' contexts, in the order of their hashes."""
  segments = {x for episode in episodes for turn in episode.turns for x in turn.action.path()}
  tiles = {media.tile for segment in segments for media in segment.media}
  return sorted(tiles, key=lambda tile: (tile.image.sha256, tile.number))


def with_images(
  decoder: Decoder, params: Params, tiles: Sequence[Tile], batch: MicroBatch
) -> MicroBatch:
  """This completes a micro-batch in which the tokens of tile n have the id -1 - n.

  A frozen tower's features come from its cache. A trained one reads the tiles inside the loss.
  """
  tower = encoders.tower_of(decoder)
  rows = [_media_in(row, tiles) for row in batch.tokens]
  own = list(dict.fromkeys(media.tile for row in rows for media in row))
  index = np.full(batch.tokens.shape, -1, np.int32)
  if decoder.trains_tower:
    size = max(patch_count(tower, tile) for tile in own or tiles)
    firsts = {tile: n * size // tower.merge**2 for n, tile in enumerate(own)}
    inputs = ImageInputs(index, tiles=patches_of(tower, own, _room(decoder, batch, own), size))
  else:
    known = FeatureCache.of(decoder, params).features(decoder, params[TOWER], own)
    inputs = ImageInputs(index, np.zeros((*index.shape, decoder.architecture.width), np.float32))
  for r, (tile, start, length) in ((r, media) for r, row in enumerate(rows) for media in row):
    if decoder.trains_tower:
      index[r, start : start + length] = range(firsts[tile], firsts[tile] + length)
    else:
      index[r, start : start + length], inputs.features[r, start : start + length] = 0, known[tile]
  if decoder.architecture.rotary.sections:
    trees = zip(batch.positions, batch.subtree_end, rows, strict=True)
    inputs = inputs._replace(positions=np.stack([spatial_positions(tower, *x) for x in trees]))
  return dataclasses.replace(batch, tokens=np.maximum(batch.tokens, 0), images=inputs)


def _media_in(tokens: np.ndarray, tiles: Sequence[Tile]) -> list[Media]:
  """Text always follows a tile, so each run of one negative id is a whole tile."""
  edges = np.flatnonzero(np.diff(np.minimum(tokens, 0), prepend=0, append=0)).tolist()
  runs = ((start, end) for start, end in itertools.pairwise(edges) if tokens[start] < 0)
  return [Media(tiles[-1 - tokens[start]], start, end - start) for start, end in runs]


def _room(decoder: Decoder, batch: MicroBatch, tiles: Sequence[Tile]) -> int:
  """This returns the N to which a micro-batch's tiles are padded, so that few are compiled."""
  tower, (rows, length) = encoders.tower_of(decoder), batch.tokens.shape
  if not tower.is_pretrained:  # It is cheap, so the batch has room for as many as could occur.
    return rows * (length // tower.side**2)
  shards = shard_count(decoder.mesh, "batch")
  return shards << max(math.ceil(len(tiles) / shards) - 1, 0).bit_length()


def encoded(decoder: Decoder, params: Params, images: ImageInputs | None) -> ImageInputs | None:
  """This runs a trained tower, so that the inputs have `features`, and shards them by row."""
  if images is None:
    return None
  features = images.features
  if images.tiles:
    table = encoders.encode(decoder, params[TOWER], images.tiles)
    features = table.reshape(-1, table.shape[-1])[jnp.maximum(images.index, 0)]
  whole = jax.tree.map(jnp.asarray, ImageInputs(images.index, features, None, images.positions))
  return constrain(whole, decoder.mesh, "batch")
