"""This module describes Qwen2.5, whose attention has biases, and Qwen3, which normalizes it."""

from agentrl_jax.models.families.family import Family, Json, windows

_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}


def _windows(config: Json) -> Json:
  if not config.get("use_sliding_window"):
    return {}
  return windows(config, lambda layer: layer >= config["max_window_layers"])


QWEN2 = Family(
  "Qwen2",
  _DEFAULTS,
  lambda config: _windows(config) | {"query_key_value_bias": True},
  rope_aliases={"mrope": "default"},  # Qwen2.5-VL's text has the plain frequencies.
)
QWEN3 = Family(
  "Qwen3",
  _DEFAULTS | {"head_dim": 128},
  lambda config: _windows(config) | {"query_key_norms": True},
)
