"""This study tests whether GRPO's mean over each episode's tokens makes lost episodes longer."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune

_REMEDIES: dict[str, dict[str, object]] = {
  "Dr. GRPO": {"method": "dr_grpo"},
  "token mean": {"loss.aggregation": "token-mean"},
  "overlong penalty": {"reward.weights.overlong": 0.5},
}


def get_study() -> Study:
  return Study(
    paper="Dr. GRPO (Liu et al. 2025) and DAPO (Yu et al. 2025)",
    claim="The episodes that GRPO loses are longer than with Dr. GRPO, with a mean over the "
    "batch's tokens, or with a penalty for overlong episodes.",
    base=load_config("filler"),
    arms={"untrained": {"optimizer.learning_rate": 0.0}, "GRPO": {}, **_REMEDIES},
    seeds=range(18, 32),
    tune=Tune({"optimizer.learning_rate": [4e-3, 8e-3, 1.6e-2]}, metric="success"),
    metric="policy_tokens/lost",
    score="area",
    margin=1,
    also=["policy_tokens/lost", "policy_tokens/won", "success"],
    control=Higher("GRPO", than="untrained"),
    comparisons=[Higher("GRPO", than=arm) for arm in _REMEDIES],
    differences="The papers train large models, whose reasoning affects their answers. In `filler` "
    "a one-layer policy answers in two tokens, is told whether it has won, and then writes up to "
    "16 tokens that change nothing. The last two arms are GRPO with one of DAPO's changes each. An "
    "unbiased loss does not hold the length in place, so it drifts up in some seeds and down in "
    "others. The learning rates are tuned for success, which cannot exceed 0.7 and is not tested. "
    "Seeds 0 to 17 were first scored on how much longer lost episodes are than won ones. That was "
    "uninformative, because two runs of GRPO collapsed and had no won episode to measure. The "
    "task and the tuning are unchanged here, and the seeds are new.",
  )
