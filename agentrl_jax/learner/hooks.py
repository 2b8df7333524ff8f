"""This module defines the plan for one step's update, and hooks that adjust the plan."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from agentrl_jax.core.step import Step
from agentrl_jax.learner.optimizer import TrainState
from agentrl_jax.learner.update import Batch, Learner
from agentrl_jax.models.decoder import Params


@dataclasses.dataclass(frozen=True)
class UpdatePlan:
  """An update plan holds everything that one RL step trains the policy on."""

  learner: Learner
  batch: Batch
  learning_rate: float
  auxiliary_losses: tuple[tuple[Learner, Batch], ...] = ()  # These are added to the batch's loss.
  extra_updates: tuple[tuple[Learner, Batch], ...] = ()  # These follow the main update.
  after: tuple[Callable[[TrainState], TrainState], ...] = ()  # These then change the weights.

  def with_loss(self, **changes: Any) -> "UpdatePlan":
    """This returns a copy in which these fields of the learner's `Loss` are changed."""
    loss = dataclasses.replace(self.learner.loss, **changes)
    return dataclasses.replace(self, learner=dataclasses.replace(self.learner, loss=loss))

  def with_advantages(self, advantages: np.ndarray) -> "UpdatePlan":
    """This returns a copy whose batch has these advantages, [E, L]."""
    return dataclasses.replace(self, batch=self.batch.with_targets(advantages=advantages))

  def learn(self, state: TrainState, seed: int) -> tuple[TrainState, dict[str, float]]:
    """This consumes `state`, and returns the trained state and the main update's metrics."""
    rate = self.learning_rate
    state, statistics = self.learner.update(state, self.batch, rate, seed, self.auxiliary_losses)
    for learner, batch in self.extra_updates:
      state, _ = learner.update(state, batch, rate, seed)
    for change in self.after:
      state = change(state)
    return state, statistics


UpdateHook = Callable[[UpdatePlan, Params, Step], UpdatePlan]  # It may read the policy's weights.


def adapt_kl(
  target: float, horizon: int, plan: UpdatePlan, params: Params, step: Step
) -> UpdatePlan:
  """This hook steers the KL coefficient toward a target KL (Ziegler et al. 2019).

  beta *= 1 + clip(KL / target - 1, -0.2, 0.2) episodes / horizon, where KL is the mean k1 estimate
  over the step's tokens. The new coefficient applies from the next step.
  """
  batch, coef = plan.batch, step.memory.get("_kl_coef", plan.learner.loss.kl_coef or 0.0)
  gaps = np.asarray(batch.targets.sampler_logprobs) - np.asarray(batch.targets.reference_logprobs)
  if (gaps := gaps[batch.trained & ~np.isnan(gaps)]).size:
    error = np.clip(float(gaps.mean()) / target - 1, -0.2, 0.2)
    step.memory["_kl_coef"] = coef * (1 + float(error) * min(len(batch.episodes) / horizon, 1))
  step.metrics["kl_coef"] = coef
  return plan.with_loss(kl_coef=coef)


def warm_up_critic(steps: int, plan: UpdatePlan, params: Params, step: Step) -> UpdatePlan:
  """This hook trains only the value head during the first `steps` steps."""
  if step.elapsed >= steps:
    return plan
  critic_only = plan.with_loss(kl_coef=None, entropy_coef=None, batch=None, value_detach=True)
  critic_only = critic_only.with_advantages(np.zeros_like(plan.batch.targets.advantages))
  return dataclasses.replace(critic_only, auxiliary_losses=(), extra_updates=())


def wait(last: float, plan: UpdatePlan, params: Params, step: Step) -> UpdatePlan:
  """This hook leaves the policy as it is, up to and including the step `last`."""
  if step.number > last:
    return plan
  untrained = dataclasses.replace(plan.batch, trained=np.zeros_like(plan.batch.trained))
  return dataclasses.replace(plan, batch=untrained, auxiliary_losses=(), extra_updates=(), after=())


def distill(
  teacher: Callable[..., np.ndarray], beta: float, plan: UpdatePlan, params: Params, step: Step
) -> UpdatePlan:
  """This hook distills a teacher on the policy's own samples (Agarwal et al. 2024; Lu 2025).

  Each token's advantage gains beta (log teacher - log sampler). `teacher` gives the
  log-probabilities [E, L] of some episodes.
  """
  batch, trained = plan.batch, np.asarray(plan.batch.trained)
  gaps = trained * np.nan_to_num(teacher(batch.episodes) - batch.targets.sampler_logprobs)
  step.metrics["teacher_kl"] = -float(gaps.sum()) / max(int(trained.sum()), 1)
  return plan.with_advantages(batch.targets.advantages + beta * gaps)
