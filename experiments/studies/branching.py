"""This study tests whether forking episodes after tool results saves tool calls.

It also tests whether it matters that ARPO and AEPO choose the forks by entropy.
"""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune

_LONGER = {"steps": 30, "eval.every": 6}  # An arm that shares calls spends the budget later.
_ARPO = {"method": "arpo", **_LONGER}
_BY_ENTROPY = {"branching.chance": 0.0, "branching.entropy_weight": 20.0}


def get_study() -> Study:
  return Study(
    paper="ARPO and AEPO (both Dong et al. 2025)",
    claim="For the same tool calls, ARPO learns faster than GRPO, and its forks and AEPO's both "
    "beat random ones.",
    base=load_config("tool_chain"),
    arms={
      "GRPO": {"method": "grpo"},
      "random forks": {**_ARPO, "branching.entropy_weight": 0.0},
      "ARPO": _ARPO,
      "AEPO's forks": {"branching.adaptive": True, "branching.brake": 0.05, **_LONGER},
      "entropy alone": {**_ARPO, **_BY_ENTROPY, "steps": 40, "eval.every": 8},
    },
    seeds=range(1000, 1010),
    tune=Tune(
      {"optimizer.learning_rate": [3e-3, 6e-3, 1.2e-2]},
      like=dict.fromkeys(["random forks", "AEPO's forks", "entropy alone"], "ARPO"),
    ),
    score="area",
    budget=("tool_calls", 20 * 64 * 3),
    margin=0.05,
    control=[Higher("entropy alone", than="GRPO"), Higher("entropy alone", than="random forks")],
    comparisons=[
      Higher("ARPO", than="GRPO"),
      Higher("ARPO", than="random forks"),
      Higher("AEPO's forks", than="random forks"),
    ],
    differences="The papers train models of 3B parameters and more with search and code tools, and "
    "ARPO matches GRPO with about half the tool calls. Here a one-layer policy makes the three "
    "calls of `tool_chain`, which decide nothing, and then its one real choice. The task suits "
    "branching, because only the last call has entropy. The control forks by entropy alone, at 100 "
    "times ARPO's weight, to test that GRPO wastes calls and that entropy marks the place to fork. "
    "At the authors' weight, that entropy adds at most five points to the chance of a fork. A call "
    "that several forks share counts once. All arms that fork take ARPO's learning rate and GRPO's "
    "loss, so AEPO's own loss is not tested.",
  )
