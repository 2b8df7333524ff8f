"""This config trains a policy to find the one tool of 64 that a question needs, and to use it."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("two_hops")
  config.method = "toolbox"
  config.env.name = "many_tools"
  config.cold_start.steps = 400
  config.rollout.max_turns = 3
  return config
