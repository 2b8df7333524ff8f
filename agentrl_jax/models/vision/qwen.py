"""This module is Qwen2.5-VL's encoder, which has RoPE in two dimensions and windows of patches."""

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.rotary import Rotary
from agentrl_jax.models.vision import operations
from agentrl_jax.models.vision.operations import Shapes, linear, linear_shapes, rms_norm
from agentrl_jax.models.vision.tower import Tower

_LINEAR = {
  "layers/query_key_value": "blocks.{}.attn.qkv",
  "layers/output": "blocks.{}.attn.proj",
  **{f"layers/{name}": f"blocks.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down")},
  "merger": "merger.mlp.0",
  "connector": "merger.mlp.2",
}
NAMES = {
  **{ours: f"visual.{theirs}.weight" for ours, theirs in _LINEAR.items()},
  **{f"{ours}_bias": f"visual.{theirs}.bias" for ours, theirs in _LINEAR.items()},
  "patch": "visual.patch_embed.proj.weight",
  "layers/attention_norm": "visual.blocks.{}.norm1.weight",
  "layers/mlp_norm": "visual.blocks.{}.norm2.weight",
  "final_norm": "visual.merger.ln_q.weight",
}
_WINDOWS_IN_A_ROW = 1 << 15  # No image is this wide, so each window gets a number of its own.


def shapes(tower: Tower, width: int) -> Shapes:
  """This returns the shapes of the weights, for a decoder of this width."""
  own, hidden, merged = tower.width, tower.mlp_width, tower.width * tower.merge**2
  layer = linear_shapes("query_key_value", 3 * own, own) | linear_shapes("output", own, own)
  layer |= linear_shapes("gate", hidden, own) | linear_shapes("up", hidden, own)
  layer |= linear_shapes("down", own, hidden) | {"attention_norm": (own,), "mlp_norm": (own,)}
  return {
    "patch": (own, 3, tower.frames, tower.patch, tower.patch),
    "final_norm": (own,),
    **linear_shapes("merger", merged, merged),
    **linear_shapes("connector", width, merged),
    **operations.stacked(tower.layers, layer),
  }


def encode(
  decoder: Decoder, tower: Tower, weights: Params, pixels: jax.Array, places: jax.Array
) -> jax.Array:
  """This turns patches [P, 3, patch, patch] into features [P / merge², width]."""
  count, size, eps = len(pixels), tower.width // tower.heads, tower.norm_eps
  # Half of a head's frequencies turn with the row, and half with the column.
  angles = (places[..., None] * Rotary().frequencies(size // 2)).reshape(count, 1, -1)
  cosines, sines, cells = jnp.cos(angles), jnp.sin(angles), places // tower.window
  windows = cells[:, 0] * _WINDOWS_IN_A_ROW + cells[:, 1]  # The padding has a negative one.

  def rotated(x: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cosines - b * sines, b * cosines + a * sines], -1)

  def layer(x: jax.Array, own: Params, is_global: jax.Array) -> jax.Array:
    y = linear(decoder, own, "query_key_value", rms_norm(x, own["attention_norm"], eps))
    q, k, v = jnp.unstack(y.reshape(count, 3, tower.heads, size), axis=1)
    regions = jnp.where(is_global, windows < 0, windows)
    y = operations.attention(decoder, rotated(q), rotated(k), v, regions)
    x += linear(decoder, own, "output", y)
    y = rms_norm(x, own["mlp_norm"], eps)
    y = jax.nn.silu(linear(decoder, own, "gate", y)) * linear(decoder, own, "up", y)
    return x + linear(decoder, own, "down", y)

  frames = jnp.repeat(pixels[:, :, None], tower.frames, 2).reshape(count, -1)
  is_global = np.isin(np.arange(tower.layers), tower.global_layers)
  x = linear(decoder, weights, "patch", frames)
  x = operations.through_layers(layer, x, weights["layers"], is_global)
  x = rms_norm(x, weights["final_norm"], eps).reshape(count // tower.merge**2, -1)
  x = jax.nn.gelu(linear(decoder, weights, "merger", x), approximate=False)
  return linear(decoder, weights, "connector", x)
