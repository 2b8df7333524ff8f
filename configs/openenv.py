"""This config trains SmolLM2 on your OpenEnv server.

It needs the openenv extra. Give the server's address as --config.env.openenv.url, and the number of
connections that it allows as --config.rollout.slots. The settings have not been tuned.
"""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.model.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.env.name = "openenv"
  config.rollout.tasks = 4
  config.rollout.slots = 1  # By default, a server allows no more.
  config.rollout.workers = 16
  config.rollout.max_tokens = 1024
  config.rollout.max_turn_tokens = 128
  config.optimizer.learning_rate = 1e-6
  config.eval.tasks = 32
  return config
