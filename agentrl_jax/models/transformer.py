"""This module runs the transformer and its value head, as pure functions of their weights."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.models import quantization
from agentrl_jax.models.architecture import LayerKind
from agentrl_jax.models.attention.softmax import NO_WINDOW
from agentrl_jax.models.attention.tree import TreeAttention
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.delta.tree import Tree
from agentrl_jax.models.experts import Replay, RouterInput
from agentrl_jax.models.layer import Context, Layer, Routed
from agentrl_jax.models.module import PRODUCTS, Module
from agentrl_jax.models.sharding import constrain, shard_like, sharding_for
from agentrl_jax.models.stationary import is_stationary, near_weights
from agentrl_jax.models.vision import encoders
from agentrl_jax.models.vision.inputs import ImageInputs
from agentrl_jax.models.vision.tower import TOWER

# For each `remat` choice, these activations of a layer are saved, besides the layer's input.
KEPT = {"elementwise": (*PRODUCTS, "attention"), "products": ("attention",), "everything": ()}
_REPLAYED = "router_choices"  # The scan carries the routing among the sparse layers' weights.


class _NonLayer(Module):
  """This module holds the weights outside the layers: embeddings, final norm and value head."""

  def setup(self) -> None:
    a = self.decoder.architecture
    init = nn.initializers.normal(a.width**-0.5)
    self.table = self.stored("embedding", init, vocab=a.vocab_size, width=a.width)
    if not a.tied_embeddings:
      self.stored("unembedding", init, vocab=a.vocab_size, width=a.width)
    self.scale = self.norm_weight("final_norm", a.width)
    self.weight("value_head", nn.initializers.zeros, features=a.width)
    self.weight("value_bias", nn.initializers.zeros, features=1)

  def embed(self, tokens: jax.Array) -> jax.Array:
    """This looks up tokens [B, T], and returns their embeddings [B, T, width]."""
    a, mesh = self.decoder.architecture, self.decoder.mesh
    table = self.table if is_stationary(tokens, mesh) else constrain(self.table, mesh, "vocab")
    x = near_weights(quantization.dense(table[tokens]), mesh, "width")
    x = constrain(x, mesh, "batch", "tokens")
    return x * a.width**0.5 if a.scaled_embedding else x

  def finish(self, x: jax.Array) -> jax.Array:
    """This applies the final norm to x [..., width]."""
    return self.normalized(x, self.scale)


def embed(
  decoder: Decoder,
  params: Params,
  tokens: jax.Array,
  positions: jax.Array,
  images: ImageInputs | None = None,
) -> tuple[jax.Array, jax.Array]:
  """This returns the first layer's input [B, T, width] and RoPE's cosines and sines.

  `tokens` and `positions` are [B, T]. The cosines and sines are [kinds, 2, B, T, 1, R/2], with a
  second kind if the local layers have their own RoPE settings. The `images` must have features.
  """
  a = decoder.architecture
  x: Any = _NonLayer(decoder).apply({"params": params}, tokens, method="embed")
  kinds = (a.rotary, a.local_rotary) if a.local_rotary else (a.rotary,)
  positions = positions[..., None]
  if images:
    x = jnp.where(images.index[..., None] >= 0, images.features, x)
  if images and a.rotary.sections:
    positions = images.positions[..., np.repeat(range(3), a.rotary.sections)]
  angles = jnp.stack([positions[..., None, :] * kind.frequencies(a.head_dim) for kind in kinds])
  rotations = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
  if any(kind.amplitude != 1 for kind in kinds):
    rotations = jnp.stack(
      [own * kind.amplitude for own, kind in zip(rotations, kinds, strict=True)]
    )
  return x, rotations


def apply_layer(
  decoder: Decoder,
  weights: Params,
  is_local: jax.Array,
  x: jax.Array,
  rotations: jax.Array,
  context: Context,
  cache: Any,
) -> tuple[jax.Array, Any]:
  """This runs one layer on x [B, T, width], and returns the next x and the updated cache.

  `weights` are that one layer's, and `rotations` come from `embed`. The scalar `is_local` selects
  the sliding window and its RoPE settings.
  """
  a = decoder.architecture
  rotation = jnp.where(is_local, rotations[1], rotations[0]) if a.local_rotary else rotations[0]
  window = jnp.where(is_local, a.window, NO_WINDOW) if a.window else None
  layer = Layer(decoder, LayerKind("delta_norm" in weights, "router" in weights))
  result: Any = layer.apply({"params": weights}, x, rotation, window, context, cache)
  return result


def layer_weights(decoder: Decoder, stacks: Params, layer: int) -> Params:
  """This takes one layer's weights out of `params["layers"]`."""
  indices = decoder.architecture.stack_indices(stacks, layer)
  return {name: stacks[name][index] for name, index in indices.items()}


