"""This module holds the one RL loop: sample, reward, filter, estimate advantages, update."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from jax.profiler import TraceAnnotation

from agentrl_jax.algos.experience import Estimator
from agentrl_jax.algos.refinements import Refinement, refine
from agentrl_jax.core.copies import CRITIC
from agentrl_jax.core.records import POLICY, Group
from agentrl_jax.core.roles import Seat, by_seat
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.core.step import Stage, Step, scoped
from agentrl_jax.learner.hooks import UpdateHook, UpdatePlan
from agentrl_jax.learner.optimizer import States, TrainState, weights_of
from agentrl_jax.learner.update import Batch, Learner
from agentrl_jax.models.decoder import Params
from agentrl_jax.parts.optimizer import Schedule
from agentrl_jax.prm.named_models import Copies, NamedModels
from agentrl_jax.prm.trainer import PrmTrainer, ScoredGroups

Value = TypeVar("Value")
BySeat = Mapping[Seat, Sequence[Group]]

# An episode source gives a step its groups, from rollouts or from a file. It is passed the weights
# by name: each trained player's, and "reference" if the run keeps the policy from before RL.
EpisodeSource = Callable[[Step, Mapping[str, Params]], Sequence[Group]]


@dataclasses.dataclass(frozen=True)
class StepResult:
  """This holds what a step sampled and what it trained on, for the logs."""

  sampled: Sequence[Group]  # These are as the source gave them, so a match is still whole.
  rewarded: Sequence[Group]  # These are the trained players' episodes, with any replayed ones.
  trained: Sequence[Group]  # These are the ones that the filters left, with any PRM's scores.
  batch: Batch


@dataclasses.dataclass(frozen=True)
class Loop:
  """The loop makes RL steps. Every method runs through it, with other parts in these fields."""

  source: EpisodeSource
  replay: Sequence[Stage]  # These add episodes of earlier steps to the groups.
  rewards: Sequence[Stage]  # These add reward terms to the environment's reward.
  filters: Sequence[Stage]  # These drop groups, mask tokens, or let a critic choose actions.
  prm_trainer: PrmTrainer  # It runs the process reward model. Without one it changes nothing.
  estimator: Estimator  # It computes the advantages.
  refinements: Sequence[Refinement]  # These transform the advantages, by rescaling or masking.
  schedule: Schedule  # It gives the learning rate.
  hooks: Sequence[UpdateHook]  # These add losses, or change their coefficients.
  learner: Learner  # It computes log-probabilities and gradients, and applies the optimizer.
  copies: Copies  # These are the further models that parts have asked for.
  has_separate_critic: bool = False  # The values are that model's, and not the policy's.
  # These roles have an estimator of their own.
  role_estimators: Mapping[str, Estimator] = dataclasses.field(default_factory=dict)

  def step(self, step: Step, states: States, reference: Params | None) -> tuple[States, StepResult]:
    """This samples one batch and learns from it. It donates the arrays of `states`.

    `reference` holds the reference model's weights, if any part reads them. Each role's episodes
    pass through the parts separately, and each trained player is updated on those of its roles.
    Without roles there is one seat, which the policy takes.
    """
    started, weights = time.perf_counter(), weights_of(states, reference)
    models = NamedModels(self.copies, states, reference, step)
    step = dataclasses.replace(step, models=models)  # It shares its memory and its metrics.
    with TraceAnnotation("sampling"):
      groups = self.source(step, weights)
    sampled = time.perf_counter()

    with TraceAnnotation("update"):
      rewarded = _staged([*self.replay, *self.rewards], by_seat(groups), step)
      filtered = _staged(self.filters, rewarded, step)
      kept = self.prm_trainer.score(states, reference, _all(filtered))
      batches = self._batches(kept, filtered, weights, step)
      plans = {name: self._plan(name, batch, weights, step) for name, batch in batches.items()}

      # The updates donate the old weights, so from here the step cannot be interrupted and saved.
      states, prm_metrics = self.prm_trainer.learn(models.states, reference, kept, step.number)
      for name, plan in plans.items():
        states = {**states, name: _learn(name, plan, states, step)}
      states = self.copies.following(states, POLICY)

    times = {"time/rollout": sampled - started, "time/update": time.perf_counter() - sampled}
    step.metrics.update(prm_metrics | times)
    batch = Batch.joined([plan.batch for plan in plans.values()])
    return states, StepResult(groups, _all(rewarded), kept.groups, batch)

  def _batches(
    self, kept: ScoredGroups, seats: BySeat, weights: Mapping[str, Params], step: Step
  ) -> dict[str, Batch]:
    """This estimates the advantages of each seat, and returns each player's batch."""
    weight, scored = self.prm_trainer.weight_at(kept, step), iter(kept.groups)
    batches: dict[str, list[Batch]] = {}
    critic = step.models[CRITIC].head if self.has_separate_critic else None
    for (role, player), unscored in seats.items():
      groups = list(itertools.islice(scored, len(unscored)))
      outcome = self.role_estimators.get(role, self.estimator)
      estimator = self.prm_trainer.with_process_rewards(outcome, groups, weight)
      with scoped(step, "role", role) as own:
        inputs = groups, estimator, functools.partial(refine, self.refinements, own), critic
        batch = self.learner.prepare_batch(weights[player], weights.get("reference"), *inputs)
      batches.setdefault(player, []).append(batch)
    return {player: Batch.joined(own) for player, own in batches.items()}

  def _plan(self, name: str, batch: Batch, weights: Mapping[str, Params], step: Step) -> UpdatePlan:
    plan = UpdatePlan(self.learner, batch, float(self.schedule(step.elapsed)))
    with _player_step(step, name) as own:
      return _through(self.hooks, plan, weights[name], own)


def _player_step(step: Step, name: str) -> AbstractContextManager[Step]:
  return scoped(step, "player", "" if name == POLICY else name)


def _learn(name: str, plan: UpdatePlan, states: States, step: Step) -> TrainState:
  """Only the policy's state holds LoRA's base, so another player's borrows it for the update."""
  with _player_step(step, name) as own:
    state = dataclasses.replace(states[name], frozen=states[POLICY].frozen)
    state, metrics = plan.learn(state, seed_at(own.seed, "train", step.number))
    own.metrics.update(metrics, learning_rate=plan.learning_rate)
  return dataclasses.replace(state, frozen=states[name].frozen)


def _staged(stages: Sequence[Stage], seats: BySeat, step: Step) -> BySeat:
  results = {}
  for seat, groups in seats.items():
    with scoped(step, "role", seat.role) as own:
      results[seat] = _through(stages, groups, own)
  return results


def _all(seats: BySeat) -> list[Group]:
  return [group for groups in seats.values() for group in groups]


def _through(parts: Sequence[Callable[..., Value]], value: Value, *context: object) -> Value:
  for part in parts:
    value = part(value, *context)
  return value
