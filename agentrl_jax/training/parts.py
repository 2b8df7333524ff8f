"""Turns the names in a resolved config into the parts that the loop runs."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import optax
from ml_collections import ConfigDict

from agentrl_jax import plugins
from agentrl_jax.algos import advantages, losses
from agentrl_jax.config.validation import is_built_in
from agentrl_jax.data.questions import read_questions
from agentrl_jax.envs import ENVIRONMENTS, Environment, ToolEnvironment, checked
from agentrl_jax.envs.questions import CHECKERS
from agentrl_jax.errors import InputError
from agentrl_jax.learner.gradients import Loss
from agentrl_jax.records import Task
from agentrl_jax.rollout.play import RewardTerm
from agentrl_jax.tools import TOOLS

Schedule = Callable[[int], Any]  # The learning rate after this many steps.


@dataclasses.dataclass(frozen=True)
class Parts:
  env: Environment[Any]
  reward_terms: Mapping[str, RewardTerm]
  estimator: advantages.Estimator
  schedule: Schedule


def choose_parts(config: ConfigDict) -> Parts:
  advantage = config.advantage
  estimators = {
    "grpo": advantages.grpo,
    "gae": functools.partial(advantages.gae, gamma=advantage.gamma, lam=advantage.lam),
  }
  return Parts(
    reward_terms={
      name: plugins.resolve_function(f"reward.terms.{name}", term, {})
      for name, term in config.reward.terms.items()
    },
    estimator=plugins.resolve_function("advantage.name", advantage.name, estimators),
    schedule=_schedule(config.optimizer, config.steps),
    env=_environment(config.env, config.data),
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


def _schedule(optimizer: ConfigDict, steps: int) -> Schedule:
  peak, end = optimizer.learning_rate, optimizer.decay_steps or max(steps, 1)
  schedules = {
    "constant": optax.constant_schedule(peak),
    "linear": optax.linear_schedule(peak, 0, end),
    "cosine": optax.cosine_decay_schedule(peak, end),
  }
  schedule = plugins.resolve_function("optimizer.schedule", optimizer.schedule, schedules)
  return with_warmup(schedule, optimizer.warmup_steps)


def _environment(settings: ConfigDict, data: ConfigDict) -> Environment[Any]:
  factory = plugins.resolve("env.name", settings.name, ENVIRONMENTS)
  options = _built_in_options(settings, data) if is_built_in(settings.name) else settings.options
  if options and not callable(factory):
    raise InputError("env.options needs a class in env.name, not an instance.")
  if callable(factory):
    try:
      inspect.signature(factory).bind(**options)
    except TypeError as error:
      raise InputError(f"env.options do not suit {plugins.name_of(factory)}: {error}.") from None
  with checked.stopping_on_faults():
    env = factory(**options) if callable(factory) else factory
    if not isinstance(env, Environment):
      raise InputError(f"env.name must give an agentrl_jax.envs.Environment, not {env!r}.")
    checked.check_attributes(env)
  return env


def _built_in_options(settings: ConfigDict, data: ConfigDict) -> dict[str, Any]:
  options = {**settings.to_dict().get(settings.name, {}), "instructions": settings.instructions}
  if issubclass(ENVIRONMENTS[settings.name], ToolEnvironment):
    options["syntax"] = settings.syntax
  if settings.name == "qa":
    options["tools"] = [
      plugins.resolve_function("env.qa.tools", t, TOOLS) for t in options["tools"]
    ]
    options["checker"] = plugins.resolve_function("env.qa.checker", options["checker"], CHECKERS)
    options["splits"] = {split: _questions(split, data[split]) for split in ("train", "eval")}
  return options


def _questions(split: str, source: str) -> list[Task]:
  try:
    return read_questions(source)
  except InputError as error:
    raise InputError(f"data.{split}: {error}") from error
