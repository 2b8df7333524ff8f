"""This config fine-tunes all the weights of Qwen3-8B on GSM8K, on a TPU v5e-64.

It has not been run. `agentrl fit` compiles it for that slice, without a TPU.
"""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("qwen3_v5e")
  config.model.source = "Qwen/Qwen3-8B"
  config.mesh.distributed = True
  config.mesh.tensor = 4
  config.rollout.tasks = 64
  config.rollout.slots = 32  # Each of the 16 hosts has this many.
  config.learner.remat = "products"
  return config
