"""Four searches and an answer, with a reward only if that is right. The PRM studies use it."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("quickstart")
  config.steps = 60
  config.env.search.hops = 4
  config.model.layers = 2
  config.cold_start.expert_rate = 0.3
  config.rollout.tasks = 8
  config.rollout.max_turns = 5
  config.optimizer.learning_rate = 1e-3
  config.optimizer.warmup_steps = 5
  config.eval.tasks = 256
  config.eval.every = 6
  return config
