"""Turns the names in a resolved config into the parts that the loop runs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import optax
from ml_collections import ConfigDict

from agentrl_jax import plugins
from agentrl_jax.algos import advantages, losses
from agentrl_jax.config.world import choose_environment
from agentrl_jax.envs import Environment
from agentrl_jax.learner.gradients import Loss
from agentrl_jax.rollout.play import RewardTerm

Schedule = Callable[[int], Any]  # The learning rate after this many steps.


@dataclasses.dataclass(frozen=True)
class Parts:
  env: Environment[Any]
  reward_terms: Mapping[str, RewardTerm]
  estimator: advantages.Estimator
  schedule: Schedule
  prm_weight: Callable[[int], float]


def choose_parts(config: ConfigDict) -> Parts:
  advantage, prm, fading = config.advantage, config.prm, config.prm.schedule == "linear"
  discounts = {key: advantage[key] for key in ("gamma", "lam", "boundary_gamma")}
  estimators = {
    "grpo": advantages.grpo,
    "rloo": advantages.rloo,
    "gae": functools.partial(advantages.gae, **discounts),
    "turn_gae": functools.partial(advantages.turn_gae, **discounts),
  }
  return Parts(
    reward_terms={
      name: plugins.resolve_function(f"reward.terms.{name}", term, {})
      for name, term in config.reward.terms.items()
    },
    estimator=plugins.resolve_function("advantage.name", advantage.name, estimators),
    schedule=_schedule(config.optimizer, _last_step(config)),
    prm_weight=lambda step: prm.weight * max(1 - fading * step / _last_step(config), 0),
    env=choose_environment(config),
  )


def choose_loss(loss: ConfigDict) -> Loss:
  objectives = {"clip": losses.ClippedSurrogate(loss.clip_low, loss.clip_high, loss.dual_clip)}
  return Loss(
    objective=plugins.resolve_function("loss.objective", loss.objective, objectives),
    kl_estimator=loss.kl_estimator,
    kl_coef=loss.kl_coef or None,
    entropy_coef=loss.entropy_coef or None,
    value_coef=loss.value_coef or None,
    value_clip=loss.value_clip,
    importance=loss.importance,
    importance_cap=loss.importance_cap,
  )


def with_warmup(schedule: Schedule, steps: int) -> Schedule:
  return lambda step: schedule(step) * min(1, (step + 1) / max(steps, 1))


def _last_step(config: ConfigDict) -> int:
  return config.optimizer.decay_steps or max(config.steps, 1)


def _schedule(optimizer: ConfigDict, end: int) -> Schedule:
  peak = optimizer.learning_rate
  schedules = {
    "constant": optax.constant_schedule(peak),
    "linear": optax.linear_schedule(peak, 0, end),
    "cosine": optax.cosine_decay_schedule(peak, end),
  }
  schedule = plugins.resolve_function("optimizer.schedule", optimizer.schedule, schedules)
  return with_warmup(schedule, optimizer.warmup_steps)
