"""This config fine-tunes all the weights of Qwen3-1.7B on GSM8K, on a TPU v5e-8.

It has not been run. `agentrl fit` compiles it for that slice, without a TPU.
"""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("qwen3_gpu")
  config.model.source = "Qwen/Qwen3-1.7B"
  config.mesh.fsdp = -1
  config.rollout.tasks = 32
  config.rollout.slots = 128
  return config
