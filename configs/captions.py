"""This config trains a policy to describe a chart, for a reader who must answer questions on it."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("click")
  config.method = "caprl"
  config.steps = 50
  config.env.name = "charts"
  config.env.charts.questions = ["caption"]
  config.cold_start.steps = 800
  config.cold_start.expert_rate = 0.7
  config.rollout.tasks = 16
  config.rollout.max_tokens = 48
  config.rollout.max_turn_tokens = 20
  return config
