"""This study tests whether importance weights repair the harm that stale episodes do."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune

_STALE = {"rollout.staleness": 16}


def get_study() -> Study:
  base = load_config("lookup")
  base.steps = 48
  return Study(
    paper="AReaL (Fu et al. 2025)",
    claim="When episodes are 16 steps old, GRPO learns faster with truncated or masked importance "
    "weights than with none, though still more slowly than on fresh episodes.",
    base=base,
    arms={
      "on-policy": {},
      "uncorrected": {**_STALE, "loss.importance": "none"},
      "truncated": {**_STALE, "loss.importance": "truncate"},
      "masked": {**_STALE, "loss.importance": "mask", "loss.importance_cap": 5.0},
    },
    seeds=range(24),
    tune=Tune({"optimizer.learning_rate": [3e-3, 6e-3, 1.2e-2]}, seeds=range(100, 104)),
    score="area",
    margin=0.03,
    also=["success"],
    control=Higher("on-policy", than="uncorrected"),
    comparisons=[
      Higher("truncated", than="uncorrected"),
      Higher("masked", than="uncorrected"),
      Higher("on-policy", than="truncated"),
    ],
    differences="The paper trains large models on episodes that are up to 4 or 8 steps old, and "
    "matches synchronous training. Here a one-layer policy learns the table of `lookup` in 48 "
    "steps, so 16 steps are a third of the run. Weights are truncated at 2, as in verl, or masked "
    "above 5, as in AReaL. The uncorrected arm treats stale episodes as its own, whereas the "
    "paper's baseline clips the ratio to the policy that sampled them. An episode has one "
    "decision, so its token's weight is the whole correction. Weights for single tokens do not "
    "correct for the earlier decisions of a longer episode, and the study does not test that case.",
  )
