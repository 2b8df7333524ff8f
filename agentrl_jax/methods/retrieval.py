"""These methods train a policy to search, to rank, or to find its tools."""

from agentrl_jax.methods import objectives
from agentrl_jax.methods.recipe import PPO, RECURRING_TASKS, Method, on_grpo, terms

METHODS = {
  "chat_r1": Method("ChatR1 (Lupart et al. 2025)", {**PPO, **terms(chat_r1=1.0)}),
  "reseek": on_grpo("ReSeek (Li et al. 2025)", terms(reseek=1.0)),
  "ur2": on_grpo(
    "UR2 (Li et al. 2025)", {"guidance.hard_below": 0.2}, RECURRING_TASKS, terms(ur2=1.0)
  ),
  "cloze": Method(
    "MaskSearch (Wu et al. 2025); Masked-and-Reordered Self-Supervision (Wang et al. 2025)",
    {**objectives.METHODS["dapo"].settings, "filter.rounds": 0},
  ),
  "rank_reward": on_grpo("ConvSearch-R1 (Zhu et al. 2025)", terms(rank_reward=1.0)),
  "erank": on_grpo(
    "ERank (Cai et al. 2025)",
    {"advantage.name": "by_turn", "advantage.gamma": 0.0},
    terms(erank=1.0),
  ),
  "toolgen": Method(
    "ToolGen (Wang et al. 2024)",
    {"advantage.name": "none", "loss.objective": "likelihood", "filter.successes": True}
    | {"replay.per_task": 1, "replay.oracle": True},
  ),
  "toolbox": on_grpo("Toolshed (Lumer et al. 2024); MemTool (Lumer et al. 2025)"),
}
