"""This module separates trained from frozen weights, for LoRA (Hu et al. 2021)."""

import dataclasses
import functools

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.quantization import dense
from agentrl_jax.models.transformer import abstract_params, init_params
from agentrl_jax.models.vision.tower import TOWER

_TRAINED_UNDER_LORA = ("_lora_a", "_lora_b", "value_head", "value_bias")
# Qwen2.5's attention has a bias with the name of the value head's. Format 1 stores it among the
# trained weights, so `split` leaves it there. It gets no initial value, gradient or update.
STORED_BASE_WEIGHT = ("layers", "value_bias")


def split(decoder: Decoder, params: Params) -> tuple[Params, Params]:
  """This returns the trained weights and the frozen ones. Without LoRA, only a tower can be."""

  def is_frozen(path: tuple[str, ...]) -> bool:
    if path[0] == TOWER:
      return not decoder.trains_tower
    return bool(decoder.lora_rank) and not path[-1].endswith(_TRAINED_UNDER_LORA)

  flat = flatten_dict(params)
  frozen = {path: weight for path, weight in flat.items() if is_frozen(path)}
  trained = {path: weight for path, weight in flat.items() if path not in frozen}
  return unflatten_dict(trained), unflatten_dict(frozen)


def join(trained: Params, frozen: Params) -> Params:
  """This reverses `split`, and returns one tree with all the weights."""
  return unflatten_dict(flatten_dict(frozen) | flatten_dict(trained))


@functools.partial(jax.jit, static_argnums=0)
def init_adapters(decoder: Decoder, key: jax.Array) -> Params:
  """This returns the initial trained weights: adapters with no effect, and a zero value head."""
  trained = flatten_dict(split(decoder, init_params(decoder, key))[0])
  new = (path for path in trained if path != STORED_BASE_WEIGHT and path[0] != TOWER)
  return unflatten_dict({path: trained[path] for path in new})


def sparing_base(decoder: Decoder, updates: Params) -> Params:
  """This zeroes the update of `STORED_BASE_WEIGHT`, which momentum or decay could still move."""
  flat = flatten_dict(updates)
  if not decoder.lora_rank or STORED_BASE_WEIGHT not in flat:
    return updates
  return unflatten_dict(flat | {STORED_BASE_WEIGHT: jax.numpy.zeros_like(flat[STORED_BASE_WEIGHT])})


def without_adapters(decoder: Decoder, params: Params) -> Params:
  """This returns the same function's weights for a decoder without LoRA, with the same sharding."""
  flat, plain = flatten_dict(params, sep="/"), {}
  like = abstract_params(dataclasses.replace(decoder, lora_rank=0, quantization="none"))
  for name, each in flatten_dict(like, sep="/").items():
    weight = dense(flat[name])
    if f"{name}_lora_a" in flat:
      b, a = (flat[f"{name}_lora_{side}"] for side in "ba")
      weight += decoder.lora_scale * jax.numpy.matmul(b, a, precision="highest")
    plain[name] = jax.device_put(weight, each.sharding)
  return unflatten_dict(plain, sep="/")


def merged(decoder: Decoder, layers: Params, name: str, index: int) -> np.ndarray:
  """This returns a weight of layer `index` in float32, with any LoRA adapter merged into it.

  A quantized weight is dequantized, since that is the base that its adapter was trained on.
  """

  def read(name: str) -> np.ndarray:
    return np.asarray(layers[name][index], np.float32)

  if f"{name}_lora_a" not in layers:
    return read(name)
  return read(name) + decoder.lora_scale * read(f"{name}_lora_b") @ read(f"{name}_lora_a")
