"""This config trains a policy on what it answers once it has seen a right and a wrong solution."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("lookup")
  config.method = "ssb"
  config.steps = 80
  config.env.lookup.keys = 32
  config.cold_start.steps = 60
  config.cold_start.expert_rate = 0.0
  config.cold_start.hint_rate = 0.4  # A policy from scratch must first learn to read such hints.
  config.cold_start.hints = "solutions"
  config.rollout.tasks = 32
  config.rollout.group_size = 4
  return config
