"""Which weights are trained: all of them, or low-rank adapters (LoRA, Hu et al. 2021)."""

import functools

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.transformer import init_params

_TRAINED_UNDER_LORA = ("_lora_a", "_lora_b", "value_head", "value_bias")


def split(decoder: Decoder, params: Params) -> tuple[Params, Params]:
  """The trained weights, and the frozen ones."""
  flat = flatten_dict(params)
  frozen = {
    path: weight
    for path, weight in flat.items()
    if decoder.lora_rank and not path[-1].endswith(_TRAINED_UNDER_LORA)
  }
  trained = {path: weight for path, weight in flat.items() if path not in frozen}
  return unflatten_dict(trained), unflatten_dict(frozen)


def join(trained: Params, frozen: Params) -> Params:
  return unflatten_dict(flatten_dict(frozen) | flatten_dict(trained))


@functools.partial(jax.jit, static_argnums=0)
def init_adapters(decoder: Decoder, key: jax.Array) -> Params:
  """Adapters that change nothing yet, and a value head at 0."""
  return split(decoder, init_params(decoder, key))[0]


def merged(decoder: Decoder, layers: Params, name: str, index: int) -> np.ndarray:
  """One layer's weight in float32, with its adapter, if it has one, added in."""

  def read(name: str) -> np.ndarray:
    return np.asarray(layers[name][index], np.float32)

  if f"{name}_lora_a" not in layers:
    return read(name)
  return read(name) + decoder.lora_scale * read(f"{name}_lora_b") @ read(f"{name}_lora_a")
