"""This study tests whether GRPO's mean over each episode's tokens makes lost episodes longer."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune

_LOST = "policy_tokens/lost"


def get_study() -> Study:
  return Study(
    paper="Dr. GRPO (Liu et al. 2025) and DAPO (Yu et al. 2025)",
    claim="GRPO makes lost episodes longer than won ones. Dr. GRPO and a mean over the batch's "
    "tokens each narrow that gap. Dr. GRPO and a penalty for overlong episodes each shorten the "
    "lost ones.",
    base=load_config("filler"),
    arms={
      "untrained": {"optimizer.learning_rate": 0.0},
      "GRPO": {},
      "Dr. GRPO": {"method": "dr_grpo"},
      "token mean": {"loss.aggregation": "token-mean"},
      "overlong penalty": {"reward.weights.overlong": 0.5},
    },
    seeds=range(18),
    tune=Tune({"optimizer.learning_rate": [4e-3, 8e-3, 1.6e-2]}, metric="success"),
    metric="length_gap",
    score="area",
    margin=1,
    also=[_LOST, "policy_tokens/won", "success"],
    control=Higher("GRPO", than="untrained"),
    comparisons=[
      Higher("GRPO", than="Dr. GRPO"),
      Higher("GRPO", than="token mean"),
      Higher("GRPO", than="Dr. GRPO", metric=_LOST),
      Higher("GRPO", than="overlong penalty", metric=_LOST),
    ],
    differences="The papers train large models, whose reasoning affects their answers. In `filler` "
    "a one-layer policy answers in two tokens, is told whether it has won, and then writes up to "
    "16 tokens that change nothing. The last two arms are GRPO with one of DAPO's changes each. An "
    "unbiased loss does not hold the length in place, so it drifts up in some seeds and down in "
    "others. The learning rates are tuned for success, and not for length. Success is shown, but "
    "it is not tested, and it cannot exceed 0.7.",
  )
