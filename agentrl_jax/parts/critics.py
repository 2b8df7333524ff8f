"""This module declares the critics that are models of their own, and the replay buffer."""

import functools
from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.copies import CRITIC, ModelCopy, twin_names
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Needs, Part, Slot
from agentrl_jax.core.settings import (
  FLAG,
  FRACTION,
  NON_NEGATIVE,
  NUMBER,
  PART,
  POSITIVE_FRACTION,
  Setting,
  integer,
  setting,
)
from agentrl_jax.envs.mixture import members_of
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.parts import filters
from agentrl_jax.parts.estimators import Estimator, Immediate
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.parts.rollout import REPLAY_CAPACITY, REPLAYED_GROUPS
from agentrl_jax.rollout.buffer import ReplayBuffer

CRITICS = Slot(
  "none",
  PART,
  "An [off-policy critic](critics.md), which turns a step's groups into those to train on.",
  "critic.name",
  takes=("groups", "step"),
  parts={"none": None},
)
_MASKS = filters.MaskTruncated, filters.MaskVoid, filters.SomeContexts, filters.MaskOwnResults
_LEARNING_RATE = Setting(
  None,
  NON_NEGATIVE,
  "The critic's constant rate. Unset, it is `optimizer.learning_rate`.",
  "critic.learning_rate",
  derive=lambda values: (
    values["optimizer.learning_rate"]
    if values["critic.separate"] or values["critic.name"] != "none"
    else None
  ),
)


class SeparateCritic(Part):
  """This hook gives PPO a critic that shares no weights with the policy."""

  on: bool = setting(
    False,
    FLAG,
    "The value loss trains [a model of its own](critics.md), and not the policy's value head.",
    "critic.separate",
    switch=True,
  )
  learning_rate: float = _LEARNING_RATE.field()
  function = "critics.separate:train_critic"
  needs = Needs(copies=(ModelCopy(CRITIC),))

  def conflicts(self, parts: Any) -> Iterator[str]:
    if not parts.loss.critic:
      yield "critic.separate needs a value loss. Choose method=ppo, or unset it."
    elif parts.loss.critic.value_detach:
      yield "A separate critic has a trunk of its own to train. Turn loss.value_detach off."
    if parts.plan.slices:
      yield "relic.updates reads the policy's value head at each cut. Turn critic.separate off."

  def build(self, resources: LoopResources) -> Any:
    return lambda *inputs: self.load()(self.learning_rate, *inputs)


class OffPolicy(Part):
  """These settings are of twin critics that learn each turn's Q and V by temporal differences."""

  section = "critic"
  count: int = setting(2, integer(1, 8), "The critics, each of which has a slow copy.")
  gamma: float = setting(0.95, FRACTION, "The critics' discount for each turn.")
  slow_rate: float = setting(0.1, POSITIVE_FRACTION, "How far a slow copy moves after an update.")
  learning_rate: float = _LEARNING_RATE.field()
  updates: int = setting(4, integer(1), "Each critic's updates in a step.")
  batch_size: int = setting(32, integer(1), "The episodes in one of those updates.")
  warmup: int = setting(4, integer(0), "Only the critics learn in so many first steps.")

  @property
  def needs(self) -> Needs:
    """Each critic is a copy of the policy, and has a slow copy of its own."""
    pairs = twin_names(self.count)
    twins = ((ModelCopy(name), ModelCopy(slow, name, self.slow_rate)) for name, slow in pairs)
    return Needs(copies=tuple(each for twin in twins for each in twin))

  def conflicts(self, parts: Any) -> Iterator[str]:
    if parts.prm or parts.loss.critic or parts.loss.batch:
      yield (
        "critic.name replaces a step's episodes by single actions, which prm.name, loss.value_coef "
        "and loss.batch cannot learn from. Choose one."
      )
    if any(isinstance(each, _MASKS) for each in parts.filters):
      yield (
        "critic.name samples new actions, which filter.truncated, filter.void, filter.contexts and "
        "filter.own_results would not mask. Turn those off."
      )

  def own_hooks(self, resources: LoopResources) -> list[Any]:
    from agentrl_jax.learner.hooks import wait

    return [functools.partial(wait, resources.starts.critic + self.warmup)]

  def _stage(self, resources: LoopResources, *more: Any) -> Any:
    from agentrl_jax.critics.temporal_difference import TwinCritics

    if roles_of(resources.env):
      raise InputError("critic.name is for one agent, and this environment has roles. Unset it.")
    members = members_of(resources.env).values()
    if len({tuple(x.stop_strings) for x in members}) > 1 or any(
      x.supports("turn_limits") or x.runs_agent(x.tasks("train")[0]) for x in members
    ):
      raise InputError(
        "critic.name samples actions without the environment, so all turns must end alike. That "
        "rules out agents, `turn_limits`, and a mixture whose members have different stop strings."
      )
    warmup = resources.starts.critic + self.warmup
    critics = TwinCritics(self.count, self.gamma, self.learning_rate, self.updates, self.batch_size)
    return self.load()(critics, warmup, resources.rollout.budgets.max_policy_tokens, *more)


@CRITICS.register("archer")
class Archer(OffPolicy):
  """The policy learns from a new action in each logged state, which the critics pay."""

  function = "critics.off_policy:Archer"

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if isinstance(parts.estimator, Estimator) and not isinstance(parts.estimator, Immediate):
      yield "critic.name=archer pays each turn its advantage. Set advantage.name=immediate."
    if getattr(parts.loss.objective, "is_supervised", False):
      yield "critic.name=archer needs a policy gradient. Set loss.objective=clip."

  def build(self, resources: LoopResources) -> Any:
    return self._stage(resources)


@CRITICS.register("digi_q")
class DigiQ(OffPolicy):
  """The policy imitates the action that the critics rank first in each logged state."""

  actions: int = setting(16, integer(1), "The actions that are ranked, with the logged one.")
  threshold: float = setting(0.05, NUMBER, "The best is imitated if its advantage is above this.")
  function = "critics.off_policy:DigiQ"

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if not getattr(parts.loss.objective, "is_supervised", False):
      yield "critic.name=digi_q picks actions to imitate. Set loss.objective=likelihood."

  def build(self, resources: LoopResources) -> Any:
    return self._stage(resources, self.actions, self.threshold)


class Buffer(Part):
  """This adds groups of earlier steps to each step's own."""

  groups: int = REPLAYED_GROUPS.field(switch=True)
  capacity: int = REPLAY_CAPACITY.field()

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.groups * parts.rollout.group_size > self.capacity:
      yield "replay.groups has more episodes than replay.capacity. Lower it, or raise that."
    if parts.prm or parts.plan.slices or parts.plan.stepwise:
      yield "replay.groups cannot be used with prm.name, relic.updates or branching.every_turn."
    if (
      parts.plan.rounds
      or parts.plan.closed_book
      or any(isinstance(x, filters.GuidedSuccesses) for x in parts.filters)
    ):
      yield "replay.groups cannot be used with filter.rounds, filter.guided or a closed book."

  def build(self, resources: LoopResources) -> Any:
    return ReplayBuffer(self.groups, self.capacity)
