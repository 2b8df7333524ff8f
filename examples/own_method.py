"""A new estimator against GRPO: agentrl ablate --study=examples/own_method.py"""

import numpy as np

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study
from agentrl_jax.algos import Credit, Experience


def above_median(experience: Experience) -> Credit:
  """A = R - the median of its group, which one lucky episode cannot drag."""
  returns, group = np.asarray(experience.returns), np.asarray(experience.group)
  medians = np.array([np.median(returns[group == each]) for each in group])
  return Credit((returns - medians)[:, None] * np.asarray(experience.mask))


def get_study() -> Study:
  base = load_config("two_hops")
  base.eval.every = 10
  return Study(
    claim="A median baseline learns faster than GRPO.",
    base=base,
    arms={"GRPO": {}, "median": {"advantage.name": above_median}},
    score="area",
    comparisons=[Higher("median", than="GRPO")],
  )
