"""This module describes OLMo 2 and 3, which normalize each sublayer's output and not its input."""

from agentrl_jax.models.families.family import Family, Json, windows

_NORMS: Json = {
  "input_norms": False,
  "output_norms": True,
  "query_key_norms": True,
  "norms_span_heads": True,
}

OLMO2 = Family("Olmo2", {"rms_norm_eps": 1e-5}, lambda config: _NORMS)
OLMO3 = Family(
  "Olmo3",
  {"rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": 500_000.0},
  lambda config: _NORMS | windows(config, lambda layer: (layer + 1) % 4),
  local_theta="rope_theta",  # Only the layers without a window scale their frequencies.
)
