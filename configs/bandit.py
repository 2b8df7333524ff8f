"""PPO learns to find the best arm within an episode, from the payouts in its context."""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.method = "ppo"
  config.steps = 130
  config.env.name = "bandit"
  config.model.layers = 2
  config.cold_start.steps = 40
  config.cold_start.expert_rate = 0.0  # Random pulls teach the format and nothing else.
  config.rollout.tasks = 128
  config.rollout.group_size = 1
  config.rollout.max_tokens = 64
  config.rollout.max_turn_tokens = 4
  config.learner.micro_batch_tokens = 256
  config.advantage.lam = 0.9
  config.loss.entropy_coef = 0.03
  config.optimizer.learning_rate = 5e-4
  config.optimizer.warmup_steps = 10
  return config
