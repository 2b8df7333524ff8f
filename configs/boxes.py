"""This config trains a policy from scratch to draw a box around the widget of a named colour."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("click")
  config.method = "gui_g1"
  config.steps = 150
  config.env.click.answer = "box"
  config.cold_start.steps = 1600
  return config
