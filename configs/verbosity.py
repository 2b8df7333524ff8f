"""This config over-optimises a frozen reward model, which has learned that longer is better."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("lookup")
  config.method = "reward_model"
  config.steps = 40
  config.env.name = "verbosity"
  config.cold_start.steps = 80
  config.cold_start.expert_rate = 0.0
  config.rollout.max_turn_tokens = 24
  config.prm.warmup = 8
  config.prm.freeze = True
  config.optimizer.learning_rate = 1e-3
  config.prm.learning_rate = 3e-3
  return config
