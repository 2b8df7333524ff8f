"""This module describes Gemma 3, which has a sliding window in five layers of six."""

from agentrl_jax.models.families.family import Family, Json, windows

_DEFAULTS = {
  "vocab_size": 262_208,
  "num_attention_heads": 8,
  "num_key_value_heads": 4,
  "head_dim": 256,
  "hidden_activation": "gelu_pytorch_tanh",
  "query_pre_attn_scalar": 256,
  "sliding_window": 4096,
  "sliding_window_pattern": 6,
  "rope_theta": 1_000_000.0,
  "rope_local_base_freq": 10_000.0,
  "tie_word_embeddings": True,
}


def _differences(config: Json) -> Json:
  return windows(config, lambda layer: (layer + 1) % config["sliding_window_pattern"]) | {
    "query_key_norms": True,
    "output_norms": True,
    "norm_offset": 1.0,
    "scaled_embedding": True,
    "activation": "gelu",
    "score_size": config["query_pre_attn_scalar"],
  }


GEMMA3 = Family("Gemma3", _DEFAULTS, _differences, local_theta="rope_local_base_freq")
