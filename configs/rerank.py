"""This config trains a tiny policy to score passages, so that the relevant one comes first."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("rewrite")
  config.method = "erank"
  config.steps = 40
  config.env.name = "rerank"
  config.model.width = 64
  config.cold_start.steps = 800
  config.cold_start.learning_rate = 4e-3
  config.cold_start.expert_rate = 0.5
  config.rollout.max_turns = 4
  config.optimizer.learning_rate = 4e-4
  return config
