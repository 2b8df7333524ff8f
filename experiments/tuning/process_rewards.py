"""This study tunes the baseline and each PRM of `process_rewards`, on two seeds of its own."""

import dataclasses
import runpy
from pathlib import Path

from agentrl_jax.ablation import Study, grid

_RATE = "optimizer.learning_rate"
# These settings did best in the first of the grids below.
_BEST: dict[str, list[object]] = {_RATE: [5e-4], "learner.epochs": [3]}
_LEARNED: dict[str, list[object]] = {**_BEST, "prm.updates": [3], "prm.learning_rate": [3e-4, 1e-3]}
_LEARNED |= {"prm.gate": ["off"]}
_GRIDS: list[dict[str, list[object]]] = [
  {"method": ["grpo"], _RATE: [5e-4, 1e-3, 2e-3], "learner.epochs": [1, 3]},
  {"method": ["grpo"], _RATE: [2.5e-4], "learner.epochs": [3]},
  {"method": ["grpo"], _RATE: [2.5e-4, 5e-4], "learner.epochs": [6]},
  {"method": ["rloo", "ppo"], _RATE: [1e-3, 2e-3]},
  {"method": ["rloo", "ppo"], **_BEST},
  {"method": ["oprl"], **_LEARNED, "prm.beta": [0.3], "prm.weight": [0.1, 0.5]},
  {"method": ["prime"], **_LEARNED, "prm.beta": [0.3], "prm.weight": [0.2, 1.0]},
  {"method": ["spa_rl"], **_LEARNED, "prm.valid_bonus": [0.0], "prm.weight": [0.3, 1.0]},
  {"method": ["pav"], **_LEARNED, "prm.forked_episodes": [1], "prm.weight": [1.0, 4.0]},
  {"method": ["igpo"], **_BEST, "prm.weight": [0.03, 0.1, 0.3, 1.0]},
]
_JUDGED: dict[str, list[object]] = {_RATE: [2.5e-4], "learner.epochs": [6]}
_JUDGED |= {"prm.credit": ["normalized"], "prm.weight": [1.0, 4.0]}


def get_study() -> Study:
  path = Path(__file__).parents[1] / "studies/process_rewards.py"
  names = runpy.run_path(str(path))
  study = names["get_study"]()
  arms = {name: settings for values in _GRIDS for name, settings in grid(values).items()}
  for name, settings in grid(_JUDGED).items():
    arms[f"true progress, {name}"] = {**names["TRUTH"], **settings}
  return dataclasses.replace(study, arms=arms, seeds=[100, 101], claim="", comparisons=())
