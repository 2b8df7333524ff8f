"""This module describes Phi-3 and Phi-4, whose checkpoints stack several matrices in one."""

from agentrl_jax.models.families.family import Family, Json, windows

_DEFAULTS = {
  "rms_norm_eps": 1e-5,
  "max_position_embeddings": 4096,
  "original_max_position_embeddings": 4096,
}


def _differences(config: Json) -> Json:
  return windows(config, lambda layer: True, by_type=False) | {"fused_tensors": True}


PHI3 = Family(
  "Phi3",
  _DEFAULTS,
  _differences,
  rotates_in_part=True,
  rope_aliases={"su": "longrope", "yarn": "longrope"},  # Early checkpoints have these names.
)
