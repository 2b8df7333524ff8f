"""This config trains ArCHer on `short_corridor`, with seven replayed episodes for each new one."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("short_corridor")
  config.method = "archer"
  config.replay.groups = 112
  config.critic.updates = 6
  config.critic.batch_size = 64
  config.critic.slow_rate = 0.5
  config.critic.warmup = 8
  return config
