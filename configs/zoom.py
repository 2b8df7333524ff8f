"""This config trains a policy from scratch to find a colour in an image, and to zoom in on it."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("click")
  config.method = "deepeyes"
  config.steps = 50
  config.env.name = "zoom"
  # The cold start draws from every level, and RL and evaluation have all 16 cells. Among 16 alone,
  # no cell stands out, and a policy can stay at chance for thousands of updates.
  config.curriculum.levels = {"cells": [1, 3, 8, 16]}
  config.curriculum.schedule = "hardest"
  config.cold_start.steps = 2000
  config.cold_start.expert_rate = 0.7
  config.rollout.tasks = 16
  config.rollout.max_turns = 3
  config.rollout.max_tokens = 96
  config.eval.every = 25
  return config
