"""This config trains PPO to cross two rooms, with only 16 new episodes in a step."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("corridor")
  config.method = "ppo"
  config.steps = 48
  config.env.corridor.length = 2
  config.env.corridor.traps = 0.5
  config.rollout.tasks = 16
  config.rollout.group_size = 1
  config.rollout.max_turns = 4
  config.rollout.slots = 256  # An off-policy critic samples an action in every replayed state.
  config.optimizer.learning_rate = 3e-3
  config.eval.every = 6
  return config
