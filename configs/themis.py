"""This config trains a reward model that checks an answer by searching, and then a policy on it."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("two_hops")
  config.method = "themis"
  config.steps = 160
  config.env.search.hops = 1
  config.env.search.entities = 6
  config.cold_start.steps = 150
  config.cold_start.expert_rate = 0.2
  config.prm.warmup = 80
  config.prm.updates = 2
  config.prm.learning_rate = 2e-3
  config.eval.every = 20
  return config