def local_layers(decoder: Decoder) -> np.ndarray:
  """This returns a [layers] bool array that is true for the architecture's local layers."""
  return np.isin(np.arange(decoder.architecture.layers), decoder.architecture.local_layers)


def finish(decoder: Decoder, params: Params, x: jax.Array) -> jax.Array:
  """This turns the last layer's output [..., width] into the hidden states that the heads read."""
  hidden: Any = _NonLayer(decoder).apply({"params": params}, x, method="finish")
  return hidden


def forward(
  decoder: Decoder,
  params: Params,
  tokens: jax.Array,
  positions: jax.Array,
  subtree_end: jax.Array,
  routing: jax.Array | None = None,
  images: ImageInputs | None = None,
) -> jax.Array:
  """This runs the model over packed token trees, and returns hidden states [B, T, width].

  `tokens`, `positions` and `subtree_end` are [B, T]. `attention.mask` defines the last two.
  `routing` [B, T, sparse layers, k] gives each token's experts, or -1 to let the router choose.
  """
  a, (x, rotations) = decoder.architecture, embed(decoder, params, tokens, positions, images)
  attention = TreeAttention(decoder, positions, subtree_end)
  tree: Any = Tree.of(subtree_end) if a.delta_layers else None
  policy = jax.checkpoint_policies.save_only_these_names("routing", *KEPT[decoder.remat])

  # The scan is over the shortest run of layers whose kinds repeat, which is mostly one layer.
  period = next(n for n in range(1, a.layers + 1) if a.kinds == a.kinds[:n] * (a.layers // n))

  @functools.partial(jax.checkpoint, prevent_cse=period > 1, policy=policy)
  def step(x: jax.Array, layer: tuple[Params, jax.Array]) -> tuple[jax.Array, None]:
    weights, is_local = dict(layer[0]), layer[1]
    cache = Routed(None, Replay(weights.pop(_REPLAYED))) if _REPLAYED in weights else None
    context = tree if "delta_norm" in weights else attention
    return apply_layer(decoder, weights, is_local, x, rotations, context, cache)[0], None

  def steps(x: jax.Array, layers: tuple[Params, jax.Array]) -> tuple[jax.Array, None]:
    for n in range(period):
      x, _ = step(x, (layer_weights(decoder, layers[0], n), layers[1][n]))
    return x, None

  replayed = {} if routing is None else {_REPLAYED: jnp.moveaxis(routing, 2, 0)}
  layers: Any = params["layers"] | replayed, local_layers(decoder)
  if period > 1:
    layers = jax.tree.map(lambda x: x.reshape(a.layers // period, -1, *x.shape[1:]), layers)
  return finish(decoder, params, jax.lax.scan(steps if period > 1 else step, x, layers)[0])


def last_router_input(
  decoder: Decoder,
  params: Params,
  tokens: jax.Array,
  positions: jax.Array,
  subtree_end: jax.Array,
  images: ImageInputs | None = None,
) -> jax.Array:
  """This is `forward` up to the last layer's router, and returns its input [B, T, width]."""
  x, rotations = embed(decoder, params, tokens, positions, images)
  attention, last = TreeAttention(decoder, positions, subtree_end), decoder.architecture.layers - 1
  policy = jax.checkpoint_policies.save_only_these_names(*KEPT[decoder.remat])

  @functools.partial(jax.checkpoint, policy=policy)
  def layer(weights: Params, is_local: jax.Array, x: jax.Array, cache: Any) -> Any:
    return apply_layer(decoder, weights, is_local, x, rotations, attention, cache)

  for n, is_local in enumerate(local_layers(decoder)):
    weights = layer_weights(decoder, params["layers"], n)
    cache: Any = Routed(None, RouterInput()) if n == last else None
    x, cache = layer(weights, is_local, x, cache)
  return cache.routing.x.astype(jnp.float32)


def output_name(params: Params) -> str:
  """This returns the key of the output embedding, which may be tied to the input's."""
  return "unembedding" if "unembedding" in params else "embedding"


def output_table(params: Params) -> quantization.Weight:
  """This returns the output embedding [vocab_size, width]."""
  return params[output_name(params)]


def values(params: Params, hidden: jax.Array) -> jax.Array:
  """This applies the value head to hidden states [..., width], and returns values [...]."""
  return hidden @ params["value_head"] + params["value_bias"][0]


class _NoAttention:
  """This context skips attention, which is enough to initialize the weights."""

  def attend(self, cache: None, q: jax.Array, *_: Any) -> tuple[jax.Array, None]:
    """This returns the queries unchanged, since they have the output's shape."""
    return q, None


def _boxed_params(decoder: Decoder, key: jax.Array) -> Params:
  a, (non_layer_key, layers_key) = decoder.architecture, jax.random.split(key)
  x, rotation, skip = jnp.zeros((1, 1, a.width)), jnp.zeros((2, a.head_dim // 2)), _NoAttention()
  keys, layers = jax.random.split(layers_key, a.layers), {}
  for kind in dict.fromkeys(a.kinds):  # Each kind's weights are made for all layers, then chosen.
    layer = Layer(decoder, kind)
    stacks = jax.vmap(lambda key, layer=layer: layer.init(key, x, rotation, None, skip, None))(keys)
    for name, box in stacks["params"].items():
      own = a.layers_with(name)
      layers[name] = box if len(own) == a.layers else box.replace_boxed(box.value[np.array(own)])
  non_layer = _NonLayer(decoder).init(non_layer_key, x, method="finish")["params"]
  return {**non_layer, "layers": layers}


@functools.cache
def abstract_params(decoder: Decoder) -> Params:
  """This returns each weight's shape, dtype and sharding, as a `jax.ShapeDtypeStruct`.

  All are float32, except that the matrices frozen under LoRA are held in the compute dtype, or
  are `Quantized`. The embeddings then have 8 bits in any format, as 4 would cost too much accuracy.
  """

  def describe(path: jax.tree_util.KeyPath, box: nn.Partitioned) -> Any:
    shape = box.value.shape
    sharding = sharding_for(decoder.mesh, shape, (None,) * (len(path) - 1) + tuple(box.names))
    dtype = decoder.dtype if decoder.lora_rank and path[-1].key in PRODUCTS else "float32"
    like = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding)
    is_table = "vocab" in box.names
    if decoder.quantization != "none" and (is_table or path[-1].key in PRODUCTS):
      return quantization.abstract(like, "int8" if is_table else decoder.quantization)
    return like

  boxes = jax.eval_shape(lambda: _boxed_params(decoder, jax.random.key(0)))
  like = jax.tree.map_with_path(describe, boxes, is_leaf=lambda x: isinstance(x, nn.Partitioned))
  return like | ({TOWER: encoders.abstract_weights(decoder)} if decoder.architecture.tower else {})


@functools.partial(jax.jit, static_argnums=0)
def init_params(decoder: Decoder, key: jax.Array) -> Params:
  """This returns newly initialized weights, with the dtypes and shardings of `abstract_params`."""
  like, params = abstract_params(decoder), nn.unbox(_boxed_params(decoder, key))
  if decoder.architecture.tower:
    params[TOWER] = encoders.init_weights(decoder, jax.random.fold_in(key, 2))
  return shard_like(like, jax.tree.map(quantization.stored_like, params, like))
