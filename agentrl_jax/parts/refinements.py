"""This module declares the refinements, which rescale or mask any estimator's advantages."""

from collections.abc import Iterator
from typing import Any, ClassVar

from agentrl_jax.core.parts import Part, Slot
from agentrl_jax.core.settings import (
  NON_NEGATIVE,
  PART,
  POSITIVE,
  POSITIVE_FRACTION,
  Setting,
  integer,
  setting,
)

COVARIANCE_RULES = Slot(
  "none",
  PART,
  "A rule for tokens whose advantage and log-probability covary: Clip-Cov or KL-Cov.",
  "loss.cov",
  takes=("experience", "estimate", "step"),
  parts={"none": None},
)
_COV_SHARE = Setting(
  2e-4, POSITIVE_FRACTION, "The share of a batch's tokens that it takes.", "loss.cov_share"
)


class Refinement(Part):
  """A refinement's `function` takes the fields, an `Experience`, its estimate and the `Step`."""

  section = "loss"
  reads_advantages: ClassVar[bool] = True


class ScaleByEntropy(Refinement):
  """This scales each advantage by its token's entropy (AEPO)."""

  weight: float = setting(
    0.0,
    NON_NEGATIVE,
    "Each advantage is scaled by 1 + this x its token's z-scored entropy.",
    "advantage.entropy_weight",
    switch=True,
  )
  function = "algos.refinements:scale_by_entropy"


class DropSmall(Refinement):
  """This leaves out the episodes whose advantages are all small (LOOP)."""

  min_advantage: float = setting(
    0.0, NON_NEGATIVE, "An episode with no advantage of this size is left out.", switch=True
  )
  function = "algos.refinements:drop_small"


class TopEntropyTurns(Refinement):
  """This trains only on the turns with the highest mean entropy (DART)."""

  entropy_turns: float = setting(
    1.0, POSITIVE_FRACTION, "The share of turns to train on, by highest entropy.", switch=True
  )
  function = "algos.refinements:top_entropy_turns"
  reads_advantages = False


class TopEntropyTokens(Refinement):
  """This trains only on the tokens with the highest entropy."""

  entropy_tokens: float = setting(
    1.0, POSITIVE_FRACTION, "The share of tokens to train on, by highest entropy.", switch=True
  )
  function = "algos.refinements:top_entropy_tokens"
  reads_advantages = False

  def conflicts(self, parts: Any) -> Iterator[str]:
    if parts.loss.critic:
      yield "loss.entropy_tokens leaves the critic untrained on most tokens. Use entropy_turns."


class TokenBudget(Refinement):
  """This trains on a fixed number of each step's tokens (C3PO)."""

  token_budget: int = setting(
    0, integer(0), "A step trains on at most so many tokens. 0 is all.", switch=True
  )
  function = "algos.refinements:within_budget"
  reads_advantages = False


@COVARIANCE_RULES.register("clip")
class ClipCov(Refinement):
  """This zeroes the advantages of some tokens whose covariance lies in a band."""

  share: float = _COV_SHARE.field()
  cov_low: float = setting(1.0, NON_NEGATIVE, "The lower end of the band of covariances.")
  cov_high: float = setting(5.0, POSITIVE, "The upper end of that band.")
  function = "algos.refinements:clip_cov"

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.cov_low >= self.cov_high:
      yield "loss.cov_low must be below loss.cov_high."


@COVARIANCE_RULES.register("kl")
class KlCov(Refinement):
  """This penalises the log-ratio of the tokens with the largest covariance."""

  share: float = _COV_SHARE.field()
  cov_coef: float = setting(1.0, NON_NEGATIVE, "The weight of KL-Cov's penalty.")
  function = "algos.refinements:kl_cov"

  def conflicts(self, parts: Any) -> Iterator[str]:
    if parts.learner.epochs * parts.learner.minibatches == 1:
      yield "loss.cov=kl does nothing in a batch's first update. Raise learner.minibatches."


REFINEMENTS = (
  ScaleByEntropy,
  DropSmall,
  TopEntropyTurns,
  TopEntropyTokens,
  TokenBudget,
  COVARIANCE_RULES,
)
