"""This config trains a judge to choose the better of two answers, from its verdicts' rewards."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("lookup")
  config.method = "generative_judge"
  config.steps = 100
  config.env.lookup.keys = 4
  config.model.layers = 2
  config.cold_start.steps = 400
  config.cold_start.learning_rate = 3e-3
  config.rollout.tasks = 16
  config.optimizer.learning_rate = 1e-3
  config.eval.every = 20
  return config
