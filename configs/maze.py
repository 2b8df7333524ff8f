"""This config trains a one-layer policy to find the goal of a fixed maze in ten moves."""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 56
  config.env.name = "maze"
  config.model.layers = 1
  config.model.width = 32
  config.model.mlp_width = 64
  config.cold_start.steps = 40
  config.cold_start.batch_size = 16
  config.cold_start.expert_rate = 0.0  # Random walks teach only the format.
  config.cold_start.learning_rate = 1e-2
  config.rollout.tasks = 8
  config.rollout.group_size = 4
  config.rollout.max_turns = 10
  config.rollout.max_tokens = 64
  config.rollout.max_turn_tokens = 1
  config.learner.epochs = 2
  config.learner.micro_batch_tokens = 256
  config.optimizer.learning_rate = 3e-3
  config.eval.tasks = 64
  config.eval.every = 8
  return config
