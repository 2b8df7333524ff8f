"""This module reads the vision encoder of a Hugging Face model, and writes its settings back."""

import dataclasses

from agentrl_jax.core.errors import InputError
from agentrl_jax.models.families.family import Json
from agentrl_jax.models.vision.tower import Tower
from agentrl_jax.text.image_formats import DynamicResolution, Tiled

PREPROCESSOR = "preprocessor_config.json"
# These are the types of model that see, each with the type of its language model if that is fixed.
TYPES = {"idefics3": None, "qwen2_5_vl": "qwen2"}
_SIGLIP = {
  "hidden_size": 1152,
  "intermediate_size": 3072,
  "num_hidden_layers": 12,
  "num_attention_heads": 16,
  "image_size": 224,
  "patch_size": 32,
  "layer_norm_eps": 1e-6,
}
_QWEN = {
  "depth": 32,
  "hidden_size": 3584,
  "intermediate_size": 3420,
  "num_heads": 16,
  "patch_size": 14,
  "spatial_merge_size": 2,
  "temporal_patch_size": 2,
  "window_size": 112,
  "fullatt_block_indexes": (7, 15, 23, 31),
}
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_ALWAYS = {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}


def text_config(config: Json) -> Json:
  """This returns the settings of the language model, which an older Qwen2.5-VL does not nest."""
  text, kind = config.get("text_config") or config, TYPES[config["model_type"]]
  if kind:
    text = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80} | text
  tied = config.get("tie_word_embeddings") or (bool(kind) and text.get("tie_word_embeddings"))
  return text | {
    "model_type": kind or text.get("model_type", "llama"),
    "tie_word_embeddings": bool(tied),
  }


def tower_of(config: Json, preprocessor: Json, image_size: int = 0) -> Tower:
  """This returns the tower of a whole config.json. `image_size` overrides the preprocessor's."""
  is_qwen = config["model_type"] == "qwen2_5_vl"
  own = (_QWEN if is_qwen else _SIGLIP) | config.get("vision_config", {})
  activation, resample = ("silu", 3) if is_qwen else ("gelu_pytorch_tanh", 1)
  for key, x in (_ALWAYS | {"hidden_act": activation, "resample": resample}).items():
    if (found := (own | preprocessor).get(key, x)) != x:
      raise InputError(f"model.source: a vision encoder with {key}={found!r} is not supported.")
  if is_qwen:
    tower = _qwen(own, preprocessor, image_size)
  else:
    tower = _siglip(own, config.get("scale_factor", 2), preprocessor, image_size)
  colours = {x: tuple(preprocessor.get(f"image_{x}", getattr(tower, x))) for x in ("mean", "std")}
  return dataclasses.replace(tower, mean=colours["mean"], std=colours["std"])


def _siglip(own: Json, merge: int, preprocessor: Json, image_size: int) -> Tower:
  size, side = own["image_size"], own["image_size"] // own["patch_size"]
  if preprocessor.get("max_image_size", {}).get("longest_edge", size) != size:
    raise InputError(f"model.source: max_image_size in {PREPROCESSOR} must be the tower's {size}.")
  longest = image_size or preprocessor.get("size", {}).get("longest_edge", 4 * size)
  images = Tiled(longest, size, side // merge, preprocessor.get("do_image_splitting", True))
  return Tower(
    "siglip",
    images,
    own["patch_size"],
    merge,
    layers=own["num_hidden_layers"],
    width=own["hidden_size"],
    heads=own["num_attention_heads"],
    mlp_width=own["intermediate_size"],
    norm_eps=own["layer_norm_eps"],
    side=side,
  )


def _qwen(own: Json, preprocessor: Json, image_size: int) -> Tower:
  patch, merge, size = own["patch_size"], own["spatial_merge_size"], preprocessor.get("size") or {}
  least = preprocessor.get("min_pixels") or size.get("shortest_edge", 56 * 56)
  most = image_size**2 or preprocessor.get("max_pixels") or size.get("longest_edge", 28 * 28 * 1280)
  return Tower(
    "qwen",
    DynamicResolution(patch * merge, min(least, most), most),
    patch,
    merge,
    layers=own["depth"],
    width=own["hidden_size"],
    heads=own["num_heads"],
    mlp_width=own["intermediate_size"],
    mean=_CLIP_MEAN,
    std=_CLIP_STD,
    frames=own["temporal_patch_size"],
    window=own["window_size"] // (patch * merge) * merge,
    global_layers=tuple(own["fullatt_block_indexes"]),
  )


def preprocessor_keys(tower: Tower) -> Json:
  """This returns the preprocessor's settings that `model.image_size` may have changed."""
  if isinstance(images := tower.images, DynamicResolution):
    size = {"shortest_edge": images.min_pixels, "longest_edge": images.max_pixels}
    return {"size": size, "min_pixels": images.min_pixels, "max_pixels": images.max_pixels}
  assert isinstance(images, Tiled)
  return {"size": {"longest_edge": images.longest_edge}}
