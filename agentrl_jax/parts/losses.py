"""This module declares the policy's loss: its objective, its aggregation and its further terms."""

import functools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from agentrl_jax.core.errors import InputError, describe
from agentrl_jax.core.parts import Needs, Part, Slot, nested
from agentrl_jax.core.settings import (
  FLAG,
  FRACTION,
  NON_NEGATIVE,
  PART,
  POSITIVE,
  Rule,
  Setting,
  one_of,
  setting,
)
from agentrl_jax.parts.estimators import NoAdvantage

OBJECTIVES = Slot("clip", PART, "The loss of each token.", "loss.objective", takes=("inputs",))
AGGREGATIONS = Slot(
  "token-mean",
  PART,
  "The weights that sum the tokens' losses.",
  "loss.aggregation",
  takes=("mask", "turn"),
).with_functions(
  "algos.aggregation",
  *("token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "constant", "turn-mean"),
)
BATCH_LOSSES = Slot(
  "none",
  PART,
  "A further [loss that compares episodes](offline.md#a-loss-of-your-own), such as a pair's.",
  "loss.batch",
  takes=("inputs",),
  parts={"none": None},
)
CLIP_LOW = Setting(0.2, FRACTION, "The ratio is clipped below at 1 - this.", "loss.clip_low")
CLIP_HIGH = Setting(0.2, NON_NEGATIVE, "The ratio is clipped above at 1 + this.", "loss.clip_high")
_IMPORTANCE_CAP = Setting(
  2.0,
  Rule(float, "a number, 1 or more", lambda value: value >= 1),
  "Importance weights are truncated here, or masked above this.",
).when("loss.importance=truncate/mask", lambda values: values["loss.importance"] != "none")


class Objective(Part):
  """An objective's `function` is a class of `algos.losses`, which takes the part's fields."""

  def build(self, resources: Any) -> Any:
    return self.load()(**vars(self))


@OBJECTIVES.register("clip")
class Clip(Objective):
  """This is PPO's clipped surrogate."""

  low: float = CLIP_LOW.field()
  high: float = CLIP_HIGH.field()
  dual: float = setting(
    0.0,
    Rule(float, "0 or a number above 1", lambda value: value == 0 or value > 1),
    "A cap on the ratio where the advantage is negative. 0 is off.",
    "loss.dual_clip",
    strict=True,
  )
  function = "algos.losses:ClippedSurrogate"


@OBJECTIVES.register("unclipped")
class Unclipped(Objective):
  """This is the importance-weighted policy gradient, without clipping."""

  function = "algos.losses:Surrogate"


@OBJECTIVES.register("likelihood")
class Likelihood(Objective):
  """This is the supervised loss, -log p of each action's tokens, which reads no advantage."""

  function = "algos.losses:negative_log_likelihood"
  is_supervised = True

  def build(self, resources: Any) -> Any:
    return self.load()


class LogitObjective(Objective):
  """A logit objective's `function` is a class of `algos.logit_losses`. It reads no advantage."""

  is_supervised = True

  def conflicts(self, parts: Any) -> Iterator[str]:
    if parts.rollout.top_k or parts.rollout.top_p < 1:
      yield "This loss.objective reads all logits, so unset rollout.top_k and rollout.top_p."
    if not isinstance(parts.estimator, NoAdvantage) or parts.prm:
      yield "This loss.objective reads no advantage. Set advantage.name=none, and prm.name=none."
    if any(getattr(hook, "adds_advantages", False) for hook in parts.hooks):
      yield "This loss.objective reads no advantage, so distill.weight would do nothing. Unset it."


class BatchLoss(Objective):
  """A batch loss's `function` is a class of `algos.batch_losses`, which takes the part's fields."""


def truncation_conflicts(key: str, parts: Any) -> Iterator[str]:
  """This refuses truncated sampling for a part that takes the KL between two models."""
  if parts.rollout.top_k or parts.rollout.top_p < 1:
    yield (
      f"{key} cannot be used with rollout.top_k or rollout.top_p: the KL between distributions "
      "truncated to different tokens is infinite."
    )


class KlPenalty(Part):
  """This term penalises the KL from the reference, which is the policy before RL."""

  section = "loss"
  kl_coef: float = setting(
    0.0, NON_NEGATIVE, "The weight of the KL from the policy before RL.", switch=True
  )
  kl_estimator: str = setting(
    "k3", one_of("k1", "k2", "k3"), "Schulman's KL estimator. k1 has no expected gradient."
  )
  needs = Needs(models=("reference",))

  def conflicts(self, parts: Any) -> Iterator[str]:
    return truncation_conflicts("loss.kl_coef", parts)


class ValueLoss(Part):
  """This term trains the policy's value head as a critic."""

  section = "loss"
  value_coef: float = setting(
    0.0, NON_NEGATIVE, "The weight of the value loss. 0 trains no critic.", switch=True
  )
  value_clip: float = setting(0.5, POSITIVE, "How far a value may move in one step.")
  value_detach: bool = setting(
    False, FLAG, "The value loss trains only the head, and not the trunk.", strict=True
  )


class Loss(Part):
  """The loss is the weighted objective, plus any KL, entropy, value and batch terms."""

  section = "loss"
  objective: Part = OBJECTIVES.field()
  aggregation: Part = AGGREGATIONS.field()
  kl: KlPenalty | None = nested(KlPenalty)
  entropy_coef: float = setting(0.0, NON_NEGATIVE, "The weight of the entropy bonus.")
  critic: ValueLoss | None = nested(ValueLoss)
  importance: str = setting(
    None,
    one_of("none", "truncate", "mask"),
    "Importance weights for stale tokens. Unset, it is `truncate` if any can be, or else `none`.",
    derive=lambda values: (
      "truncate" if values["rollout.staleness"] or values["rollout.partial_tasks"] else "none"
    ),
  )
  importance_cap: float = _IMPORTANCE_CAP.field()
  batch: Part | None = BATCH_LOSSES.field()

  @property
  def needs(self) -> Needs:
    """The user's own batch loss is given the reference model's log-probabilities."""
    is_own = self.batch and not isinstance(self.batch, BatchLoss)
    return Needs(models=("reference",) if is_own else ())

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.batch and (parts.rollout.top_k or parts.rollout.top_p < 1):
      yield (
        "loss.batch cannot be used with rollout.top_k or rollout.top_p, under which another "
        "model's tokens may have no probability."
      )

  def build(self, resources: Any) -> Any:
    """This returns the learner's `Loss`."""
    from agentrl_jax.learner import gradients

    terms = {k: v for term in (self.kl, self.critic) if term for k, v in vars(term).items()}
    objective = self.objective.build(resources)
    return gradients.Loss(
      objective if isinstance(self.objective, LogitObjective) else _checked_objective(objective),
      entropy_coef=self.entropy_coef or None,
      importance=self.importance,
      importance_cap=self.importance_cap,
      batch=_checked_batch_loss(self.batch.build(resources)) if self.batch else None,
      **terms,
    )

  def build_aggregation(self, resources: Any) -> Any:
    """This returns the aggregation, once it has weighted a small batch with an empty episode."""
    aggregation, mask = self.aggregation.build(resources), np.tri(3, 4, -1, dtype=bool)
    weights = np.asarray(aggregation(mask, np.zeros(mask.shape, np.int32)))
    if weights.shape != mask.shape or not np.isfinite(weights).all() or weights[~mask].any():
      raise InputError(
        "loss.aggregation must give a finite weight for each token, and 0 where the mask is false. "
        f"For the mask {mask.astype(int).tolist()} it gave {weights.tolist()}."
      )
    return aggregation


def _checked_objective(objective: Any) -> Any:
  import jax

  from agentrl_jax.algos import ObjectiveInputs

  mask, numbers = (jax.ShapeDtypeStruct((4, 8), kind) for kind in (bool, "float32"))
  inputs: Any = mask, numbers, numbers, numbers
  inputs += (numbers.update(dtype="int32"),) * getattr(objective, "reads_turns", False)
  try:
    result = jax.eval_shape(lambda inputs: objective(inputs), ObjectiveInputs(*inputs))
  except Exception as error:
    raise InputError(
      f"loss.objective is compiled, so write it with jax.numpy. It failed with {describe(error)}"
    ) from error
  if (shape := getattr(result, "shape", None)) not in (mask.shape, (mask.shape[0], 1)):
    raise InputError(
      f"loss.objective must give a loss for each token, but for arrays of {mask.shape} it gave "
      f"{shape}. Leave the sum to loss.aggregation."
    )
  return _hashable(objective)


def _checked_batch_loss(loss: Any) -> Any:
  import jax

  from agentrl_jax.algos.batch_losses import BatchInputs, loss_and_metrics

  kinds = ((4, 8), bool), ((4, 8), "float32"), ((4, 8), "float32"), ((4,), "float32")
  inputs = BatchInputs(*(jax.ShapeDtypeStruct(*each) for each in (*kinds, ((4,), "int32"))))
  try:
    value, metrics = jax.eval_shape(functools.partial(loss_and_metrics, loss), inputs)
    shapes = [value.shape, *(metrics[name].shape for name in metrics)]
  except Exception as error:
    raise InputError(
      "loss.batch is compiled, so write it with jax.numpy, and return a number or a number and a "
      f"dict of metrics. It failed with {describe(error)}"
    ) from error
  if any(shapes):
    raise InputError(
      f"loss.batch and each of its metrics must be one number, not of the shape {max(shapes)}. "
      "`inputs.mean_over_pairs` averages over pairs."
    )
  return _hashable(loss)


def _hashable(function: Any) -> Any:
  """JAX hashes it as a static argument, and a dataclass that is not frozen has no hash."""
  if isinstance(function, Hashable):
    return function
  wrapped: Any = functools.partial(function)
  wrapped.reads_turns = getattr(function, "reads_turns", False)
  return wrapped
