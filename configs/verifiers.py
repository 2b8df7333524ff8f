"""This config trains SmolLM2 on a taskset of verifiers that you have installed.

It needs the verifiers extra. Give the taskset's name as --config.env.verifiers.taskset. The
settings have not been tuned.
"""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.model.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.env.name = "verifiers"
  config.rollout.tasks = 4
  config.rollout.workers = 16
  config.rollout.max_tokens = 2048
  config.rollout.max_turn_tokens = 256
  config.optimizer.learning_rate = 1e-6
  config.eval.tasks = 32
  return config
