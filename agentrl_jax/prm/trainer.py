"""This module runs a process reward model (PRM) inside an RL step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from agentrl_jax.algos.experience import AdvantageEstimate, Estimator, Experience
from agentrl_jax.algos.prm_losses import PrmTargets
from agentrl_jax.algos.step_credit import StepCredit, direct
from agentrl_jax.core.records import Episode, Group, replaced
from agentrl_jax.core.step import Step
from agentrl_jax.learner.optimizer import States, TrainState, abstract_state, apply_gradient
from agentrl_jax.learner.update import Learner
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Params
from agentrl_jax.prm.linear import Linear
from agentrl_jax.prm.named_models import NamedModels
from agentrl_jax.prm.protocol import Learned, Models, ProcessReward, assessed, scorable, targets_of
from agentrl_jax.rewards.terms import outcome as outcome_of
from agentrl_jax.rewards.terms import with_scored


class ScoredGroups(NamedTuple):
  """This holds groups whose episodes carry a PRM's scores, and the outputs behind the scores."""

  groups: Sequence[Group]
  outputs: np.ndarray | None = None  # [E, L] the result of `ProcessReward.read`, if it ran.


def models_of(states: States, reference: Params | None) -> Models:
  """This returns the full weights that a PRM may read. A model that the run lacks is empty."""
  policy = states["policy"]
  prm = lora.join(states["prm"].params, policy.frozen) if "prm" in states else {}
  return Models(policy.full_params, reference or {}, prm)


