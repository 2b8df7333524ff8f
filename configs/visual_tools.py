"""This config trains a policy to read a chart with one tool, and to zoom in with another."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("zoom")
  config.method = "visual_tools"
  charts = {"env.name": "charts", "env.charts.tools": True, "env.charts.questions": ["value"]}
  config.mixture.members = {"zoom": {}, "charts": charts | {"curriculum.levels": {}}}
  config.cold_start.steps = 1200
  return config
