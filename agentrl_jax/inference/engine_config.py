"""This module fixes the paged engine's shapes, and lays out its weights and cache on one host."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from agentrl_jax.inference.decoding import Cache, Weights
from agentrl_jax.inference.engine import Stop
from agentrl_jax.models import sharding
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.attention import paged
from agentrl_jax.models.compiling import is_small, on_one_cpu
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.transformer import abstract_params
from agentrl_jax.text.stops import stop_automaton

# A compiler turns a `Stop` into a table of transitions, [states, token_count] int32.
StopCompiler = Callable[[Stop], np.ndarray]


def sampling_mesh(devices: Sequence[jax.Device], a: Architecture, tensor: int = 0) -> Mesh:
  """This returns a mesh for sampling, with the weights split over `tensor` devices.

  Decoding is bound by reading the weights, so by default they are split as far as they can be.
  """
  tensor = tensor or math.gcd(len(devices), a.kv_heads, a.mlp_width)
  return sharding.mesh_of(devices, (len(devices) // tensor, 1, tensor))


def stop_compiler(decoder: Decoder, pieces: Sequence[bytes]) -> StopCompiler:
  """This returns the compiler for a tokenizer's pieces. It keeps the last table that it made."""
  pieces = pieces[: decoder.architecture.token_count]
  return functools.lru_cache(1)(lambda stop: stop_automaton(pieces, stop.strings, stop.tokens))


