"""This config trains a policy from scratch to walk to a goal that it sees only as pixels."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("click")
  config.method = "pixels"
  config.steps = 40
  config.env.name = "gridworld"
  config.env.gridworld.walls = 0
  config.env.pixels.cell = 8  # Each cell is one patch.
  config.cold_start.steps = 300
  config.cold_start.expert_rate = 0.5
  config.rollout.group_size = 1
  config.rollout.max_turns = 7
  config.rollout.max_tokens = 160
  config.rollout.max_turn_tokens = 4
  config.eval.every = 0
  return config
