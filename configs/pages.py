"""This config trains a policy to search for a page's image, to zoom in on it, and to answer."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("zoom")
  config.method = "vrag"
  config.env.zoom.pages = 8
  config.cold_start.steps = 1000
  return config
