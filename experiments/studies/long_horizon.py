"""What helps GRPO when the only reward comes after up to ten turns?"""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Reference, Study

_RATE = "optimizer.learning_rate"  # Each arm's best in experiments/tuning/long_horizon.py.


def get_study() -> Study:
  base = load_config("two_hops")
  base.steps = 75
  base.env.name = "gridworld"
  base.env.gridworld.size = 5
  base.env.gridworld.walls = 0
  base.rollout.max_turns = 10
  base.rollout.max_tokens = 128
  base.rollout.max_turn_tokens = 2
  base.eval.every = 15
  others = {
    "GiGPO": {"method": "gigpo", _RATE: 1e-3},
    "Stratified GRPO": {"method": "stratified_grpo", "advantage.strata": "turns", _RATE: 1e-3},
    "ScalingInter": {"method": "scaling_inter", _RATE: 1e-3},
    "SPEAR": {"method": "spear", _RATE: 1e-3},
  }
  return Study(
    paper="GiGPO (Feng et al. 2025), Stratified GRPO (Zhu et al. 2025), AgentGym-RL (Xi et al. "
    "2025) and SPEAR (Qin et al. 2025)",
    claim="Each of the four learns faster than GRPO.",
    base=base,
    arms={"GRPO": {"method": "grpo", _RATE: 1e-3}, **others},
    seeds=range(6),
    score="area",
    margin=0.02,
    also=["success"],
    comparisons=[Higher(arm, than="GRPO") for arm in others],
    references=[Reference("random")],
    differences="The papers train pretrained models on ALFWorld, WebShop and search, for up to 50 "
    "turns. Here a two-layer policy from scratch walks a 5 by 5 grid in at most ten. There are no "
    "tool calls, so the strata are by the number of turns, and SPEAR's bonus is 0. ScalingInter "
    "allows 4, 7 and 10 turns, and is evaluated at 10. SPEAR includes its base recipe, so a gain "
    "need not be self-imitation's. Each arm's learning rate is the best of the same three on two "
    "other seeds (`--study=experiments/tuning/long_horizon.py`).",
  )
