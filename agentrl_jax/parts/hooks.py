"""This module declares the update hooks, which change a step's losses just before its update."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Needs, Part, Slot
from agentrl_jax.core.settings import (
  FLAG,
  FRACTION,
  NON_NEGATIVE,
  PART,
  POSITIVE,
  POSITIVE_FRACTION,
  TEXT,
  integer,
  setting,
)
from agentrl_jax.parts.cold_start import DEMONSTRATIONS
from agentrl_jax.parts.critics import SeparateCritic
from agentrl_jax.parts.losses import CLIP_HIGH, CLIP_LOW, truncation_conflicts
from agentrl_jax.parts.optimizer import Muon
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.parts.rollout import REPLAY_CAPACITY

IMITATION = Slot(
  "none",
  PART,
  "Demonstrations during RL, as further updates (`sasr`) or in the same loss (`amft`).",
  "imitation.name",
  takes=("plan", "params", "step"),
  parts={"none": None},
)


class Distillation(Part):
  """This adds log teacher - log policy to each token's advantage (on-policy distillation)."""

  section = "distill"
  weight: float = setting(
    0.0, NON_NEGATIVE, "The weight of log teacher - log policy in each advantage.", switch=True
  )
  teacher: str = setting(
    "", TEXT, "A run, or a Hugging Face model, with the policy's tokenizer.", strict=True
  )
  function = "learner.hooks:distill"
  adds_advantages = True

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from truncation_conflicts("distill.weight", parts)
    if not self.teacher:
      yield "Distillation needs distill.teacher: a run directory, or a Hugging Face model."

  def build(self, resources: LoopResources) -> Any:
    try:
      scorer, params = resources.load_model(self.teacher)
    except InputError as error:
      raise InputError(f"distill.teacher: {error}") from error
    return functools.partial(self.load(), functools.partial(scorer.logprobs, params), self.weight)


class AdaptiveKl(Part):
  """This moves the KL penalty's coefficient so that the KL approaches a target."""

  section = "loss"
  kl_target: float = setting(
    0.0, NON_NEGATIVE, "`loss.kl_coef` adapts toward this KL. 0 keeps it fixed.", switch=True
  )
  kl_horizon: int = setting(
    10_000, integer(1), "The episodes in which that coefficient moves by a fifth."
  )
  function = "learner.hooks:adapt_kl"

  def conflicts(self, parts: Any) -> Iterator[str]:
    if not parts.loss.kl:
      yield "loss.kl_target adapts loss.kl_coef by multiplying it. Give that a first value above 0."


class SelfImitation(Part):
  """This adds a clipped loss on recent episodes that beat the usual reward (SPEAR)."""

  section = "replay"
  self_imitation: float = setting(
    0.0, NON_NEGATIVE, "The final weight of a loss on recent, better episodes.", switch=True
  )
  warmup: float = setting(
    0.5, POSITIVE_FRACTION, "The share of the run over which that weight rises."
  )
  max_age: int = setting(5, integer(1), "The steps for which self-imitation keeps an episode.")
  capacity: int = REPLAY_CAPACITY.field()
  low: float = CLIP_LOW.field()
  high: float = CLIP_HIGH.field()
  function = "learner.self_imitation:SelfImitation"

  def build(self, resources: LoopResources) -> Any:
    from agentrl_jax.algos.losses import ClippedSurrogate
    from agentrl_jax.learner.gradients import Loss

    loss = Loss(ClippedSurrogate(self.low, self.high))
    learner = dataclasses.replace(resources.learner, loss=loss, minibatches=1)
    return self.load()(learner, self.self_imitation, self.warmup, self.max_age, self.capacity)


class Imitation(Part):
  """An imitation hook's `function` is a class that takes demonstrations, and then the fields."""

  section = "imitation"
  data: str = DEMONSTRATIONS.field()

  @property
  def needs(self) -> Needs:
    """The oracle demonstrates, unless the cold start has a file of demonstrations."""
    return Needs(environment=() if self.data else ("oracle",), otherwise="give cold_start.data")

  def build(self, resources: LoopResources) -> Any:
    _, *settings = vars(self).values()
    return self.load()(*resources.imitation(), *settings)


@IMITATION.register("sasr")
class Sasr(Imitation):
  """This follows the RL update with supervised ones, while their gradient is large (SASR)."""

  gamma: float = setting(1.0, POSITIVE, "A higher value makes supervised updates rarer.")
  function = "learner.imitation:Sasr"


