"""This config trains a one-layer policy to learn a table of 16 keys from its rewards."""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 32
  config.env.name = "lookup"
  config.model.layers = 1
  config.model.width = 32
  config.model.mlp_width = 64
  config.cold_start.steps = 40
  config.cold_start.learning_rate = 1e-2
  config.cold_start.expert_rate = 0.2  # The other demonstrations guess.
  config.rollout.tasks = 8
  config.rollout.max_turns = 1
  config.rollout.max_tokens = 32
  config.rollout.max_turn_tokens = 4
  config.learner.micro_batch_tokens = 256
  config.optimizer.learning_rate = 4e-3
  config.optimizer.warmup_steps = 4
  config.eval.tasks = 128
  config.eval.every = 8
  return config
