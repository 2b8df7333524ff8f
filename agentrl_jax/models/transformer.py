"""A Llama-style decoder with a value head. Sampling and training both run these layers."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.attention import KVCache, TreeMask
from agentrl_jax.models.products import project
from agentrl_jax.models.sharding import constrain, shard_like, sharding_for

Params = dict[str, Any]  # Float32. Those under "layers" are stacked on a leading axis.
Context = TypeVar("Context", KVCache, TreeMask)


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
  """Rotates pairs (i, i + D/2), the convention of Hugging Face's Llama. x is [B, T, heads, D]."""
  first, second = jnp.split(x, 2, axis=-1)
  return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class _Module(nn.Module):
  architecture: Architecture
  dtype: str
  mesh: Mesh

  def _weight(self, name: str, init: Callable[..., Any], **axes: int) -> jax.Array:
    """Declares a weight by its logical axes and their sizes."""
    weight: Any = self.param(name, nn.with_partitioning(init, tuple(axes)), tuple(axes.values()))
    return weight

  def _norm(self, name: str, x: jax.Array) -> jax.Array:
    scale = self._weight(name, nn.initializers.ones, features=x.shape[-1])
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.architecture.norm_eps) * scale


class _Layer(_Module):
  def _linear(self, name: str, x: jax.Array, **axes: int) -> jax.Array:
    """`axes` are the output's, then the input's."""
    # Layers that write to the residual stream start smaller, so that depth keeps its scale.
    scale = 1 / (2 * self.architecture.layers) if next(iter(axes)) == "width" else 1.0
    weight = self._weight(name, nn.initializers.normal((scale / x.shape[-1]) ** 0.5), **axes)
    return checkpoint_name(project(x.astype(self.dtype), weight.astype(self.dtype)), name)

  @nn.compact
  def __call__(
    self,
    carry: tuple[jax.Array, Context],
    layer: jax.Array,
    positions: jax.Array,
    rotation: tuple[jax.Array, jax.Array],
  ) -> tuple[tuple[jax.Array, Context], None]:
    a, (x, context) = self.architecture, carry
    h = self._norm("attention_norm", x)
    q, k, v = (
      self._linear(name, h, heads=heads * a.head_dim, width=a.width).reshape(
        *x.shape[:2], heads, -1
      )
      for name, heads in (("query", a.heads), ("key", a.kv_heads), ("value", a.kv_heads))
    )
    q, k = _rotate(q, *rotation) * a.head_dim**-0.5, _rotate(k, *rotation)
    q = q.reshape(*x.shape[:2], a.kv_heads, -1, a.head_dim)
    q, k, v = (
      constrain(y.astype(self.dtype), self.mesh, "batch", None, "heads") for y in (q, k, v)
    )
    h, context = context.attend(layer, q, k, v, positions)
    x += self._linear(
      "output", h.reshape(*x.shape[:2], -1), width=a.width, heads=a.heads * a.head_dim
    )

    h = self._norm("mlp_norm", x)
    gate, up = (self._linear(name, h, mlp=a.mlp_width, width=a.width) for name in ("gate", "up"))
    x += self._linear("down", jax.nn.silu(gate) * up, width=a.width, mlp=a.mlp_width)
    return (constrain(x, self.mesh, "batch"), context), None


# What the backward pass keeps. Recomputing the rest adds about a tenth to the layers' arithmetic.
_SAVED = jax.checkpoint_policies.save_only_these_names("query", "key", "value", "attention", "gate")
_Layers = nn.scan(
  nn.remat(_Layer, prevent_cse=False, policy=_SAVED),
  variable_axes={"params": 0},
  split_rngs={"params": True},
  in_axes=(0, nn.broadcast, nn.broadcast),
  metadata_params={nn.PARTITION_NAME: None},
  check_constancy_invariants=False,
)