@IMITATION.register("amft")
class Amft(Imitation):
  """This mixes a supervised loss into the RL loss, with a share that it learns (AMFT)."""

  weight: float = setting(0.8, FRACTION, "The supervised loss's share at the start.")
  meta_rate: float = setting(1e-4, NON_NEGATIVE, "How fast that share follows the meta-gradient.")
  entropy_rate: float = setting(
    5e-4, NON_NEGATIVE, "How fast it rises while the entropy is below that of the first step."
  )
  function = "learner.imitation:Amft"

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.meta_rate and parts.rollout.tasks < 2:
      yield "rollout.tasks must be 2 or more: AMFT checks half of a batch against the other half."


class RouterLosses(Part):
  """This adds T2MIR's two losses on the router of `model.task_experts`."""

  section = "router"
  balance: float = setting(
    0.0, NON_NEGATIVE, "The weight of a loss that evens the first mixture's load.", switch=True
  )
  contrast: float = setting(
    0.0, NON_NEGATIVE, "The weight of a loss that routes a task alike in the second.", switch=True
  )
  slow_rate: float = setting(
    0.005, POSITIVE_FRACTION, "How far that loss's slow copy moves to the router in a step."
  )
  function = "learner.router_losses:RouterLosses"

  @property
  def needs(self) -> Needs:
    """The contrastive loss pairs the episodes of a task."""
    return Needs(group_size=2 if self.contrast else 1)

  def conflicts(self, parts: Any) -> Iterator[str]:
    if not getattr(parts.model.scratch, "task_experts", 0):
      yield (
        "router.balance and router.contrast, which method=t2mir sets, train the mixtures of a "
        "policy from scratch. Set model.task_experts, such as 12."
      )
    if parts.learner.epochs * parts.learner.minibatches > 1:
      yield "The router's losses cover a whole batch. Set learner.epochs and minibatches to 1."

  def build(self, resources: LoopResources) -> Any:
    return self.load()(**vars(self))


class CriticWarmup(Part):
  """This trains only the value head in the first steps."""

  section = "loss"
  value_warmup: int = setting(
    0, integer(0), "Only the value head learns in so many first steps.", switch=True
  )
  function = "learner.hooks:warm_up_critic"

  def conflicts(self, parts: Any) -> Iterator[str]:
    if not parts.loss.critic:
      yield "loss.value_warmup needs a critic. Choose method=ppo, or unset it."


class ThoughtEntropy(Part):
  """This adds a bonus for the entropy of an episode's thoughts to its advantages (FunRL)."""

  weight: float = setting(
    0.0,
    NON_NEGATIVE,
    "Each advantage A gains this times its thoughts' mean entropy, up to |A| / 2.",
    "advantage.entropy_bonus",
    switch=True,
  )
  function = "learner.reweighting:add_thought_entropy"

  def build(self, resources: LoopResources) -> Any:
    return functools.partial(self.load(), resources.chat.pieces, self.weight)


class DurationWeights(Part):
  """This weights each episode by how long it took, which undoes collection by a clock."""

  on: bool = setting(
    False,
    FLAG,
    "An episode's advantages are scaled by the `seconds` in its `Feedback.info`, over their mean.",
    "advantage.by_duration",
    switch=True,
  )
  function = "learner.reweighting:weight_by_duration"
  needs = Needs(reports=("seconds",))

  def build(self, resources: LoopResources) -> Any:
    return self.load()


class QkClip(Part):
  """This shrinks the queries and keys of heads whose logits have grown too large (MuonClip)."""

  limit: float = setting(
    0.0,
    NON_NEGATIVE,
    "After a step, each head's largest attention logit is scaled down to this. 0 is off.",
    "optimizer.max_logit",
    switch=True,
  )
  function = "learner.qk_clip:clip_logits"

  def conflicts(self, parts: Any) -> Iterator[str]:
    if not isinstance(parts.learner.optimizer.name, Muon):
      yield "optimizer.max_logit is part of MuonClip. Set optimizer.name=muon too."
    if parts.model.lora:
      yield "optimizer.max_logit changes weights that LoRA freezes. Set it or lora.rank to 0."

  def build(self, resources: LoopResources) -> Any:
    a = resources.learner.decoder.architecture
    if a.query_key_norms or a.gated_attention or len(set(a.kinds)) > 1:
      raise InputError(
        "optimizer.max_logit needs layers of one kind, without norms on queries and keys, which "
        "would cancel it. Set it to 0 for this model."
      )
    return super().build(resources)


HOOKS = (
  *(ThoughtEntropy, DurationWeights, QkClip),
  *(Distillation, AdaptiveKl, SelfImitation, IMITATION, RouterLosses),
  *(SeparateCritic, CriticWarmup),
)
