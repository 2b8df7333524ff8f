"""This module declares the optimizer and the schedule of its learning rate."""

import logging
from collections.abc import Callable
from typing import Any

from agentrl_jax.core.parts import Chooser, Factory, Part, Slot
from agentrl_jax.core.settings import DECAY, NON_NEGATIVE, PART, Scope, integer, setting

Schedule = Callable[[int], Any]  # It gives the learning rate after so many steps.

_log = logging.getLogger(__name__)


def with_warmup(schedule: Schedule, steps: int) -> Schedule:
  """This returns the schedule, scaled by a linear warm-up over its first `steps`."""
  return lambda step: schedule(step) * min(1, (step + 1) / max(steps, 1))


def _own_optimizer(chooser: Chooser, slot: Slot, key: str, target: Any) -> Part:
  return Factory(key, target, chooser.options_for("optimizer", target, skip=1))


OPTIMIZERS = Slot(
  "adamw",
  PART,
  "`adamw`, `muon`, or any [Optax optimizer](own_method.md#optimizers), such as `optax:lion`.",
  "optimizer.name",
  own=_own_optimizer,
)
SCHEDULES = Slot(
  "constant",
  PART,
  "The learning rate's decay, or an Optax schedule that gives the rate itself for each step.",
  "optimizer.schedule",
  Scope.RL,
  takes=("step",),
)


@OPTIMIZERS.register("adamw")
class AdamW(Part):
  """This is Adam with decoupled weight decay."""

  section = "optimizer"
  b1: float = setting(0.9, DECAY, "Adam's first-moment decay.")
  b2: float = setting(0.99, DECAY, "Adam's second-moment decay.")
  weight_decay: float = setting(
    0.0, NON_NEGATIVE, "AdamW's weight decay, except on norms and biases."
  )


@OPTIMIZERS.register("muon")
class Muon(AdamW):
  """The layers' matrices follow their orthogonalised momentum, and the other weights AdamW."""

  def build(self, resources: Any) -> Any:
    from agentrl_jax.learner.optimizer import Muon

    return Muon(**vars(self))


@SCHEDULES.register("constant")
class Constant(Part):
  """The learning rate stays at its peak."""

  section = "optimizer"
  learning_rate: float = setting(5e-4, NON_NEGATIVE, "The peak learning rate in RL.")

  def until(self, optax: Any, end: int) -> Schedule:
    """This returns the Optax schedule, for a run whose schedules end at the step `end`."""
    return optax.constant_schedule(self.learning_rate)


@SCHEDULES.register("linear")
class Linear(Constant):
  """The learning rate falls to 0 along a line."""

  def until(self, optax: Any, end: int) -> Schedule:
    return optax.linear_schedule(self.learning_rate, 0, end)


@SCHEDULES.register("cosine")
class Cosine(Constant):
  """The learning rate falls to 0 along half a cosine."""

  def until(self, optax: Any, end: int) -> Schedule:
    return optax.cosine_decay_schedule(self.learning_rate, end)


class Optimizer(Part):
  """One optimizer serves the cold start, the policy and a learned PRM, each at its own rate."""

  section = "optimizer"
  name: Part = OPTIMIZERS.field()
  schedule: Part = SCHEDULES.field()
  warmup_steps: int = setting(0, integer(0), "RL steps of linear warm-up.", scope=Scope.RL)
  decay_steps: int = setting(
    0, integer(0), "The steps that every schedule lasts. 0 is the run or the phase.", scope=Scope.RL
  )
  max_grad_norm: float = setting(1.0, NON_NEGATIVE, "Gradients are clipped to this. 0 is off.")

  def build(self, resources: Any = None) -> Any:
    """This returns the learner's `Optimizer`."""
    from agentrl_jax.learner import optimizer

    if type(self.name) is AdamW:
      return optimizer.Optimizer(**vars(self.name), max_grad_norm=self.max_grad_norm)
    custom = self.name.build(resources)
    return optimizer.Optimizer(max_grad_norm=self.max_grad_norm, custom=custom)

  def learning_rates(self, resources: Any, end: int) -> Schedule:
    """This returns RL's learning rate as a function of the steps that have been made."""
    import optax

    if isinstance(getattr(self.name, "target", None), optax.GradientTransformation):
      _log.warning(
        "optimizer.name has its own learning rate, so the config's rates and schedules "
        "have no effect. For those, give a function of the rate, such as optax.adam."
      )
    own = self.schedule
    schedule = own.until(optax, end) if isinstance(own, Constant) else own.build(resources)
    return with_warmup(schedule, self.warmup_steps)
