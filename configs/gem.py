"""This config trains GRPO to guess a number from 1 to 10 in four turns, which is a game of GEM's.

It needs GEM, which docs/environments.md says how to install. The settings have not been tuned.
"""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 60
  config.env.name = "gem"
  config.cold_start.batch_size = 8
  config.cold_start.steps = 100
  config.cold_start.expert_rate = 0.0  # This environment has no oracle to imitate.
  config.rollout.tasks = 8
  config.rollout.max_turns = 4
  config.rollout.max_tokens = 384
  config.rollout.max_turn_tokens = 12
  config.learner.micro_batch_tokens = 512
  config.optimizer.warmup_steps = 10
  return config
