"""This config trains a tiny policy to cross a corridor of rooms, with a reward only at its end."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("tool_chain")
  config.env.name = "corridor"
  config.cold_start.steps = 60
  config.cold_start.learning_rate = 4e-3
  config.cold_start.expert_rate = 0.2  # The other demonstrations pick doors at random.
  config.cold_start.batch_size = 16
  config.rollout.max_turns = 8
  config.rollout.max_tokens = 32
  config.eval.every = 5
  return config
