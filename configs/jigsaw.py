"""This config trains a policy to solve a jigsaw puzzle, with a cost for each look."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("click")
  config.method = "agile"
  config.steps = 50
  config.env.name = "jigsaw"
  config.cold_start.steps = 600
  config.cold_start.expert_rate = 0.7
  config.rollout.tasks = 16
  config.rollout.max_turns = 4
  config.rollout.max_tokens = 128
  return config
