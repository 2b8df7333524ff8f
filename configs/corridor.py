"""This config trains a tiny policy to cross a corridor of rooms, with a reward only at its end."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("tool_chain")
  config.steps = 24
  config.env.name = "corridor"
  config.cold_start.steps = 30
  config.cold_start.batch_size = 16
  config.rollout.max_turns = 8
  config.rollout.max_tokens = 32
  config.eval.every = 6
  return config
