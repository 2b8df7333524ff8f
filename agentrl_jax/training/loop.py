"""This module holds the one RL loop: sample, reward, filter, estimate advantages, update."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from jax.profiler import TraceAnnotation

from agentrl_jax.algos.experience import Estimator
from agentrl_jax.algos.refinements import Refinement, refine
from agentrl_jax.core.records import Group
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.core.step import Stage, Step
from agentrl_jax.learner.hooks import UpdateHook, UpdatePlan
from agentrl_jax.learner.optimizer import States
from agentrl_jax.learner.update import Batch, Learner
from agentrl_jax.models.decoder import Params
from agentrl_jax.parts.optimizer import Schedule
from agentrl_jax.prm.trainer import PrmTrainer

Value = TypeVar("Value")

# An episode source gives a step its groups, from rollouts or from a file. It is passed the weights
# by name: "policy", and "reference" if the run keeps the policy from before RL.
EpisodeSource = Callable[[Step, Mapping[str, Params]], Sequence[Group]]


@dataclasses.dataclass(frozen=True)
class StepResult:
  """This holds what a step sampled and what it trained on, for the logs."""

  rewarded: Sequence[Group]  # These are all the episodes that were sampled or replayed.
  trained: Sequence[Group]  # These are the ones that the filters left, with any PRM's scores.
  batch: Batch


@dataclasses.dataclass(frozen=True)
class Loop:
  """The loop makes RL steps. Every method runs through it, with other parts in these fields."""

  source: EpisodeSource
  replay: Sequence[Stage]  # These add episodes of earlier steps to the groups.
  rewards: Sequence[Stage]  # These add reward terms to the environment's reward.
  filters: Sequence[Stage]  # These drop groups or mask tokens.
  prm_trainer: PrmTrainer  # It runs the process reward model. Without one it changes nothing.
  estimator: Estimator  # It computes the advantages.
  refinements: Sequence[Refinement]  # These transform the advantages, by rescaling or masking.
  schedule: Schedule  # It gives the learning rate.
  hooks: Sequence[UpdateHook]  # These add losses, or change their coefficients.
  learner: Learner  # It computes log-probabilities and gradients, and applies the optimizer.

  def step(self, step: Step, states: States, reference: Params | None) -> tuple[States, StepResult]:
    """This samples one batch and learns from it. It donates the arrays of `states`.

    `reference` holds the reference model's weights, if any part reads them.
    """
    started, params = time.perf_counter(), states["policy"].full_params
    weights = {"policy": params} | ({"reference": reference} if reference else {})
    with TraceAnnotation("sampling"):
      groups = self.source(step, weights)
    sampled = time.perf_counter()

    with TraceAnnotation("update"):
      rewarded = _through([*self.replay, *self.rewards], groups, step)
      kept = self.prm_trainer.score(states, reference, _through(self.filters, rewarded, step))

      estimator = self.prm_trainer.with_process_rewards(self.estimator, kept, step)
      transform = functools.partial(refine, self.refinements, step)
      batch = self.learner.prepare_batch(params, reference, kept.groups, estimator, transform)
      plan = UpdatePlan(self.learner, batch, float(self.schedule(step.elapsed)))
      plan = _through(self.hooks, plan, params, step)

      # The updates donate the old weights, so from here the step cannot be interrupted and saved.
      states, prm_metrics = self.prm_trainer.learn(states, reference, kept)
      seed = seed_at(step.seed, "train", step.number)
      policy, policy_metrics = plan.learn(states["policy"], seed)

    times = {"time/rollout": sampled - started, "time/update": time.perf_counter() - sampled}
    step.metrics.update(policy_metrics | prm_metrics | times, learning_rate=plan.learning_rate)
    return {**states, "policy": policy}, StepResult(rewarded, kept.groups, plan.batch)


def _through(parts: Sequence[Callable[..., Value]], value: Value, *context: object) -> Value:
  for part in parts:
    value = part(value, *context)
  return value
