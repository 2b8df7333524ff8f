"""This config trains a shop assistant by DPO, on ratings that customers give in hindsight."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("lookup")
  config.method = "hindsight"
  config.steps = 80
  config.env.name = "advice"
  config.model.layers = 2
  config.cold_start.steps = 200
  config.cold_start.learning_rate = 3e-3
  config.optimizer.learning_rate = 1e-3
  config.eval.every = 20
  return config
