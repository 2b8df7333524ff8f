"""This config trains a policy to seek the frame of a video that answers a question."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("click")
  config.method = "grpo_csv"
  config.steps = 50
  config.env.name = "frames"
  config.env.frames.given = 0.25  # The policy must know how to answer from its prompt alone.
  config.cold_start.steps = 300
  config.cold_start.expert_rate = 0.4
  config.rollout.tasks = 16
  config.rollout.max_turns = 3
  config.rollout.max_tokens = 128
  return config
