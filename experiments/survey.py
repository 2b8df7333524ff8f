"""This study trains each method once, on a task that suits it. `survey_configs` has the rest.

It has one seed, so it shows that each method learns and ranks none. `experiments.document` records
its results.
"""

import json
import shlex
from typing import Any

from agentrl_jax import load_config
from agentrl_jax.ablation import Study
from agentrl_jax.methods import METHODS
from experiments.survey_configs import TRIALS, Trial

_HINTS = {"cold_start.expert_rate": 0.15, "cold_start.hint_rate": 0.25}
_GRID = {"env.name": "gridworld", "env.gridworld.walls": 0, "rollout.max_turns": 7}
_GRID |= {"rollout.max_turn_tokens": 4, "optimizer.learning_rate": 1e-3, "steps": 100}
_MEMORY = {"env.name": "memory", "env.memory.events": 3, "env.memory.notes": 2, "steps": 150}
_MEMORY |= {"model.layers": 3, "cold_start.steps": 600}
_WINDOW = {"env.block.context": "window", "env.block.window": 1}
_TRIVIA = {"env.name": "trivia", "rollout.max_turns": 5}
_NOISE = {"reward.false_positive": 0.1, "reward.false_negative": 0.2}
_NOISE |= {"reward.weights": {"verifier_noise": 1.0}}  # type: ignore[dict-item]

# This maps a task's name to its settings and its methods. Other methods train on two-hop search.
TASKS: dict[str, tuple[dict[str, Any], str]] = {
  "gridworld": (_GRID, "gigpo turn_ppo vl_dac scaling_inter"),
  "gridworld, a window of one turn": ({**_GRID, **_WINDOW}, "flow_grpo"),
  "memory": (_MEMORY, "dcpo"),
  "search, with hints": (_HINTS, "ruscarl agent_rlvr"),
  "search, noisy verifier": (_NOISE, "backward_correction forward_correction"),
  "trivia": (_TRIVIA, "otc ikea saas hc_grpo trace router_r1 tool_star stratified_grpo"),
  "trivia, failing calls": ({**_TRIVIA, "env.trivia.failure_rate": 0.3}, "simpletir grpo_roc"),
  "trivia, two answers": ({**_TRIVIA, "env.trivia.answers": 2}, "ans_f1"),
  "trivia, no tools": (
    {**_TRIVIA, "env.trivia.self_search": True, "env.trivia.famous": 16}
    | {"rollout.max_turn_tokens": 24},
    "ssrl",
  ),
}


# These methods cannot run, or do not learn, without these settings.
_GIVEN: dict[str, dict[str, Any]] = {
  "ppr": {"prm.judge": "progress"},
  "atom_searcher": {"prm.judge": "progress"},
  "math_shepherd": {"prm.forked_episodes": 1},
  "pav": {"prm.forked_episodes": 1},
  "saas": {"guidance.closed_book_text": "?"},  # A policy from scratch knows no other words.
  "router_r1": {"reward.prices": {"ask": 0.1}},
  "hc_grpo": {"reward.prices": {"ask": 0.1}, "reward.price_growth": {"ask": 0.5}},
  "distill": {"distill.teacher": "runs/survey/runs/grpo/seed-100"},
}


def task_of(method: str) -> tuple[str, dict[str, Any]]:
  """This returns the name and the settings of the task that a method trains on."""
  suited = ((name, settings) for name, (settings, own) in TASKS.items() if method in own.split())
  return next(suited, ("search", {}))


def command_of(method: str) -> str:
  """This returns the command that makes a method's run, apart from the seed."""
  trial = TRIALS.get(method) or Trial(
    "two_hops", settings=task_of(method)[1] | _GIVEN.get(method, {})
  )
  settings = {"method": method, **trial.settings}
  settings |= {"distill.teacher": "runs/NAME"} if method == "distill" else {}
  flags = (shlex.quote(f"--config.{key}={_as_text(value)}") for key, value in settings.items())
  return " ".join(["agentrl launch", f"--config={trial.config}", *flags])


def _as_text(value: Any) -> str:
  return value if isinstance(value, str) else json.dumps(value)


def get_study() -> Study:
  base = load_config("two_hops")
  base.log.episodes_every = 0
  names = [name for name in METHODS if name not in TRIALS]
  arms = {name: {"method": name, **task_of(name)[1], **_GIVEN.get(name, {})} for name in names}
  return Study(base=base, arms=arms, seeds=[100])
