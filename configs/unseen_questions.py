"""This config is the quickstart with held-out questions, where the quickstart has only new graphs.

Neither the cold start nor RL asks any question that evaluation asks.
"""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("quickstart")
  config.env.search.unseen_questions = True
  return config
