"""This study tests four changes to GRPO on a task that rewards only the last of up to 15 turns."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune


def get_study() -> Study:
  base = load_config("corridor")
  base.steps = 9
  base.env.corridor.length = 5
  base.rollout.max_turns = 15
  base.rollout.call_seconds = 0.0  # A simulator's calls are quicker without a time limit.
  base.learner.minibatches = 4
  base.eval.tasks = 64
  base.eval.every = 3
  others: dict[str, dict[str, object]] = {
    "GiGPO": {"method": "gigpo"},
    "Stratified GRPO": {"method": "stratified_grpo", "advantage.strata": "turns"},
    "ScalingInter": {"method": "scaling_inter"},
    "SPEAR": {"method": "spear"},
  }
  dense = {"method": "grpo", "env.corridor.reward": "dense"}
  return Study(
    paper="GiGPO (Feng et al. 2025), Stratified GRPO (Zhu et al. 2025), AgentGym-RL (Xi et al. "
    "2025) and SPEAR (Qin et al. 2025)",
    claim="Each of the four learns faster than GRPO.",
    base=base,
    arms={"GRPO": {"method": "grpo"}, **others, "dense reward": dense},
    seeds=range(3000, 3030),
    tune=Tune({"optimizer.learning_rate": [1.5e-3, 3e-3, 6e-3]}, seeds=[100, 101, 102]),
    score="area",
    margin=0.05,
    also=["success"],
    control=Higher("dense reward", than="GRPO"),
    comparisons=[Higher(arm, than="GRPO") for arm in others],
    differences="The papers train pretrained models on ALFWorld, WebShop and search, for up to 50 "
    "turns. Here a one-layer policy crosses five rooms of `corridor` in at most 15 turns, and the "
    "episodes of a group meet the same rooms, as GiGPO needs. The control pays GRPO for each room, "
    "to test that the late reward holds it back. The task has no tool calls, so Stratified GRPO "
    "groups episodes by their number of turns, and SPEAR's bonus for tool calls is 0. ScalingInter "
    "allows a third, then two thirds and then all of the turns, and is evaluated with all. Every "
    "task needs five turns, so its first stage rewards only a faultless episode. The SPEAR arm "
    "includes that paper's base recipe, so a gain need not come from self-imitation. Of two "
    "set-ups that were tried on other seeds, this is the cheaper one.",
  )
