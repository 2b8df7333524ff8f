"""This study tests whether correcting a noisy verifier's rewards helps REINFORCE to learn."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune

_REINFORCE = {"method": "rloo", "advantage.name": "reinforce"}
_NOISE = {
  "reward.weights.verifier_noise": 1.0,
  "reward.false_positive": 0.5,
  "reward.false_negative": 0.1,
}


def get_study() -> Study:
  base = load_config("lookup")
  base.steps = 48
  base.env.lookup.keys = 8
  return Study(
    paper="RL with Verifiable yet Noisy Rewards (Cai et al. 2025)",
    claim="With a noisy verifier, REINFORCE learns faster with the backward or the forward "
    "correction than without.",
    base=base,
    arms={
      "no noise": _REINFORCE,
      "uncorrected": {**_NOISE, **_REINFORCE},
      "backward": {**_NOISE, "method": "backward_correction"},
      "forward": {**_NOISE, "method": "forward_correction"},
    },
    seeds=range(10),
    tune=Tune({"optimizer.learning_rate": [3e-3, 6e-3, 1.2e-2]}, seeds=range(100, 103)),
    score="area",
    margin=0.05,
    also=["success"],
    control=Higher("no noise", than="uncorrected"),
    comparisons=[
      Higher("backward", than="uncorrected"),
      Higher("forward", than="uncorrected"),
    ],
    differences="The paper trains large models on mathematics. Here a one-layer policy learns a "
    "table of eight keys in `lookup`, and starts near chance. The verifier accepts half of the "
    "wrong answers and rejects a tenth of the right ones, and the corrections are given those "
    "rates. Held-out success is the true one. Each correction only shifts and scales the reward, "
    "so with Adam it acts as a constant baseline: 0.5 for the backward one, and 0.9 for the "
    "forward one. A group's baseline would cancel it, so no arm has one.",
  )
