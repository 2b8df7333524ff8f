"""This config trains a tiny policy to guess and remember passwords, where successes are rare."""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 60
  config.env.name = "passwords"
  config.model.layers = 1
  config.model.width = 32
  config.model.mlp_width = 64
  config.cold_start.steps = 40  # A longer one teaches the policy to ignore the prompt.
  config.cold_start.expert_rate = 0.0  # The cold start shows the format, and no password.
  config.cold_start.learning_rate = 1e-2
  config.rollout.tasks = 16
  config.rollout.group_size = 4
  config.rollout.max_turns = 1
  config.rollout.max_tokens = 16
  config.rollout.max_turn_tokens = 3
  config.learner.micro_batch_tokens = 256
  config.optimizer.learning_rate = 6e-3
  config.eval.tasks = 128
  config.eval.every = 10
  return config
