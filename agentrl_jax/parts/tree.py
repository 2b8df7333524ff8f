"""This module holds the root of the tree of parts, from which all config keys can be reached."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from agentrl_jax.core.copies import ModelCopy
from agentrl_jax.core.errors import naming
from agentrl_jax.core.parts import Part, in_order, nested
from agentrl_jax.core.settings import Scope, integer, setting
from agentrl_jax.envs import Environment, Mixture
from agentrl_jax.inference.remote.messages import call_syntax
from agentrl_jax.parts.cold_start import ColdStart
from agentrl_jax.parts.critics import CRITICS, Buffer, OffPolicy, SeparateCritic
from agentrl_jax.parts.environment import EnvironmentParts
from agentrl_jax.parts.estimators import ESTIMATORS, NoAdvantage
from agentrl_jax.parts.filters import FILTERS
from agentrl_jax.parts.hooks import HOOKS
from agentrl_jax.parts.learner import Learner
from agentrl_jax.parts.losses import Clip, Loss
from agentrl_jax.parts.memory import MEMORIES, Memory
from agentrl_jax.parts.mesh import Mesh
from agentrl_jax.parts.model import Model
from agentrl_jax.parts.monitoring import Checkpointing, Evaluation, Logging
from agentrl_jax.parts.phases import PHASES, Span, spans_of
from agentrl_jax.parts.planning import RolloutPlan
from agentrl_jax.parts.prms import PRMS, Prm
from agentrl_jax.parts.refinements import REFINEMENTS
from agentrl_jax.parts.rewards import Demonstrations, Replay, Reward
from agentrl_jax.parts.roles import Roles
from agentrl_jax.parts.rollout import Rollout

_METHOD = Scope.METHOD


class Parts(Part):
  """These are all the parts that a config chooses, with their settings. None has been built yet."""

  seed: int = setting(
    0, integer(0), "The seed of the weights, the task order and sampling.", "seed"
  )
  steps: int = setting(
    100, integer(0), "RL steps. Each samples one batch and learns from it.", "steps", resumable=True
  )
  stated_phases: Sequence[Mapping[str, Any]] = PHASES.field()
  model: Model = nested(Model)
  env: EnvironmentParts = nested(EnvironmentParts)
  rollout: Rollout = nested(Rollout)
  cold_start: ColdStart = nested(ColdStart)

  # A method is a choice of these. They are in the order in which a step uses them.
  plan: RolloutPlan = nested(RolloutPlan, scope=_METHOD)
  roles: Roles = nested(Roles, scope=_METHOD)
  replay: Replay | None = nested(Replay, scope=_METHOD)
  demonstrations: Demonstrations | None = nested(Demonstrations, scope=_METHOD)
  reward: Reward = nested(Reward, scope=_METHOD)
  memory: Memory | None = MEMORIES.field(scope=_METHOD)
  buffer: Buffer | None = nested(Buffer, scope=_METHOD)
  filters: tuple[Part, ...] = in_order(*FILTERS, scope=_METHOD)
  critic: Part | None = CRITICS.field(scope=_METHOD)
  prm: Prm | None = PRMS.field(scope=_METHOD)
  estimator: Part = ESTIMATORS.field(scope=_METHOD)
  refinements: tuple[Part, ...] = in_order(*REFINEMENTS, scope=_METHOD)
  hooks: tuple[Part, ...] = in_order(*HOOKS, scope=_METHOD)
  loss: Loss = nested(Loss, scope=_METHOD)

  learner: Learner = nested(Learner)
  mesh: Mesh = nested(Mesh)
  eval: Evaluation = nested(Evaluation)
  checkpoint: Checkpointing = nested(Checkpointing)
  log: Logging = nested(Logging)

  # This lists every part of the tree, each with the config choice that turned it on.
  chosen: tuple[tuple[str, Part], ...] = dataclasses.field(default=(), compare=False, repr=False)
  # These are the parts of the config's variants, each of which overrides some of its keys.
  members: Mapping[str, "Parts"] = dataclasses.field(default_factory=dict, repr=False)
  eval_sets: Mapping[str, "Parts"] = dataclasses.field(default_factory=dict, repr=False)
  phases: tuple["Parts", ...] = dataclasses.field(default=(), repr=False)

  @property
  def spans(self) -> list[Span]:
    """These are the steps of the config's own settings, and then those of each of its phases."""
    own = Span(0, 0 if self.phases else self.steps, range(self.steps))
    return [own, *spans_of(self.stated_phases, self.steps)]

  def schedule_steps(self, span: range) -> int:
    """This returns how many steps every schedule lasts, if it spans these."""
    return self.learner.optimizer.decay_steps or max(len(span), 1)

  @property
  def needs_reference(self) -> bool:
    """This says whether any part reads the reference model, by default the policy before RL."""
    return any("reference" in part.needs.models for _, part in self.chosen)

  @property
  def copies(self) -> list[ModelCopy]:
    """These are the further models that the parts ask for."""
    return list(dict.fromkeys(each for _, part in self.chosen for each in part.needs.copies))

  @property
  def has_separate_critic(self) -> bool:
    """This says whether the value loss trains a model of its own."""
    return any(isinstance(hook, SeparateCritic) for hook in self.hooks)

  @property
  def is_frozen(self) -> bool:
    """This says whether the run learns only in its memory, since no part trains the weights."""
    loss = self.loss
    others = self.hooks, self.prm, self.critic, self.copies, loss.batch, loss.kl, loss.entropy_coef
    is_idle = isinstance(self.estimator, NoAdvantage) and isinstance(loss.objective, Clip)
    return bool(self.memory) and is_idle and not any(others)

  def conflicts(self, parts: Any) -> Iterator[str]:
    if not self.rollout.endpoint:
      return
    plan = self.plan
    reads_weights = plan.starts or plan.branching or self.needs_reference or self.demonstrations
    if not self.is_frozen or reads_weights or self.learner.epochs * self.learner.minibatches > 1:
      yield (
        "A model at rollout.endpoint cannot be trained or scored. Choose method=case_memory, "
        "training_free_grpo or playbook, without parts of other methods."
      )
    if self.cold_start.steps or not self.model.scratch:
      yield "rollout.endpoint needs no local model. Set cold_start.steps=0, model.source=scratch."

  @property
  def has_any_prm(self) -> bool:
    """This says whether the config or one of its phases has a PRM."""
    return any(each.prm for each in (self, *self.phases))

  @property
  def learns_prm(self) -> bool:
    """This says whether the run trains a copy of the policy as its PRM."""
    return bool(self.prm and self.prm.learning)

  def has_prm_of(self, other: "Parts") -> bool:
    """This says whether both choose the same PRM, or none, whatever its settings."""
    ours, theirs = (getattr(each.prm, "kind", type(each.prm)) for each in (self, other))
    return ours is theirs

  def keeps_prm_of(self, last: "Parts", *, same_reference: bool) -> bool:
    """This says whether a phase keeps the last one's PRM. A reward model needs no reference."""
    return self.has_prm_of(last) and (same_reference or bool(self.prm and self.prm.is_reward_model))

  def has_method_of(self, other: "Parts") -> bool:
    """This says whether both have the same parts for a method to choose, with the same settings.

    The PRM's settings and a critic's learning rate do not count, since they follow the policy's.
    """
    names = ["plan", "roles", "replay", "demonstrations", "reward", "buffer", "filters", "critic"]
    names += ["estimator", "refinements", "hooks", "loss"]
    return self.has_prm_of(other) and all(_same(getattr(self, x), getattr(other, x)) for x in names)

  def has_tasks_of(self, other: "Parts") -> bool:
    """This says whether both have the same environment, apart from a mixture's weights."""
    ours, theirs = (
      {n: x.env for n, x in each.members.items()} or each.env for each in (self, other)
    )
    return ours == theirs

  def build_environment(
    self, resolve: Callable[[str], str] | None = None, built: list[Any] | None = None
  ) -> Environment[Any]:
    """This builds the environment, with its tools and its data.

    `resolve` matches a call syntax with a policy that is not the config's model. Calls that are
    given the same list as `built` build equal environments only once.
    """
    built, members = [] if built is None else built, {}
    if self.env.mixture:
      for name, member in self.members.items():
        with naming(f"mixture.members.{name}"):
          members[name] = member.build_environment(resolve, built)
      return Mixture(members, self.env.mixture.weights)
    limits = self.rollout.max_turns, self.rollout.call_seconds
    for key, env in built:
      if key == (self.env, limits):
        return env
    own = call_syntax if self.rollout.endpoint else self.model.call_syntax
    env = self.env.build(*limits, resolve or own)
    built.append(((self.env, limits), env))
    return env


def _same(ours: Any, theirs: Any) -> bool:
  if isinstance(ours, tuple):
    return len(ours) == len(theirs) and all(map(_same, ours, theirs))
  if type(ours) is type(theirs) and isinstance(ours, SeparateCritic | OffPolicy):
    ours = dataclasses.replace(ours, learning_rate=theirs.learning_rate)
  return bool(ours == theirs)
