"""This config trains a tiny policy on a choice that comes after a chain of tool calls."""

from ml_collections import ConfigDict

from agentrl_jax import default_config


def get_config() -> ConfigDict:
  config = default_config()
  config.steps = 20
  config.env.name = "tool_chain"
  config.model.layers = 1
  config.model.width = 32
  config.model.mlp_width = 64
  config.cold_start.steps = 40
  config.cold_start.expert_rate = 0.0  # The cold start shows the calls, and no right answer.
  config.cold_start.learning_rate = 1e-2
  config.rollout.tasks = 8
  config.rollout.max_turns = 4
  config.rollout.max_tokens = 16
  config.rollout.max_turn_tokens = 1
  config.learner.micro_batch_tokens = 256
  config.optimizer.learning_rate = 6e-3
  config.eval.tasks = 128
  config.eval.every = 4
  return config
