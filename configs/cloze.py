"""This config trains a policy to fill masked words by searching, and then to answer questions."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("two_hops")
  config.method = "cloze"
  config.steps = 80
  config.mixture.members = {"cloze": {"env.name": "cloze"}, "questions": {"env.name": "search"}}
  config.phases = [
    {"steps": 40, "mixture.weights": {"cloze": 1, "questions": 0}},
    {"mixture.weights": {"cloze": 0, "questions": 1}},
  ]
  config.cold_start.steps = 500
  return config
