"""This module holds what the vision encoders are made of, as functions of one tile's patches."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.products import project

Shapes = dict[str, tuple[int, ...]]  # A name that starts with "layers/" is a stack of weights.
_QUERIES = 1024  # Attention scores are computed for at most this many patches at a time.


def linear_shapes(name: str, outputs: int, inputs: int) -> Shapes:
  """This returns the shapes of a matrix and of its bias."""
  return {name: (outputs, inputs), f"{name}_bias": (outputs,)}


def stacked(layers: int, shapes: Shapes) -> Shapes:
  """This turns the shapes of one layer into those of a stack."""
  return {f"layers/{name}": (layers, *shape) for name, shape in shapes.items()}


def linear(decoder: Decoder, weights: Params, name: str, x: jax.Array) -> jax.Array:
  """This applies a matrix and any bias to x [P, inputs]. A convolution's kernel is flattened."""
  matrix = weights[name].reshape(len(weights[name]), -1)
  y = project(x.astype(decoder.dtype), matrix.astype(decoder.dtype), decoder.mesh)
  return y + weights.get(f"{name}_bias", 0)


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
  """This divides x [P, width] by its root mean square, and scales it."""
  return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * scale


def attention(
  decoder: Decoder, q: jax.Array, k: jax.Array, v: jax.Array, regions: jax.Array | None = None
) -> jax.Array:
  """This is attention in both directions, from [P, heads, size] each to [P, heads * size].

  With `regions` [P], a patch attends only to those with its own number.
  """
  count, heads, size = q.shape
  step = next(n for n in range(min(count, _QUERIES), 0, -1) if count % n == 0)
  q, k, v = (x.swapaxes(0, 1).astype(decoder.dtype) for x in (q * size**-0.5, k, v))

  @jax.checkpoint
  def block(index: jax.Array) -> jax.Array:
    head, start = index // (count // step), index % (count // step) * step
    queries = jax.lax.dynamic_slice_in_dim(q[head], start, step)
    scores = jnp.matmul(queries, k[head].T, preferred_element_type=jnp.float32)
    if regions is not None:
      own = jax.lax.dynamic_slice_in_dim(regions, start, step)
      scores = jnp.where(own[:, None] == regions, scores, -jnp.inf)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = jnp.matmul(weights.astype(v.dtype), v[head], preferred_element_type=jnp.float32)
    return mixed / weights.sum(-1, keepdims=True)

  # A CPU is fastest with one head's scores in its cache, and an accelerator with all heads at once.
  together = None if decoder.mesh.devices.flat[0].platform == "cpu" else heads
  mixed = jax.lax.map(block, jnp.arange(heads * count // step), batch_size=together)
  return mixed.reshape(heads, count, size).swapaxes(0, 1).reshape(count, -1)


def through_layers(layer: Callable[..., jax.Array], x: jax.Array, *stacks: object) -> jax.Array:
  """This applies `layer(x, *entries)` for each entry of the stacks, and saves only their inputs."""
  step = jax.checkpoint(lambda x, own: (layer(x, *own), None), prevent_cse=False)
  return jax.lax.scan(step, x, stacks)[0]
