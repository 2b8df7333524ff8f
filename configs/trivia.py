"""GRPO learns to answer one-hop questions, half of which need no tool. The cost studies use it."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("two_hops")
  config.env.name = "trivia"
  config.rollout.max_turns = 5
  return config
