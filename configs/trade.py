"""This config trains a one-layer policy on twenty moves whose rewards are all paid at the end."""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 32
  config.env.name = "trade"
  config.model.layers = 1
  config.model.width = 32
  config.model.mlp_width = 64
  config.cold_start.steps = 40
  config.cold_start.batch_size = 16
  config.cold_start.expert_rate = 0.0  # Random walks teach only the format.
  config.cold_start.learning_rate = 1e-2
  config.rollout.tasks = 4
  config.rollout.max_turns = 20
  config.rollout.max_tokens = 64
  config.rollout.max_turn_tokens = 1
  config.learner.epochs = 2
  config.learner.micro_batch_tokens = 512
  config.optimizer.learning_rate = 4e-3
  config.eval.tasks = 32
  config.eval.every = 8
  return config
