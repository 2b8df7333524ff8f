"""These methods change what is sampled: by forks, replay, curricula, hints or guides."""

from agentrl_jax.methods.recipe import (
  CLIP_HIGHER,
  DR_GRPO,
  PPO,
  RECURRING_TASKS,
  TWO_UPDATES,
  Method,
  on_grpo,
  terms,
)
from agentrl_jax.parts.losses import OBJECTIVES, Clip


@OBJECTIVES.register("aepo")
class Aepo(Clip):
  """This is PPO's loss, but a token whose ratio is clipped from above keeps a gradient."""

  function = "algos.losses:Aepo"


_GUIDED = "Learning to Generate Better Than Your LLM (Chang et al. 2023)"

METHODS = {
  "arpo": on_grpo(
    "Agentic Reinforced Policy Optimization (Dong et al. 2025)", {"branching.roots": 0.5}
  ),
  "aepo": on_grpo(
    "Agentic Entropy-Balanced Policy Optimization (Dong et al. 2025)",
    {"branching.adaptive": True, "branching.brake": 0.05},
    {"advantage.entropy_weight": 0.2, "loss.objective": "aepo", **TWO_UPDATES},
  ),
  "replay_grpo": on_grpo(
    "Agentic Replay Policy Optimization (Lu et al. 2025)",
    {"replay.per_task": 8, **RECURRING_TASKS, "loss.clip_high": 0.3},
  ),
  "spear": Method(
    "Learn the Ropes, Then Trust the Wins (Qin et al. 2025)",
    {**DR_GRPO, **CLIP_HIGHER, "filter.top_groups": 0.75, "filter.truncated": True}
    | {"replay.self_imitation": 1.0, **terms(tool_bonus=1.0)},
  ),
  "dart": on_grpo(
    "Decoupled Agentic RL Training (Li et al. 2025)",
    {"curriculum.adaptive": True, **RECURRING_TASKS, "replay.per_task": 8, "replay.oracle": True},
    {"loss.entropy_turns": 0.8, "loss.importance": "truncate", "loss.importance_cap": 1.0},
    {"loss.clip_low": 0.1, **CLIP_HIGHER, "loss.kl_coef": 0.1},
  ),
  "scaling_inter": on_grpo(
    "AgentGym-RL (Xi et al. 2025)", {"curriculum.horizon": [0.33, 0.66, 1.0]}
  ),
  "prioritized": on_grpo("Kimi k1.5 (2025)", {"curriculum.priority": "failure"}, RECURRING_TASKS),
  "hard_focus": on_grpo(
    "DRIVE (Zhu et al. 2025)", {"curriculum.focus": [72, 50, 25]}, RECURRING_TASKS
  ),
  "latr": on_grpo("Lookahead Tree-Based Rollouts (Xing et al. 2025)", {"lookahead.until": 0.5}),
  "rex_rag": on_grpo("REX-RAG (Jiang et al. 2025)", {"probes.share": 0.12, "loss.kl_coef": 1e-3}),
  "snapshot": Method(
    "Snapshot Reinforcement Learning (Zhao et al. 2024)",
    {**PPO, "guide.chance": 1.0, "guide.until": 0.1},
  ),
  "ppo_pp": Method(_GUIDED, {**PPO, "guide.chance": 0.7}),
  "aggrevated": Method(_GUIDED, {**PPO, "guide.chance": 0.8, "guide.finishes": True}),
  "ruscarl": on_grpo("RuscaRL (Zhou et al. 2025)", {"guidance.scaffold": 0.2}, terms(rubric=1.0)),
  "agent_rlvr": on_grpo("Agent-RLVR (Da et al. 2025)", {"guidance.retries": 4}),
}
