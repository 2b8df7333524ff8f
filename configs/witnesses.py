"""This config trains a one-layer policy to question five witnesses, and then name the culprit."""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 24
  config.env.name = "witnesses"
  config.model.layers = 1
  config.model.width = 32
  config.model.mlp_width = 64
  config.cold_start.steps = 120
  config.cold_start.batch_size = 16
  config.cold_start.expert_rate = 0.15  # The other demonstrations approach witnesses at random.
  config.cold_start.learning_rate = 1e-2
  config.rollout.tasks = 4
  config.rollout.max_turns = 6
  config.rollout.max_tokens = 32
  config.rollout.max_turn_tokens = 3
  config.learner.micro_batch_tokens = 256
  config.optimizer.learning_rate = 3e-3
  config.eval.tasks = 64
  config.eval.every = 8
  return config
