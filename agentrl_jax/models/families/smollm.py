"""This module describes SmolLM3, in which every fourth layer has no position embedding."""

from agentrl_jax.core.errors import InputError
from agentrl_jax.models.families.family import Family, Json, windows
from agentrl_jax.models.rotary import NO_ROTATION

_DEFAULTS = {
  "num_key_value_heads": 4,
  "no_rope_layer_interval": 4,
  "rope_theta": 2_000_000.0,
  "tie_word_embeddings": True,
}


def _differences(config: Json) -> Json:
  layers, interval = range(config["num_hidden_layers"]), config["no_rope_layer_interval"]
  rotates = config.get("no_rope_layers") or [(n + 1) % interval for n in layers]  # 0 means no RoPE.
  still = tuple(n for n in layers if not rotates[n])
  local = windows(config, lambda layer: config.get("use_sliding_window") and layer in still)
  if local and local["local_layers"] != still:
    raise InputError("model.source: only the layers without RoPE may have a sliding window.")
  return local | {"local_layers": still, "local_rotary": NO_ROTATION} if still else {}


SMOLLM3 = Family("SmolLM3", _DEFAULTS, _differences)