class Decoder(_Module):
  """Holds no weights and is hashable, so jitted functions take it as a static argument.

  Matrix products in the layers run in `dtype`. The residual stream, norms, rotary angles,
  softmaxes and heads stay in float32.
  """

  @nn.compact
  def __call__(
    self, tokens: jax.Array, positions: jax.Array, context: Context
  ) -> tuple[jax.Array, Context]:
    """tokens and positions [B, T] -> hidden states [B, T, width], and the updated context."""
    a = self.architecture
    init = nn.initializers.normal(a.width**-0.5)
    embedding = self._weight("embedding", init, vocab=a.vocab_size, width=a.width)
    if not a.tied_embeddings:
      self._weight("unembedding", init, vocab=a.vocab_size, width=a.width)
    self._weight("value_head", nn.initializers.zeros, features=a.width)
    self._weight("value_bias", nn.initializers.zeros, features=1)

    angles = positions[..., None, None] * a.rotary.frequencies(a.head_dim)
    inputs = positions, (jnp.cos(angles), jnp.sin(angles))
    carry = constrain(constrain(embedding, self.mesh, "vocab")[tokens], self.mesh, "batch"), context
    if self.has_variable("params", "layer_0"):  # See `unstack`.
      for i in range(a.layers):
        carry, _ = _Layer(a, self.dtype, self.mesh, name=f"layer_{i}")(carry, jnp.int32(i), *inputs)
    else:
      carry, _ = _Layers(a, self.dtype, self.mesh, name="layers")(
        carry, jnp.arange(a.layers), *inputs
      )
    x, context = carry
    return self._norm("final_norm", x), context


def forward(
  decoder: Decoder, params: Params, tokens: jax.Array, positions: jax.Array, context: Context
) -> tuple[jax.Array, Context]:
  """The decoder as a pure function. tokens and positions are [B, T]."""
  result: Any = decoder.apply({"params": params}, tokens, positions, context)
  return result


def unstack(decoder: Decoder, params: Params) -> Params:
  """The same weights for `forward`, a layer at a time and with matrices in the compute dtype.

  A scan copies each layer's weights out of the stack, which for one token a row costs as much
  as using them.
  """
  layers = _split_layers(decoder, params["layers"])
  rest = {name: weight for name, weight in params.items() if name != "layers"}
  return rest | {f"layer_{i}": layer for i, layer in enumerate(layers)}


@functools.partial(jax.jit, static_argnums=0)
def _split_layers(decoder: Decoder, layers: Params) -> list[Params]:
  cast = {name: x.astype(decoder.dtype) if x.ndim > 2 else x for name, x in layers.items()}
  return [{name: x[i] for name, x in cast.items()} for i in range(decoder.architecture.layers)]


def output_table(params: Params) -> jax.Array:
  """[vocab_size, width]"""
  return params["unembedding" if "unembedding" in params else "embedding"]


def values(params: Params, hidden: jax.Array) -> jax.Array:
  """[..., width] -> [...]"""
  return hidden @ params["value_head"] + params["value_bias"][0]


def _boxed_params(decoder: Decoder, key: jax.Array) -> Params:
  tokens = jnp.zeros((1, 1), jnp.int32)
  return dict(decoder.init(key, tokens, tokens, TreeMask(tokens + 1))["params"])


@functools.cache
def abstract_params(decoder: Decoder) -> Params:
  """Each weight's shape and sharding, as `jax.ShapeDtypeStruct`."""

  def describe(box: nn.Partitioned) -> jax.ShapeDtypeStruct:
    sharding = sharding_for(decoder.mesh, box.value.shape, box.names)
    return jax.ShapeDtypeStruct(box.value.shape, box.value.dtype, sharding=sharding)

  boxes = jax.eval_shape(lambda: _boxed_params(decoder, jax.random.key(0)))
  return jax.tree.map(describe, boxes, is_leaf=lambda x: isinstance(x, nn.Partitioned))


@functools.partial(jax.jit, static_argnums=0)
def init_params(decoder: Decoder, key: jax.Array) -> Params:
  return shard_like(abstract_params(decoder), nn.unbox(_boxed_params(decoder, key)))
