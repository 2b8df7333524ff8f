"""This module holds the root of the tree of parts, from which all config keys can be reached."""

import dataclasses
from collections.abc import Callable
from typing import Any

from agentrl_jax.core.parts import Part, in_order, nested
from agentrl_jax.core.settings import Scope, integer, setting
from agentrl_jax.envs import Environment
from agentrl_jax.parts.cold_start import ColdStart
from agentrl_jax.parts.environment import EnvironmentParts
from agentrl_jax.parts.estimators import ESTIMATORS
from agentrl_jax.parts.filters import FILTERS
from agentrl_jax.parts.hooks import HOOKS
from agentrl_jax.parts.learner import Learner
from agentrl_jax.parts.losses import Loss
from agentrl_jax.parts.model import Mesh, Model
from agentrl_jax.parts.monitoring import Checkpointing, Evaluation, Logging
from agentrl_jax.parts.planning import RolloutPlan
from agentrl_jax.parts.prms import PRMS, Prm
from agentrl_jax.parts.refinements import REFINEMENTS
from agentrl_jax.parts.rewards import Replay, Reward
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
  model: Model = nested(Model)
  env: EnvironmentParts = nested(EnvironmentParts)
  rollout: Rollout = nested(Rollout)
  cold_start: ColdStart = nested(ColdStart)

  # A method is a choice of these. They are in the order in which a step uses them.
  plan: RolloutPlan = nested(RolloutPlan, scope=_METHOD)
  replay: Replay | None = nested(Replay, scope=_METHOD)
  reward: Reward = nested(Reward, scope=_METHOD)
  filters: tuple[Part, ...] = in_order(*FILTERS, scope=_METHOD)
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

  @property
  def last_step(self) -> int:
    """This is the step at which every schedule ends."""
    return self.learner.optimizer.decay_steps or max(self.steps, 1)

  @property
  def needs_reference(self) -> bool:
    """This says whether any part reads the policy's weights from before RL."""
    return any("reference" in part.needs.models for _, part in self.chosen)

  @property
  def learns_prm(self) -> bool:
    """This says whether the run trains a copy of the policy as its PRM."""
    return bool(self.prm and self.prm.learning)

  def build_environment(self, resolve: Callable[[str], str] | None = None) -> Environment[Any]:
    """This builds the environment, with its tools and its data.

    `resolve` matches a call syntax with a policy that is not the config's model.
    """
    resolve = resolve or self.model.call_syntax
    return self.env.build(self.rollout.max_turns, self.rollout.call_seconds, resolve)
