"""Do forks after tool results save tool calls, and does it matter that entropy places them?"""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study

_RATE = "optimizer.learning_rate"  # Each arm's best in experiments/tuning/branching.py.


def get_study() -> Study:
  base = load_config("two_hops")
  base.steps = 40
  base.eval.every = 4
  return Study(
    paper="Agentic Reinforced Policy Optimization (Dong et al. 2025)",
    claim="For the same tool calls, ARPO learns faster than GRPO, and faster than random forks.",
    base=base,
    arms={
      "GRPO": {"method": "grpo", _RATE: 1e-3},
      "random forks": {"method": "arpo", "branching.entropy_weight": 0.0, _RATE: 2e-3},
      "ARPO": {"method": "arpo", _RATE: 2e-3},
    },
    seeds=range(8),
    score="area",
    budget=("tool_calls", 3600),
    margin=0.02,
    comparisons=[Higher("ARPO", than="GRPO"), Higher("ARPO", than="random forks")],
    differences="The paper trains models of 3B parameters and more with search and code, and "
    "matches GRPO with about half the calls. Here a two-layer policy from scratch answers two-hop "
    "questions. Half of a group of eight start anew, and calls that forks share count once. With "
    "the authors' constants, entropy moves the chance of a fork by a few points, so ARPO and "
    "random forks differ in few decisions. Each arm's learning rate is the best of the same three "
    "on two other seeds, which with forks is the highest "
    "(`--study=experiments/tuning/branching.py`).",
  )
