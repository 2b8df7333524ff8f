"""This config teaches a policy the names of 64 tools, first by description and then by request."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("many_tools")
  config.method = "toolgen"
  config.steps = 160
  config.env.many_tools.results = 0
  config.phases = [{"steps": 80, "env.many_tools.own_words": True}, {}]
  config.cold_start.expert_rate = 0.0  # The cold start shows the calls, and no tool's meaning.
  config.rollout.tasks = 32
  config.rollout.group_size = 1
  config.optimizer.learning_rate = 2e-3
  config.eval.every = 40
  return config
