"""Does moving from easy formulas to hard ones beat training on all at once, or on the hard?"""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Reference, Study


def get_study() -> Study:
  base = load_config("sat")  # Held-out formulas have its eight clauses.
  base.curriculum.levels = {"clauses": [4, 6, 8]}
  base.curriculum.threshold = 0.5
  base.eval.every = 50
  return Study(
    paper="SATURN (Liu et al. 2025)",
    claim="With the same number of episodes, an easy-to-hard schedule solves more hard formulas "
    "than an even mixture of the levels, and more than training on hard ones alone.",
    base=base,
    arms={
      "easy to hard": {"curriculum.schedule": "easy_to_hard"},
      "mixture": {"curriculum.schedule": "mixture"},
      "hard only": {"curriculum.schedule": "hardest"},
    },
    seeds=range(6),
    threshold=0.3,
    margin=0.02,
    comparisons=[Higher("easy to hard", than="mixture"), Higher("easy to hard", than="hard only")],
    references=[Reference("random")],
    differences="The paper trains reasoning models of 1.5B and 7B parameters, which think before "
    "they answer, on clauses of three literals, and also tests on harder levels than it trains on. "
    "Here a three-layer policy from scratch answers at once, on 4, 6 and 8 clauses of two literals "
    "over five variables. A level is passed at the paper's 50%, measured on training batches. All "
    "arms start from one cold start on all three levels, a fifth of it by the oracle, so even "
    '"hard only" has seen easy formulas. No arm was tuned: all have the `sat` config\'s settings.',
  )
