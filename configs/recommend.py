"""This config trains a tiny policy to list four items that a user likes, one in each turn."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("lookup")
  config.method = "rank_grpo"
  config.steps = 60
  config.env.name = "recommend"
  config.env.recommend.users = 8
  config.model.width = 64
  config.cold_start.steps = 60
  config.cold_start.expert_rate = 0.2
  config.rollout.tasks = 16
  config.rollout.max_turns = 4
  config.rollout.max_turn_tokens = 1
  config.optimizer.learning_rate = 3e-3
  config.eval.every = 10
  return config
