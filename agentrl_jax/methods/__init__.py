"""A method is a choice of parts: values for the config keys that the user left unset."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Method:
  paper: str
  settings: Mapping[str, Any]


_GRPO = {"advantage.name": "grpo", "loss.aggregation": "seq-mean-token-mean"}
_PPO = {"advantage.name": "gae", "loss.value_coef": 0.5}
_RLOO = {"advantage.name": "rloo", "loss.aggregation": "seq-mean-token-sum"}

# What `prm.name` brings with it, under any method.
PRMS: Mapping[str, Mapping[str, Any]] = {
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

METHODS: Mapping[str, Method] = {
  "grpo": Method("DeepSeekMath (Shao et al. 2024)", _GRPO),
  "ppo": Method("Proximal Policy Optimization Algorithms (Schulman et al. 2017)", _PPO),
  "rloo": Method("Back to Basics (Ahmadian et al. 2024)", _RLOO),
  **{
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
  },
}
