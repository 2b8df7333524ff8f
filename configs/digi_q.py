"""This config learns from the episodes of a policy that mostly fails, by ranking new actions."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("archer")
  config.method = "digi_q"
  config.critic.actions = 4
  config.critic.warmup = 16
  return config
