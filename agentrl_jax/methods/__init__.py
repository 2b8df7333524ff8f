"""A method is a choice of parts: values for the config keys that the user left unset.

docs/methods.md says where each departs from its paper.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

Settings = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Method:
  paper: str
  settings: Settings


# What `prm.name` brings with it, under any method.
PRMS: Mapping[str, Settings] = {
  "oprl": {"prm.credit": "normalized"},
  "prime": {"prm.credit": "token_returns"},
  "spa_rl": {"prm.credit": "blend"},
  "math_shepherd": {"prm.rollouts": 8, "prm.hard_labels": True, "prm.aggregate": "min"},
  "pav": {"prm.rollouts": 4, "prm.best_of": 4, "prm.weight": 4.0},
  "igpo": {"prm.credit": "accumulated"},
  "ppr": {"prm.credit": "reward"},
  "atom_searcher": {"prm.credit": "blend", "prm.weight": 0.5, "prm.schedule": "linear"},
  "cooper": {"prm.credit": "blend"},
}

_GRPO = {"advantage.name": "grpo", "loss.aggregation": "seq-mean-token-mean"}
_PPO = {"advantage.name": "gae", "loss.value_coef": 0.5}
_RLOO = {"advantage.name": "rloo", "loss.aggregation": "seq-mean-token-sum"}
_REINFORCE = {**_RLOO, "advantage.name": "reinforce"}
_DR_GRPO = {"advantage.name": "dr_grpo", "loss.aggregation": "constant"}
_REUSE = {"learner.minibatches": 2}  # With one update a batch, no ratio ever leaves 1.
_HIGHER = {"loss.clip_high": 0.28, "loss.dual_clip": 10.0}
_GSPO = {**_GRPO, **_REUSE, "loss.objective": "gspo", "loss.clip_low": 3e-4, "loss.clip_high": 4e-4}
_RECURRING = {"curriculum.pool": 256}


def _terms(**weights: float) -> Settings:
  return {"reward.weights": weights}


def _on_grpo(paper: str, *parts: Settings) -> Method:
  return Method(paper, {key: value for part in (_GRPO, *parts) for key, value in part.items()})


_BASES = {
  "grpo": Method("DeepSeekMath (Shao et al. 2024)", _GRPO),
  "ppo": Method("Proximal Policy Optimization Algorithms (Schulman et al. 2017)", _PPO),
  "rloo": Method("Back to Basics (Ahmadian et al. 2024)", _RLOO),
}

_PROCESS_REWARDS = {
  name: Method(paper, {**base, "prm.name": name})
  for name, base, paper in (
    ("oprl", _GRPO, "Online Process Reward Learning (Liu et al. 2025)"),
    ("prime", _RLOO, "Process Reinforcement through Implicit Rewards (Cui et al. 2025)"),
    ("spa_rl", _PPO, "Stepwise Progress Attribution (Wang et al. 2025)"),
    ("math_shepherd", _GRPO, "Math-Shepherd (Wang et al. 2024)"),
    ("pav", _RLOO, "Rewarding Progress (Setlur et al. 2024)"),
    ("igpo", _GRPO, "Information Gain-based Policy Optimization (Wang et al. 2025)"),
    ("ppr", _PPO, "Principle Process Reward (Xu et al. 2025)"),
    ("atom_searcher", _GRPO, "Atom-Searcher (Deng et al. 2025)"),
    ("cooper", _GRPO, "Cooper (Hong et al. 2025)"),
  )
}

_OBJECTIVES = {
  "dr_grpo": Method("Understanding R1-Zero-Like Training (Liu et al. 2025)", _DR_GRPO),
  "reinforce_pp": Method("REINFORCE++ (Hu 2025)", {"advantage.name": "reinforce_pp"}),
  "dapo": Method(
    "DAPO (Yu et al. 2025)", {**_REUSE, **_HIGHER, "filter.rounds": 10, **_terms(overlong=0.5)}
  ),
  "grpo_tcr": Method(
    "Demystifying RL in Agentic Reasoning (Yu et al. 2025)",
    {**_REUSE, **_HIGHER, **_terms(tool_rounds=1.0, overlong=1.0)},
  ),
  "gspo": Method("Group Sequence Policy Optimization (Zheng et al. 2025)", _GSPO),
  "bn_gspo": Method("SenseNova-MARS (2025)", {**_GSPO, "advantage.name": "bn_gspo"}),
  "cispo": Method("MiniMax-M1 (2025)", {**_REUSE, "loss.objective": "cispo", "loss.clip_low": 1.0}),
  "lite_ppo": Method("Tricks or Traps? (Liu et al. 2025)", {"advantage.name": "lite_ppo"}),
  "loop": _on_grpo(
    "RL for Long-Horizon Interactive LLM Agents (Chen et al. 2025)",
    {"advantage.name": "rloo", "learner.epochs": 2, "loss.min_advantage": 0.01},
    {"loss.clip_low": 0.0909, "loss.clip_high": 0.1},
  ),
  "kimi_k15": Method(
    "Kimi k1.5 (2025)",
    {**_RLOO, **_REUSE, "advantage.name": "dr_grpo", "loss.objective": "mirror_descent"}
    | {"learner.reset_optimizer": True, **_terms(relative_length=0.1)},
  ),
  "stratified_grpo": _on_grpo(
    "Stratified GRPO (Zhu et al. 2025)", {"advantage.name": "stratified"}
  ),
  "gigpo": _on_grpo(
    "Group-in-Group Policy Optimization (Feng et al. 2025)",
    {"advantage.name": "gigpo", "advantage.gamma": 0.95},
  ),
  "dgrpo": _on_grpo(
    "Thinking With Videos (Zhang et al. 2025)", {"advantage.name": "dgrpo", "loss.kl_coef": 0.01}
  ),
  "flow_grpo": _on_grpo(
    "AgentFlow (Li et al. 2025)",
    {"loss.aggregation": "turn-mean", "loss.clip_high": 0.3, "loss.kl_coef": 1e-3},
  ),
  "dcpo": _on_grpo("Memory as Action (Zhang et al. 2025)", {"filter.contexts": 2}),
  "turn_ppo": Method(
    "ERA (Chen et al. 2025)",
    {**_PPO, "advantage.name": "turn_gae", "advantage.gamma": 0.99, "advantage.lam": 0.99}
    | {"loss.value_warmup": 3},
  ),
  "vl_dac": Method(
    "VL-DAC (Bredis et al. 2025)",
    {"advantage.name": "vl_dac", "advantage.gamma": 0.9, "advantage.lam": 0.95}
    | {"loss.aggregation": "turn-mean", "loss.clip_low": 0.1, "loss.clip_high": 0.1}
    | {"loss.value_coef": 1.0, "loss.value_clip": 0.1, "loss.value_detach": True}
    | {"loss.value_warmup": 2, "loss.kl_coef": 0.04, "learner.epochs": 2},
  ),
}

_FILTERS = {
  "simpletir": _on_grpo(
    "SimpleTIR (Xue et al. 2025)", {"filter.void": True, **_HIGHER, "loss.dual_clip": 3.0}
  ),
  "grpo_roc": _on_grpo(
    "rStar2-Agent (Shang et al. 2025)", {"filter.oversample": 2, "loss.clip_high": 0.28}
  ),
  "starpo_s": _on_grpo(
    "RAGEN (Wang et al. 2025)",
    {"filter.top_groups": 0.25, "loss.clip_high": 0.28, "loss.entropy_coef": 1e-3},
  ),
}

_BRANCHING_AND_REPLAY = {
  "arpo": _on_grpo(
    "Agentic Reinforced Policy Optimization (Dong et al. 2025)", {"branching.roots": 0.5}
  ),
  "aepo": _on_grpo(
    "Agentic Entropy-Balanced Policy Optimization (Dong et al. 2025)",
    {"branching.adaptive": True, "branching.brake": 0.05},
    {"advantage.entropy_weight": 0.2, "loss.objective": "aepo", **_REUSE},
  ),
  "replay_grpo": _on_grpo(
    "Agentic Replay Policy Optimization (Lu et al. 2025)",
    {"replay.per_task": 8, **_RECURRING, "loss.clip_high": 0.3},
  ),
  "spear": Method(
    "Learn the Ropes, Then Trust the Wins (Qin et al. 2025)",
    {**_DR_GRPO, **_HIGHER, "filter.top_groups": 0.75, "filter.truncated": True}
    | {"replay.self_imitation": 1.0, **_terms(tool_bonus=1.0)},
  ),
  "dart": _on_grpo(
    "Decoupled Agentic RL Training (Li et al. 2025)",
    {"curriculum.adaptive": True, **_RECURRING, "replay.per_task": 8, "replay.oracle": True},
    {"loss.entropy_turns": 0.8, "loss.importance": "truncate", "loss.importance_cap": 1.0},
    {"loss.clip_low": 0.1, **_HIGHER, "loss.kl_coef": 0.1},
  ),
}

_SCHEDULES_AND_GUIDANCE = {
  "scaling_inter": _on_grpo(
    "AgentGym-RL (Xi et al. 2025)", {"curriculum.horizon": [0.33, 0.66, 1.0]}
  ),
  "prioritized": _on_grpo("Kimi k1.5 (2025)", {"curriculum.priority": "failure"}, _RECURRING),
  "ruscarl": _on_grpo("RuscaRL (Zhou et al. 2025)", {"guidance.scaffold": 0.2}, _terms(rubric=1.0)),
  "agent_rlvr": _on_grpo("Agent-RLVR (Da et al. 2025)", {"guidance.retries": 4}),
}

_SUPERVISION = {
  "sasr": _on_grpo(
    "Step-wise Adaptive Integration of SFT and RL (Chen et al. 2025)", {"imitation.name": "sasr"}
  ),
  "amft": _on_grpo("AMFT (He et al. 2025)", {"imitation.name": "amft"}),
  "distill": Method(
    "On-Policy Distillation (Agarwal et al. 2024; Lu 2025)",
    {"advantage.name": "none", "loss.objective": "unclipped", "distill.weight": 1.0},
  ),
}

_NOISY = "RL with Verifiable yet Noisy Rewards (Cai et al. 2025)"
_REWARDS = {
  "otc": _on_grpo("Optimal Tool Calls (Wang et al. 2025)", _terms(otc=1.0)),
  "toolrl": _on_grpo("ToolRL (Qian et al. 2025)", _terms(toolrl=1.0)),
  "tool_star": _on_grpo("Tool-Star (Dong et al. 2025)", _terms(format=1.0, tool_star=1.0)),
  "ikea": _on_grpo("IKEA (Huang et al. 2025)", _terms(format=1.0, ikea=1.0)),
  "saas": _on_grpo("SAAS", {"guidance.closed_book": True}, _terms(saas=1.0)),
  "hc_grpo": _on_grpo("ESearch-R1 (2025)", _terms(hc_grpo=1.0)),
  "trace": _on_grpo("HyperEyes", _terms(format=0.5, trace=1.0)),
  "router_r1": _on_grpo("Router-R1 (Zhang et al. 2025)", _terms(format=1.0, router_r1=0.6)),
  "c_grpo": _on_grpo("CaRR (2026)", _terms(c_grpo=0.3)),
  "ans_f1": _on_grpo("A2Search (Zhang et al. 2025)", _terms(ans_f1=1.0)),
  "ssrl": _on_grpo(
    "Self-Search RL (Fan et al. 2025)",
    {"filter.own_results": True, "loss.kl_coef": 1e-3},
    _terms(ssrl=0.1),
  ),
  "spo": _on_grpo("A Minimaximalist Approach to RLHF (Swamy et al. 2024)", _terms(spo=1.0)),
  "backward_correction": Method(_NOISY, {**_REINFORCE, **_terms(backward_correction=1.0)}),
  "forward_correction": Method(_NOISY, {**_REINFORCE, **_terms(forward_correction=1.0)}),
}

METHODS: Mapping[str, Method] = {
  **_BASES,
  **_PROCESS_REWARDS,
  **_OBJECTIVES,
  **_FILTERS,
  **_BRANCHING_AND_REPLAY,
  **_SCHEDULES_AND_GUIDANCE,
  **_SUPERVISION,
  **_REWARDS,
}
