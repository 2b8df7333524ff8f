"""This package trains language models as agents with reinforcement learning, in JAX.

Its names load on first use, so importing the package does not start JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
  from agentrl_jax.config import default_config, load_config
  from agentrl_jax.core.errors import InputError
  from agentrl_jax.core.step import Step
  from agentrl_jax.runs.saved_prms import SavedPrm, Scores, load_prm
  from agentrl_jax.serving.policy import ChatPolicy, load_policy
  from agentrl_jax.training import train

__all__ = [
  "ChatPolicy",
  "InputError",
  "SavedPrm",
  "Scores",
  "Step",
  "default_config",
  "load_config",
  "load_policy",
  "load_prm",
  "train",
]

_HOMES = {
  "ChatPolicy": "serving.policy",
  "InputError": "core.errors",
  "SavedPrm": "runs.saved_prms",
  "Scores": "runs.saved_prms",
  "Step": "core.step",
  "default_config": "config",
  "load_config": "config",
  "load_policy": "serving.policy",
  "load_prm": "runs.saved_prms",
  "train": "training",
}
_PUBLIC_MODULES = (
  "ablation",
  "algos",
  "envs",
  "methods",
  "parts",
  "prm",
  "records",
  "rewards",
  "tools",
)


def __getattr__(name: str) -> Any:
  """This imports a public name or module when it is first used."""
  if name in _HOMES:
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
  if name in _PUBLIC_MODULES:
    return importlib.import_module(f"{__name__}.{name}")
  raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
