"""This config lets a frozen policy learn a table from notes, which its prompts show."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("lookup")
  config.method = "case_memory"
  config.steps = 12
  config.memory.heading = ""  # A policy from scratch knows no other words.
  config.memory.nearest = 4  # It cannot pick its own key's notes out of all of them, either.
  config.model.layers = 2
  config.cold_start.steps = 400
  config.cold_start.learning_rate = 3e-3
  config.cold_start.expert_rate = 0.0
  config.cold_start.hint_rate = 0.9  # It learns to follow made-up notes, and nothing of the table.
  config.cold_start.hints = "notes"
  config.rollout.tasks = 8
  config.rollout.group_size = 2
  config.rollout.max_tokens = 64
  config.eval.every = 3
  config.eval.sets = {"shuffled": {"memory.shuffled": True}}
  return config