@dataclasses.dataclass(eq=False)
class EngineConfig:
  """This config sizes a paged engine. Engines with the same config share their compiled code."""

  decoder: Decoder  # It is on a mesh of this host's devices, which need not be the learner's.
  compile_stop: StopCompiler
  max_tokens: int  # A sequence has at most this many tokens, including its prompt.
  slots: int  # At most this many sequences are decoded at once.
  cache_tokens: int = 0  # The cache grows to at most this many. 0 is all that the slots can need.

  def __post_init__(self) -> None:
    platform, small = sharding.platform_of(self.decoder.mesh), is_small(self.decoder)
    self.page_size = 16 if platform == "cpu" else 64
    # The host calls each layer, which compiles so quickly that batches can have many shapes.
    self.by_layer = on_one_cpu(self.decoder) and not small
    self.table_width = self._pages(self.max_tokens)
    self.block = 2  # On a CPU, XLA's loop reads this many pages of a row at a time.
    # Elsewhere it reads up to this many in all, since a GPU waits for the host between rounds.
    self.round_pages = 0 if platform == "cpu" else 512
    # A return to the host, and the prefill after it, cost about this many decoding steps.
    self.patience = 0.5 if self.by_layer else 4.0
    # A prefill's batch has one of these numbers of tokens.
    self.prefill_sizes = (256,) if small else (32, 64, 128, 256, 512, 1024, 2048)
    # A cache starts with at least this many bytes, since each of its sizes is compiled anew.
    self.least_bytes = 1 << (24 if platform == "cpu" else 30)
    self.most_pages = 0  # No cache has had more. Later ones start there, so they compile nothing.

  @property
  def batch_sizes(self) -> list[int]:
    """These are the numbers of rows that a decoding batch can have."""
    if self.by_layer:
      return [self.slots, *(1 << n for n in range((self.slots - 1).bit_length()))]
    return [self.slots, *[self.slots // 4] * (self.slots >= 32)]

  @property
  def page_limit(self) -> int:
    """This is the most pages that the cache may have. The longest sequence always fits."""
    longest = self._pages(self.max_tokens)
    # One more page than it fills may be held as the source of a copy.
    enough = self.slots * (longest + 1)
    return (
      min(max(self._pages(self.cache_tokens), longest + 1), enough) if self.cache_tokens else enough
    )

  @property
  def first_pages(self) -> int:
    """This is the number of pages that a cache starts with."""
    layer = jax.tree.leaves(paged.abstract_pages(self.decoder, 1, self.page_size))
    each = self.decoder.architecture.layers * sum(x.size * x.dtype.itemsize for x in layer)
    return min(1 << (self.least_bytes // each).bit_length(), self.page_limit)

  def _pages(self, tokens: int) -> int:
    return -(-tokens // self.page_size)

  def attention(
    self, positions: Any, table: Any, shared: paged.SharedPrefixes | None = None
  ) -> paged.PagedAttention:
    """This returns the attention context for positions [B, T] and their page table [B, W]."""
    pages = self.round_pages
    block = min(max(pages // len(table), 1), 16) if pages else self.block
    return paged.PagedAttention(self.decoder, block, positions, table, shared, bool(pages))

  def abstract_weights(self) -> Weights:
    """This returns each weight's shape, dtype and sharding, as a `jax.ShapeDtypeStruct`."""

    def one_layer(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
      placed = x.sharding.update(spec=x.sharding.spec[1:])
      return jax.ShapeDtypeStruct(x.shape[1:], _dtype_of(self.decoder, x), sharding=placed)

    non_layer = dict(abstract_params(self.decoder))
    layer = jax.tree.map(one_layer, non_layer.pop("layers"))
    return Weights(non_layer, [layer] * self.decoder.architecture.layers)

  def weights(self, params: Mapping[str, Any], *, copy: bool = False) -> Weights:
    """This gathers the learner's `params` onto this host's sampling mesh, one part at a time.

    Every host must call it. With `copy`, the result outlives the next update of `params`.
    """
    like, mesh = self.abstract_weights(), params["final_norm"].sharding.mesh
    if mesh.size == 1 and on_one_cpu(self.decoder):
      return _as_views(params, like, copy=copy)

    def placed(whole: Params, like: Params) -> Params:
      local = {name: array.addressable_data(0) for name, array in whole.items()}
      moved = jax.device_put(local, {name: like[name].sharding for name in whole})
      return jax.block_until_ready(moved)  # So a device never holds two gathered parts at once.

    non_layer: Params = {}
    for name in like.non_layer:
      whole = jax.device_put(params[name], sharding.sharding_for(mesh, (), ()))
      # `device_put` can alias a shard even with may_alias=False.
      non_layer |= placed({name: whole.copy() if copy else whole}, like.non_layer)
    layers = [
      placed(_whole_layer(self.decoder, mesh, params["layers"], index), layer)
      for index, layer in enumerate(like.layers)
    ]
    return Weights(non_layer, layers)

  def abstract_cache(self, pages: int) -> Cache:
    """This returns the shapes, dtypes and shardings of a KV cache, without allocating it."""
    layer = paged.abstract_pages(self.decoder, pages, self.page_size)
    return [layer] * self.decoder.architecture.layers


def _as_views(params: Mapping[str, Any], like: Weights, *, copy: bool) -> Weights:
  """This unstacks the layers through NumPy, whose slices of a CPU's arrays need no new memory."""
  stacks = {name: np.asarray(stack) for name, stack in params["layers"].items()}
  layers = [{name: stack[n] for name, stack in stacks.items()} for n in range(len(like.layers))]
  views = Weights({name: np.asarray(params[name]) for name in like.non_layer}, layers)
  cast = jax.tree.map(lambda x, y: x.astype(y.dtype, copy=copy), views, like)
  # An array that XLA cannot alias is copied in the background, and must be before its donation.
  return jax.block_until_ready(jax.device_put(cast, jax.tree.map(lambda x: x.sharding, like)))


def _dtype_of(decoder: Decoder, stack: jax.Array | jax.ShapeDtypeStruct) -> np.dtype:
  return jnp.dtype(decoder.dtype) if stack.ndim > 2 else stack.dtype


@functools.partial(jax.jit, static_argnums=(0, 1))
def _whole_layer(decoder: Decoder, mesh: Mesh, layers: Params, index: int) -> Params:
  """This replicates one layer on `mesh` for every host, with matrices in the compute dtype."""
  cast = {name: x[index].astype(_dtype_of(decoder, x)) for name, x in layers.items()}
  return jax.tree.map(lambda x: sharding.constrain(x, mesh), cast)
