"""The grids behind the `process_rewards` study, on seeds that it does not use."""

import dataclasses
import runpy
from pathlib import Path

from agentrl_jax.ablation import Study, grid

_RATE = "optimizer.learning_rate"
_GRIDS: list[dict[str, list[object]]] = [
  {"method": ["grpo"], _RATE: [5e-4, 1e-3, 2e-3], "learner.epochs": [1, 3]},
  {"method": ["rloo", "ppo"], _RATE: [1e-3, 2e-3]},
]


def get_study() -> Study:
  path = Path(__file__).parents[1] / "studies/process_rewards.py"
  study = runpy.run_path(str(path))["get_study"]()
  arms = {name: settings for values in _GRIDS for name, settings in grid(values).items()}
  return dataclasses.replace(study, arms=arms, seeds=[100, 101], claim="", comparisons=())
