"""Do the changes to GRPO's objective help, when a batch is used for several updates?"""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study

# Each arm's method, and its best rate in experiments/tuning/tricks.py.
_ARMS = {
  "GRPO": ("grpo", 6e-4),
  "Dr. GRPO": ("dr_grpo", 6e-4),
  "DAPO": ("dapo", 2.5e-4),
  "Lite PPO": ("lite_ppo", 2.5e-4),
  "GSPO": ("gspo", 6e-4),
  "CISPO": ("cispo", 2.5e-4),
}


def get_study() -> Study:
  base = load_config("two_hops")
  base.steps = 24
  base.learner.epochs = 2
  base.learner.minibatches = 4
  base.eval.every = 4
  return Study(
    paper="Dr. GRPO and Lite PPO (both Liu et al. 2025), DAPO (Yu et al. 2025), GSPO (Zheng et al. "
    "2025) and MiniMax-M1 (2025)",
    claim="For the same episodes, each of the five learns faster than GRPO.",
    base=base,
    arms={
      arm: {"method": method, "optimizer.learning_rate": rate}
      for arm, (method, rate) in _ARMS.items()
    },
    seeds=range(6),
    score="area",
    budget=("episodes", 24 * 64),
    margin=0.02,
    also=["success", "entropy"],
    comparisons=[Higher(arm, than="GRPO") for arm in _ARMS if arm != "GRPO"],
    differences="The papers train long reasoning in large models, and Dr. GRPO's claims only equal "
    "accuracy with shorter answers. Here a two-layer policy from scratch answers two-hop questions "
    "in about 11 tokens, so length hardly varies. Each batch of 64 episodes gets eight updates. "
    "DAPO's discarded groups count toward the budget, which it therefore spends in fewer steps; "
    "the final columns are after all 24. GSPO keeps its paper's narrow clip. Each arm's learning "
    "rate is the best of the same three on two other seeds, which for GRPO, Dr. GRPO and GSPO is "
    "the highest (`--study=experiments/tuning/tricks.py`).",
  )