@dataclasses.dataclass(frozen=True)
class PrmTrainer:
  """The PRM trainer scores episodes, adds the scores to their advantages, and updates the PRM.

  Its methods take `reference`, the policy's weights before RL, if the PRM reads them.
  """

  prm: ProcessReward | None  # Without one, the methods change nothing.
  learner: Learner  # This is the policy's. A learned PRM has the same decoder and optimizer.
  credit: StepCredit = direct
  weight: Callable[[int], float] = lambda steps: 0.0  # It weights the PRM after so many steps.
  learning_rate: float = 0.0
  updates: int = 1  # A learned PRM takes this many updates in each step.
  gate: Callable[[Sequence[Group], Step], float] | None = None  # It scales the weight.
  frozen_after: int | None = None  # A learned PRM takes no update after this step.
  # A reward model pays as a reward term does, before the filters. Its weight then takes away this
  # multiple of the environment's reward.
  replaces: float | None = None

  def abstract_state(self) -> TrainState | None:
    """This returns the shapes of the PRM's train state, or None if it has no weights."""
    if isinstance(self.prm, Learned):
      return abstract_state(self.learner.decoder, self.learner.optimizer)
    return self.prm.abstract_state() if isinstance(self.prm, Linear) else None

  def score(
    self, states: States, reference: Params | None, groups: Sequence[Group]
  ) -> ScoredGroups:
    """This runs the PRM over the groups, and returns them with its scores attached."""
    episodes = scorable(groups)
    if not self.prm or all(episode.prm_score is not None for episode in episodes):
      return ScoredGroups(groups)  # If there are any episodes, `pay` has scored them.
    outputs = self.prm.read(models_of(states, reference), episodes)
    return ScoredGroups(assessed(self.prm, outputs, groups), outputs)

  def pay(self, groups: Sequence[Group], step: Step) -> Sequence[Group]:
    """This stage scores the groups, and adds a reward model's part to each episode's reward."""
    assert self.replaces is not None and isinstance(step.models, NamedModels)
    scored = self.score(step.models.states, step.models.reference, groups)
    weight, replaces = self._weight(scored, step), self.replaces

    def paid(episode: Episode) -> Episode:
      part = sum(turn.score for turn in episode.turns) - replaces * outcome_of(episode)
      return replaced(episode, shaping={**episode.shaping, "reward_model": weight * part})

    return [with_scored(group, map(paid, group.scored)) for group in scored.groups]

  def weight_at(self, scored: ScoredGroups, step: Step) -> float:
    """This returns the weight of the process rewards. Call it once a step: the gate learns."""
    return self._weight(scored, step) if self.prm and self.replaces is None else 0.0

  def _weight(self, scored: ScoredGroups, step: Step) -> float:
    weight = self.weight(step.elapsed) * (self.gate(scored.groups, step) if self.gate else 1)
    step.metrics["prm/weight"] = weight
    return weight

  def with_process_rewards(
    self, outcome: Estimator, groups: Sequence[Group], weight: float
  ) -> Estimator:
    """This returns an estimator that combines `outcome` with the groups' process rewards."""
    if not weight:
      return outcome
    combined = functools.partial(self.credit, outcome, weight)
    return functools.partial(_unpaid_if_invalid, combined, outcome, groups)

  def learn(
    self, states: States, reference: Params | None, scored: ScoredGroups, number: int = 1
  ) -> tuple[States, dict[str, float]]:
    """This makes one step's updates of a learned PRM, and returns the PRM's metrics.

    It donates `states["prm"]`. Call it before the policy's update, because OPRL compares the PRM
    with the policy that sampled the episodes. `number` is the step's.
    """
    if not self.prm or not scorable(scored.groups):
      return states, {}
    statistics = {} if scored.outputs is None else self.prm.statistics(scored.outputs)
    if isinstance(self.prm, Linear) and scored.outputs is not None:
      fitted = self.prm.fit(states["prm"], scored.outputs, scorable(scored.groups))
      return {**states, "prm": fitted}, statistics
    is_frozen = self.frozen_after is not None and number > self.frozen_after
    for _ in range(self.updates if isinstance(self.prm, Learned) and not is_frozen else 0):
      states, latest = self.update(states, reference, scored)
      scored = ScoredGroups(scored.groups)  # The update has made the outputs stale.
      statistics = latest | statistics  # Only the first update's loss is on unseen episodes.
    return states, statistics

  def update(
    self, states: States, reference: Params | None, scored: ScoredGroups
  ) -> tuple[States, dict[str, float]]:
    """This makes one gradient update of a learned PRM. It donates `states["prm"]`.

    It reuses `scored.outputs` if it can. With nothing to learn from it takes no step, because
    Adam's momentum would still move the weights.
    """
    prm, learner, models = self.prm, self.learner, models_of(states, reference)
    assert isinstance(prm, Learned)
    examples, outputs = prm.examples(scored.groups), scored.outputs
    if not (episodes := scorable(examples)):
      return states, {}
    if outputs is None or examples is not scored.groups:
      outputs = prm.read(models, episodes)
    targets = targets_of(examples, outputs.shape[1])
    loss, cotangents = jax.device_get(_loss_and_cotangents(prm.loss, outputs, targets))
    if not cotangents.any():
      return states, {}
    metrics = {"prm/loss": float(loss)}
    if not (rate := self.learning_rate):
      return states, metrics
    gradient = prm.gradient(models.prm, episodes, cotangents)
    state, norm = apply_gradient(learner.decoder, learner.optimizer, states["prm"], gradient, rate)
    metrics |= {"prm/grad_norm": norm, "prm/skipped_updates": int(state.skipped)}
    return {**states, "prm": state}, metrics


def _unpaid_if_invalid(
  combined: Estimator, outcome: Estimator, groups: Sequence[Group], experience: Experience
) -> AdvantageEstimate:
  """This caps an invalid action's advantage at what it would be without the PRM.

  A low reward is not enough: an action that ends the episode also avoids later penalties.
  """
  estimate, invalid = combined(experience), np.zeros(experience.mask.shape, bool)
  for row, episode in zip(invalid, (e for group in groups for e in group.scored), strict=False):
    flags = [turn.invalid for turn in episode.turns for _ in turn.action.tokens]
    row[: len(flags)] = flags
  if not invalid.any() or np.shape(getattr(estimate, "advantages", ())) != invalid.shape:
    return estimate  # The learner reports a user's credit that has the wrong form.
  capped = np.minimum(estimate.advantages, outcome(experience).advantages)
  return dataclasses.replace(estimate, advantages=np.where(invalid, capped, estimate.advantages))


@functools.partial(jax.jit, static_argnums=0)
def _loss_and_cotangents(
  loss: Callable[[jax.Array, PrmTargets], jax.Array], outputs: jax.Array, targets: PrmTargets
) -> tuple[jax.Array, jax.Array]:
  return jax.value_and_grad(loss)(outputs, targets)
