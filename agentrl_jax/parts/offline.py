"""This module declares the sources of episodes that the current policy did not sample."""

from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.parts import Needs, Part
from agentrl_jax.core.settings import FLAG, TEXT, Scope, Setting, setting
from agentrl_jax.parts.in_context import sampling_conflicts

_DATA = Setting(
  "",
  TEXT,
  "Each step trains on [stored episodes](offline.md) from these files or this run.",
  "offline.data",
  Scope.RL,
)


class Offline(Part):
  """This trains on stored episodes in place of rollouts."""

  section = "offline"
  data: str = _DATA.field(switch=True)
  eval: str = setting(
    "", TEXT, "Held-out pairs, on which each evaluation computes `loss.batch`.", strict=True
  )

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from sampling_conflicts("offline.data", parts)
    reward = parts.reward
    if parts.plan.histories or parts.plan.slices:
      yield "offline.data, histories.learner and relic.updates each replace rollouts. Choose one."
    if reward.terms or reward.group_terms or reward.weights or reward.self_ranking:
      yield "The rewards of offline.data are in its files. Unset the terms and weights of `reward`."
    if parts.rollout.oversample > 1:
      yield "offline.data samples nothing, so set filter.oversample to 1."
    if self.eval == self.data:
      yield "offline.eval must hold other pairs than offline.data. Split the file, or unset it."
    if self.eval and not parts.loss.batch:
      yield "offline.eval is scored by loss.batch. Choose method=dpo or orpo, or unset it."


class FromReference(Part):
  """This lets the reference model sample the episodes, so that learning does not change them."""

  on: bool = setting(
    False,
    FLAG,
    "The reference model samples the training episodes, and not the current policy.",
    "rollout.from_reference",
    switch=True,
  )
  data: str = _DATA.field(switch=False)

  @property
  def needs(self) -> Needs:
    """Stored episodes take the place of the sampled ones, so that nothing reads the reference."""
    return Needs(models=() if self.data else ("reference",))

  def conflicts(self, parts: Any) -> Iterator[str]:
    if parts.plan.slices:
      yield "relic.updates samples with the updated policy. Turn rollout.from_reference off."
