"""This config trains one policy to solve, to judge, and to learn from its own verdicts.

Only `solve` and `rank` pay by a checker. The questions of `open` include the others', but the
policy learns those that are only there from how it ranks its own answers.
"""

from ml_collections import ConfigDict

from agentrl_jax import load_config


def get_config() -> ConfigDict:
  config = load_config("lookup")
  config.method = "urpo"
  config.steps = 180
  config.mixture.members = {
    "solve": {"env.lookup.keys": 1},
    "rank": {"env.judging.candidates": 2},
    "open": {},
  }
  config.env.lookup.keys = 4
  config.mixture.weights = {"solve": 0.1, "rank": 2, "open": [(80, 0), (81, 2)]}
  config.model.layers = 2
  config.cold_start.steps = 400
  config.cold_start.learning_rate = 3e-3
  config.rollout.tasks = 48
  config.rollout.group_size = 2
  config.optimizer.learning_rate = 1e-3
  config.optimizer.schedule = "linear"  # At a constant rate, what `open` has gained can collapse.
  config.eval.tasks = 384
  config.eval.every = 20
  return config
