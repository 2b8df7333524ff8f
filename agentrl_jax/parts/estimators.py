"""This module declares the advantage estimators that several methods use.

An estimator's formula is a function in `algos`. One that a single paper uses is declared beside
that paper's recipe, in `methods/estimators.py`.
"""

import functools
from collections.abc import Iterator
from typing import Any, ClassVar

from agentrl_jax.core.parts import Needs, Part, Slot
from agentrl_jax.core.settings import FLAG, FRACTION, PART, Setting, setting

ESTIMATORS = Slot("grpo", PART, "The advantage estimator.", "advantage.name", takes=("experience",))
GAMMA = Setting(
  1.0,
  FRACTION,
  "The discount for each token, or each turn in `turn_gae`, `vl_dac`, `gigpo` and `by_turn`.",
  "advantage.gamma",
)
BY_TURN = Setting(
  False,
  FLAG,
  "A group's statistics count an episode once for each of its turns.",
  "advantage.turn_rows",
  strict=True,
)


class Estimator(Part):
  """An estimator's `function` takes an `Experience`, and the part's fields as keywords."""

  trains_critic: ClassVar[bool] = False
  has_baseline: ClassVar[bool] = True  # It is unchanged if a constant is added to every reward.

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.trains_critic and not parts.loss.critic:
      yield "loss.value_coef must be above 0 with this advantage.name, or its critic never learns."
    if parts.loss.critic and not self.trains_critic:
      yield "loss.value_coef must be 0 with this advantage.name, which trains no critic."

  def build(self, resources: Any) -> Any:
    return functools.partial(self.load(), **vars(self))


class GroupEstimator(Estimator):
  """A group estimator compares the episodes of one task with each other."""

  needs = Needs(group_size=2)


@ESTIMATORS.register("grpo")
class Grpo(GroupEstimator):
  """The advantage is the return's z-score within its group."""

  by_turn: bool = BY_TURN.field()
  function = "algos.advantages:grpo"


@ESTIMATORS.register("dr_grpo")
class DrGrpo(GroupEstimator):
  """The advantage is the return minus its group's mean."""

  function = "algos.advantages:dr_grpo"


@ESTIMATORS.register("rloo")
class Rloo(GroupEstimator):
  """The advantage is the return minus the mean of the group's other returns."""

  function = "algos.advantages:rloo"


@ESTIMATORS.register("reinforce_pp_baseline")
class ReinforcePlusPlusBaseline(GroupEstimator):
  """The advantage is the return minus its group's mean, whitened over the batch."""

  function = "algos.advantages:reinforce_pp_baseline"


@ESTIMATORS.register("reinforce")
class Reinforce(Estimator):
  """The advantage is the return itself."""

  function = "algos.advantages:reinforce"
  has_baseline = False


@ESTIMATORS.register("immediate")
class Immediate(Estimator):
  """A turn's advantage is its own reward, which an off-policy critic may have paid."""

  function = "algos.advantages:immediate"
  has_baseline = False


@ESTIMATORS.register("reinforce_pp")
class ReinforcePlusPlus(Estimator):
  """The advantage is the discounted reward still to come, whitened over the batch."""

  gamma: float = GAMMA.field()
  function = "algos.advantages:reinforce_pp"


@ESTIMATORS.register("none")
class NoAdvantage(Estimator):
  """The advantage is 0, so that a teacher or a PRM gives the whole learning signal."""

  function = "algos.advantages:none"

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if parts.loss.batch or getattr(parts.loss.objective, "is_supervised", False):
      prm = parts.prm
      is_read = not prm or (parts.loss.batch and (prm.pays_first or prm.adds_advantages))
      if not is_read and prm.weight:
        yield "This loss reads nothing that prm.name gives. Unset it, or choose method=grpo."
      return
    if parts.memory or getattr(parts.prm, "adds_advantages", parts.prm):
      return
    if not any(getattr(hook, "adds_advantages", False) for hook in parts.hooks):
      yield "advantage.name=none learns nothing without distill.weight or a PRM's own credit."
    if any(getattr(each, "reads_advantages", False) for each in parts.refinements):
      yield (
        "loss.min_advantage, loss.cov and advantage.entropy_weight read the advantages before the "
        "teacher's are added, and advantage.name=none gives none. Unset them."
      )


@ESTIMATORS.register("gae")
class Gae(Estimator):
  """This is generalized advantage estimation over tokens, with the value head as its critic."""

  gamma: float = GAMMA.field()
  lam: float = setting(
    1.0, FRACTION, "GAE's lambda, by token or by turn like the discount.", "advantage.lam"
  )
  boundary_gamma: float = setting(
    1.0,
    FRACTION,
    "A further discount from one episode of a block to the next.",
    "advantage.boundary_gamma",
    strict=True,
  )
  function = "algos.critics:gae"
  trains_critic = True
