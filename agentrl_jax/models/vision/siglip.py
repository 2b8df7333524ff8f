"""This module is SmolVLM's encoder: a SigLIP tower, a pixel shuffle and one matrix."""

import jax

from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.vision import operations
from agentrl_jax.models.vision.operations import Shapes, linear, linear_shapes
from agentrl_jax.models.vision.tower import Tower

_MODULES = {
  "patch": "embeddings.patch_embedding",
  "final_norm": "post_layernorm",
  "layers/attention_norm": "encoder.layers.{}.layer_norm1",
  "layers/mlp_norm": "encoder.layers.{}.layer_norm2",
  **{
    f"layers/{x}": f"encoder.layers.{{}}.self_attn.{x[0]}_proj" for x in ("query", "key", "value")
  },
  "layers/output": "encoder.layers.{}.self_attn.out_proj",
  "layers/up": "encoder.layers.{}.mlp.fc1",
  "layers/down": "encoder.layers.{}.mlp.fc2",
}
NAMES = {
  **{ours: f"model.vision_model.{theirs}.weight" for ours, theirs in _MODULES.items()},
  **{f"{ours}_bias": f"model.vision_model.{theirs}.bias" for ours, theirs in _MODULES.items()},
  "positions": "model.vision_model.embeddings.position_embedding.weight",
  "connector": "model.connector.modality_projection.proj.weight",
}


def shapes(tower: Tower, width: int) -> Shapes:
  """This returns the shapes of the weights, for a decoder of this width."""
  own, layer = tower.width, Shapes()
  for name in ("query", "key", "value", "output"):
    layer |= linear_shapes(name, own, own)
  layer |= linear_shapes("up", tower.mlp_width, own) | linear_shapes("down", own, tower.mlp_width)
  layer |= {f"{x}_norm{bias}": (own,) for x in ("attention", "mlp") for bias in ("", "_bias")}
  return {
    "patch": (own, 3, tower.patch, tower.patch),
    "positions": (tower.side**2, own),
    **dict.fromkeys(("patch_bias", "final_norm", "final_norm_bias"), (own,)),
    "connector": (width, own * tower.merge**2),
    **operations.stacked(tower.layers, layer),
  }


def encode(
  decoder: Decoder, tower: Tower, weights: Params, pixels: jax.Array, places: jax.Array
) -> jax.Array:
  """This turns patches [P, 3, patch, patch] into features [P / merge², width]."""

  def layer_norm(own: Params, name: str, x: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return operations.rms_norm(centred, own[name], tower.norm_eps) + own[f"{name}_bias"]

  def layer(x: jax.Array, own: Params) -> jax.Array:
    y, split = layer_norm(own, "attention_norm", x), (len(x), tower.heads, -1)
    q, k, v = (linear(decoder, own, name, y).reshape(split) for name in ("query", "key", "value"))
    x += linear(decoder, own, "output", operations.attention(decoder, q, k, v))
    y = jax.nn.gelu(linear(decoder, own, "up", layer_norm(own, "mlp_norm", x)))
    return x + linear(decoder, own, "down", y)

  x = linear(decoder, weights, "patch", pixels.reshape(len(pixels), -1))
  x += weights["positions"][places[:, 0] * tower.side + places[:, 1]]
  x = layer_norm(weights, "final_norm", operations.through_layers(layer, x, weights["layers"]))
  return linear(decoder, weights, "connector", x.reshape(len(x) // tower.merge**2, -1))
