"""This config learns a reward from the oracle's demonstrations, and never reads an outcome."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("lookup")
  config.method = "dr_irl"
  config.steps = 96
  config.env.lookup.keys = 8
  config.rollout.tasks = 16
  config.prm.warmup = 32
  config.prm.updates = 2
  config.optimizer.learning_rate = 3e-3
  config.eval.every = 16
  return config
