"""This config follows AceReason's phases: one domain with a growing length limit, then another."""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("mixture")
  config.steps = 90
  config.mixture.members = {
    "first": {"env.name": "lookup"},
    "second": {"env.name": "tool_chain"},
  }
  first, second = {"first": 1, "second": 0}, {"first": 0, "second": 1}
  # Each batch gets one update, with no KL term, which is GRPO's default here.
  config.phases = [
    {"steps": 20, "mixture.weights": first, "rollout.max_tokens": 16},
    {"steps": 30, "mixture.weights": first},
    {"mixture.weights": second},
  ]
  config.eval.tasks = 256
  config.eval.every = 0
  return config
