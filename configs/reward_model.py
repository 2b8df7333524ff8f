"""This config trains a reward model on pairs of walks through a maze, and then a policy on it."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("maze")
  config.method = "reward_model"
  config.steps = 80
  config.prm.warmup = 20
  config.prm.updates = 2
  config.eval.every = 10
  return config
