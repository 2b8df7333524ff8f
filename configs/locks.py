"""This config trains a tiny policy on sixteen turns with one noisy outcome.

Credit for each step matters here, so the studies of process reward models (PRMs) use it.
"""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 48
  config.env.name = "locks"
  config.model.layers = 2
  config.model.width = 32
  config.cold_start.steps = 80
  config.cold_start.batch_size = 16
  config.cold_start.expert_rate = 0.0  # Random play teaches only the format.
  config.cold_start.learning_rate = 4e-3
  config.rollout.tasks = 8
  config.rollout.max_turns = 16
  config.rollout.max_tokens = 64
  config.rollout.max_turn_tokens = 1
  config.learner.epochs = 2
  config.learner.micro_batch_tokens = 512
  config.optimizer.learning_rate = 2e-3
  config.eval.tasks = 256
  config.eval.every = 8
  return config
