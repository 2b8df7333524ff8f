"""This config trains a policy from scratch to point at the widget of a named colour."""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.method = "gta1"
  config.steps = 100
  config.env.name = "click"
  config.model.image_size = 32
  config.model.layers = 2
  config.model.kv_heads = 4
  config.cold_start.steps = 3000
  config.cold_start.expert_rate = 0.8  # The other demonstrations point anywhere.
  config.rollout.tasks = 32
  config.rollout.group_size = 4
  config.rollout.max_turns = 1
  config.rollout.max_tokens = 32
  config.rollout.max_turn_tokens = 8
  config.optimizer.learning_rate = 5e-4
  config.optimizer.warmup_steps = 5
  config.optimizer.schedule = "linear"
  config.eval.every = 50
  config.eval.sets = {"shuffled": {"env.shuffled_images": True}}
  return config
