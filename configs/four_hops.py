"""This config asks questions that take four searches, and rewards only a right answer."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("two_hops")
  config.env.search.hops = 4
  config.rollout.max_turns = 5
  config.optimizer.learning_rate = 1e-3
  config.eval.every = 6
  return config
