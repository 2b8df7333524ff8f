"""A method is a choice of parts: values for the config keys that the user left unset."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Method:
  paper: str
  settings: Mapping[str, Any]


METHODS: Mapping[str, Method] = {
  "grpo": Method(
    "DeepSeekMath (Shao et al. 2024)",
    {"advantage.name": "grpo", "loss.aggregation": "seq-mean-token-mean"},
  ),
  "ppo": Method(
    "Proximal Policy Optimization Algorithms (Schulman et al. 2017)",
    {"advantage.name": "gae", "loss.value_coef": 0.5},
  ),
  "rloo": Method(
    "Back to Basics (Ahmadian et al. 2024)",
    {"advantage.name": "rloo", "loss.aggregation": "seq-mean-token-sum"},
  ),
}
