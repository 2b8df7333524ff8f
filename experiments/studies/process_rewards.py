"""Does a process reward model save episodes on a sparse task of five turns?"""

from ml_collections import ConfigDict

from agentrl_jax import load_config
from agentrl_jax.ablation import Study


def four_hops() -> ConfigDict:
  """Four searches and an answer, with a reward only if that is right."""
  base = load_config("quickstart")
  base.steps = 60
  base.env.search.hops = 4
  base.model.layers = 2
  base.cold_start.expert_rate = 0.3
  base.rollout.tasks = 8
  base.rollout.max_turns = 5
  base.optimizer.learning_rate = 1e-3
  base.optimizer.warmup_steps = 5
  base.eval.tasks = 256
  base.eval.every = 6
  return base


def get_study() -> Study:
  return Study(base=four_hops(), arms={"a": {}}, score="area", threshold=0.7)
