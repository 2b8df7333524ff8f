"""This module makes any kind of tower's weights, and runs it over a batch of tiles."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.sharding import constrain, shard_count, sharding_for
from agentrl_jax.models.vision import patches, qwen, siglip
from agentrl_jax.models.vision.tower import Patches, Tower

# Each module has `shapes`, `encode`, and the `NAMES` of its weights in a Hugging Face checkpoint.
ENCODERS: dict[str, Any] = {"patches": patches, "siglip": siglip, "qwen": qwen}


def tower_of(decoder: Decoder) -> Tower:
  """This returns the tower of a model that has one."""
  assert decoder.architecture.tower
  return decoder.architecture.tower


def _shapes(decoder: Decoder) -> dict[str, tuple[int, ...]]:
  tower = tower_of(decoder)
  return ENCODERS[tower.kind].shapes(tower, decoder.architecture.width)


def abstract_weights(decoder: Decoder) -> Params:
  """This returns each weight's shape and sharding. All are float32, and matrices are split."""
  like = {}
  for name, shape in _shapes(decoder).items():
    stacks = name.startswith("layers/")
    axes = [None] * stacks + ["width"] * (len(shape) > 1 + stacks)
    like[name] = jax.ShapeDtypeStruct(
      shape, jnp.float32, sharding=sharding_for(decoder.mesh, shape, axes)
    )
  return unflatten_dict(like, sep="/")


def init_weights(decoder: Decoder, key: jax.Array) -> Params:
  """This returns new weights, with which each matrix keeps the scale of its input."""

  def new(name: str, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    if name.endswith(("bias", "norm")):
      return jnp.full(shape, float(name.endswith("norm")))
    return jax.random.normal(key, shape) / math.prod(shape[1 + name.startswith("layers/") :]) ** 0.5

  shapes = _shapes(decoder)
  keyed = zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True)
  return unflatten_dict({name: new(name, shape, key) for (name, shape), key in keyed}, sep="/")


def encode(decoder: Decoder, weights: Params, tiles: Patches) -> jax.Array:
  """This returns the features of N tiles, [N, P / merge², width].

  A pretrained tower reads one tile on each shard of the batch axis at a time, which must divide N.
  """
  tower, shards = tower_of(decoder), shard_count(decoder.mesh, "batch")
  one = functools.partial(ENCODERS[tower.kind].encode, decoder, tower, weights)
  mean, std = (np.array(x, np.float32)[:, None, None] for x in (tower.mean, tower.std))

  def together(tiles: Any) -> jax.Array:
    pixels, places = constrain(tuple(map(jnp.asarray, tiles)), decoder.mesh, "batch")
    pixels = (pixels / 255 - mean) / std
    if not tower.is_pretrained:  # It takes all tiles at once.
      x = one(*(x.reshape(-1, *x.shape[2:]) for x in (pixels, places)))
      return x.reshape(len(pixels), -1, x.shape[-1])
    return jax.vmap(one)(pixels, places) if shards > 1 else one(pixels[0], places[0])[None]

  if not tower.is_pretrained or len(tiles.pixels) == shards:
    return together(tiles)

  @jax.checkpoint
  def unless_padding(tiles: Patches) -> jax.Array:
    nothing = jnp.zeros_like(jax.eval_shape(together, tiles))
    return jax.lax.cond(tiles.places[0, 0, 0] < 0, lambda _: nothing, together, tiles)

  rounds = jax.tree.map(lambda x: x.reshape(-1, shards, *x.shape[1:]), tiles)
  features = jax.lax.map(unless_padding, rounds)
  return features.reshape(-1, *features.shape[2:])
