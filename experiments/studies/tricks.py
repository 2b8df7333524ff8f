"""This study tests five variants of GRPO's objective, with several updates on each batch."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune

_RATE = "optimizer.learning_rate"


def get_study() -> Study:
  base = load_config("corridor")
  base.steps = 12
  base.learner.epochs = 2
  base.learner.minibatches = 4
  base.eval.every = 3
  variants: dict[str, dict[str, object]] = {
    "Dr. GRPO": {"method": "dr_grpo"},
    "DAPO": {"method": "dapo", "eval.every": 1},  # It samples more in a step.
    "Lite PPO": {"method": "lite_ppo"},
    "GSPO": {"method": "gspo"},
    "CISPO": {"method": "cispo"},
  }
  one_update = {"method": "grpo", "learner.epochs": 1, "learner.minibatches": 1}
  return Study(
    paper="Dr. GRPO and Lite PPO (both Liu et al. 2025), DAPO (Yu et al. 2025), GSPO (Zheng et al. "
    "2025) and MiniMax-M1 (2025)",
    claim="For the same episodes, each of the five learns faster than GRPO.",
    base=base,
    arms={"GRPO": {"method": "grpo"}, **variants, "one update": one_update},
    seeds=range(3000, 3024),
    tune=Tune({_RATE: [1.5e-3, 3e-3, 6e-3]}, by_arm={"one update": {_RATE: [3e-3, 6e-3, 1.2e-2]}}),
    score="area",
    budget=("episodes", 12 * 64),
    margin=0.05,
    also=["success", "entropy"],
    control=Higher("GRPO", than="one update"),
    comparisons=[Higher(arm, than="GRPO") for arm in variants],
    differences="The papers train large models to reason at length, and the Dr. GRPO paper claims "
    "only equal accuracy with shorter answers. Here a one-layer policy crosses the four rooms of "
    "`corridor`, in at most eight turns of one token. Each batch of 64 episodes gets eight "
    "updates. The control gives it one, to test that the later updates matter, since a clipping "
    "rule acts only on those. The groups that DAPO discards count towards the budget, so DAPO "
    'spends it in fewer steps. The "Final" columns are measured after all 12. GSPO keeps its '
    "paper's narrow clipping range. Seeds 2000 to 2013 were run first, with 8 steps for DAPO, and "
    "one of its runs ended short of the budget and had no score. There GSPO was better and the "
    "other four were unresolved. The task and the tuned rates are unchanged here, and the seeds "
    "are new and more.",
  )
