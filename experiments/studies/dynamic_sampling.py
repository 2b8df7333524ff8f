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
    "than GRPO, but gains less than 0.1 on a batch of as many episodes as it samples. StarPO-S, "
    "which drops groups without replacing them, gains nothing on GRPO.",
    base=base,
    arms={
      "all solvable": {"env.lookup.unsolvable": 0.0},
      "GRPO": {},
      "dynamic sampling": {"filter.rounds": 10},
      "larger batch": {"rollout.tasks": 32},
      "StarPO-S": {"method": "starpo_s"},
    },
    seeds=range(20),
    tune=Tune({"optimizer.learning_rate": [3e-3, 6e-3, 1.2e-2]}, seeds=range(100, 103)),
    score="area",
    budget=("steps", base.steps),
    margin=0.05,
    also=["success"],
    control=Higher("all solvable", than="GRPO"),
    comparisons=[
      Higher("dynamic sampling", than="GRPO"),
      NoHigher("dynamic sampling", than="larger batch", margin=0.1),
      NoHigher("StarPO-S", than="GRPO"),
    ],
    differences="The papers train large models, and DAPO's tied groups are tasks that are too easy "
    "or too hard. Here a one-layer policy learns a table of eight keys in `lookup`, and the "
    "unsolvable tasks look like the others. Held-out tasks are all solvable. A step trains on four "
    "groups of eight, and dynamic sampling is GRPO with DAPO's filter alone. In a pilot it sampled "
    "about 250 episodes in a step, and the larger batch has 256. RAGEN's claim for StarPO-S is "
    "that it prevents a collapse in multi-turn training, which this task does not have.",
  )
