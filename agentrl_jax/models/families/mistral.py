"""This module describes Mistral, which is Llama with a sliding window in all layers or none."""

from agentrl_jax.models.families.family import Family, Json, windows


def _differences(config: Json) -> Json:
  # A config with `layer_types` is Ministral's, and transformers' AutoModel then follows them.
  return windows(config, lambda layer: True)


MISTRAL = Family("Mistral", {"num_key_value_heads": 8, "sliding_window": 4096}, _differences)
