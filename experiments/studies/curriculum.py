"""This study compares an easy-to-hard curriculum with a mixture, and with hard tasks alone."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune


def get_study() -> Study:
  base = load_config("corridor")
  base.steps = 32
  base.env.corridor.length = 6  # The held-out corridors keep this length.
  base.env.corridor.traps = 0.5
  base.cold_start.expert_rate = 0.0
  base.curriculum.levels = {"length": [1, 2, 4, 6]}
  base.curriculum.threshold = 0.5
  base.rollout.max_turns = 10
  base.eval.every = 8
  return Study(
    paper="SATURN (Liu et al. 2025)",
    claim="With the same number of episodes, an easy-to-hard schedule solves more hard tasks than "
    "an even mixture of the levels, and more than training on hard ones alone.",
    base=base,
    arms={
      "easy to hard": {"curriculum.schedule": "easy_to_hard"},
      "mixture": {"curriculum.schedule": "mixture"},
      "hard only": {"curriculum.schedule": "hardest"},
      "hard, dense": {"curriculum.schedule": "hardest", "env.corridor.reward": "dense"},
    },
    seeds=range(3000, 3016),
    tune=Tune({"optimizer.learning_rate": [3e-3, 6e-3, 1.2e-2]}, seeds=[100, 101, 102]),
    margin=0.05,
    control=Higher("hard, dense", than="hard only"),
    comparisons=[Higher("easy to hard", than="mixture"), Higher("easy to hard", than="hard only")],
    differences="The paper trains reasoning models of 1.5B and 7B parameters on SAT problems, and "
    "also tests on harder levels than it trains on. Here a one-layer policy starts from random "
    "play, and crosses a `corridor` of 1, 2, 4 or 6 rooms. Every level has the same rooms, so all "
    "that an easy one teaches is of use. The curriculum moves to the next level at the paper's 50% "
    "success, measured on training batches. The control pays for each room of the hardest level, "
    "to test that rare rewards are what holds that level back. The levels and the number of steps "
    "were chosen in trials on other seeds, so that the hardest level alone is seldom learned.",
  )
