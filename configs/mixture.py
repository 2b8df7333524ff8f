"""This config trains one tiny policy on three environments at once."""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 100
  config.mixture.members = {
    "lookup": {"env.name": "lookup"},
    "tool_chain": {"env.name": "tool_chain"},
    "locks": {"env.name": "locks", "env.locks.turns": 4, "env.locks.cues": 8},
  }
  config.model.layers = 1
  config.cold_start.steps = 60
  config.cold_start.expert_rate = 0.0  # The cold start shows the formats, and no right answer.
  config.cold_start.learning_rate = 5e-3
  config.rollout.tasks = 24
  config.rollout.max_turns = 4
  config.rollout.max_tokens = 32
  config.rollout.max_turn_tokens = 4
  config.learner.micro_batch_tokens = 512
  config.optimizer.learning_rate = 2e-3
  config.optimizer.warmup_steps = 5
  config.eval.tasks = 768
  config.eval.every = 25
  return config
