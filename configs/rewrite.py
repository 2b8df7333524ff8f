"""This config trains a tiny policy to put a user's request into a catalogue's own words."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("lookup")
  config.method = "rank_reward"
  config.steps = 60
  config.env.name = "rewrite"
  config.model.layers = 2
  config.cold_start.steps = 200
  config.cold_start.learning_rate = 5e-3
  config.cold_start.expert_rate = 0.15  # The other demonstrations describe a random item.
  config.rollout.tasks = 16
  config.optimizer.learning_rate = 2e-3
  config.eval.every = 10
  return config
