"""This study tests whether it helps to drop tied groups, when most groups are tied."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, NoHigher, Study, Tune


def get_study() -> Study:
  base = load_config("lookup")
  base.env.lookup.keys = 8
  base.env.lookup.unsolvable = 0.75
  base.rollout.tasks = 4
  return Study(
    paper="DAPO (Yu et al. 2025) and RAGEN (Wang et al. 2025)",
    claim="When three tasks in four cannot be won, dynamic sampling learns more from each update "
    "than GRPO. It gains nothing on a batch of as many episodes as it samples, and StarPO-S, which "
    "drops groups without replacing them, gains nothing on GRPO.",
    base=base,
    arms={
      "all solvable": {"env.lookup.unsolvable": 0.0},
      "GRPO": {},
      "dynamic sampling": {"filter.rounds": 10},
      "larger batch": {"rollout.tasks": 24},
      "StarPO-S": {"method": "starpo_s"},
    },
    seeds=range(10),
    tune=Tune({"optimizer.learning_rate": [3e-3, 6e-3, 1.2e-2]}, seeds=range(100, 103)),
    score="area",
    budget=("steps", base.steps),
    margin=0.05,
    also=["success"],
    control=Higher("all solvable", than="GRPO"),
    comparisons=[
      Higher("dynamic sampling", than="GRPO"),
      NoHigher("dynamic sampling", than="larger batch"),
      NoHigher("StarPO-S", than="GRPO"),
    ],
    differences="",
  )
