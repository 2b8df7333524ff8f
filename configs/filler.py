"""This config shows GRPO's length bias: the episodes that it loses grow longer, for no reward."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("lookup")
  config.env.name = "filler"
  config.rollout.max_turns = 2
  config.rollout.max_tokens = 24  # The second turn has room for 16 tokens.
  config.rollout.max_turn_tokens = 16
  return config
