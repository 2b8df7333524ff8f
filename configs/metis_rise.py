"""This config follows Metis-RISE's phases: RL, and then supervised learning where it failed."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("passwords")
  config.steps = 80
  # An unreliable task keeps the policy's own successes, and an unsolved one gets the oracle's.
  supervised = {"method": "expert_iteration", "replay.per_task": 1, "replay.oracle": True}
  config.phases = [{"steps": 40}, {**supervised, "filter.rounds": 1}]
  config.eval.every = 20
  return config
