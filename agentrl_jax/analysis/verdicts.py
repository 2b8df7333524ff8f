"""This module holds the one rule that decides each comparison, and from them a study's claim.

Gains have the shape [..., R], with one for each of R seeds.
"""

import bisect
import dataclasses
import enum
import functools
from collections.abc import Sequence

import numpy as np

ERROR_RATE = 0.05
POWER = 0.8
MIN_SEEDS = 5
MAX_SEEDS = 300  # The search for the seeds needed ends here.
_TRIALS = 2000
RULE = (
  "Arms are compared seed by seed. The bounds on the mean gain are Student's, each one-sided at "
  f"{ERROR_RATE} divided by the number of comparisons, and widened on the side to which the gains "
  "are skewed. In this order, the outcome is worse if the upper bound is below 0, no gain if it is "
  "below the margin, better if the lower bound is above 0, and otherwise unresolved. It is also "
  f"unresolved with fewer than {MIN_SEEDS} seeds, or if a run has no score. The rule cannot allow "
  "for a collapse that none of the seeds had."
)


class Outcome(enum.StrEnum):
  """An outcome says how the first arm of a comparison did against the second."""

  BETTER = "better"
  WORSE = "worse"
  NO_GAIN = "no gain"
  UNRESOLVED = "unresolved"


class Verdict(enum.StrEnum):
  """A verdict says whether the outcomes are those that a comparison or a whole claim stated."""

  SUPPORTED = "supported"
  NOT_SUPPORTED = "not supported"
  INCONCLUSIVE = "inconclusive"


@dataclasses.dataclass(frozen=True)
class Rule:
  """A rule turns one comparison's gains into bounds, and those into an outcome, as `RULE` says."""

  level: float = ERROR_RATE  # The error rate of each bound.
  margin: float = 0.0
  least: float = 0.0  # The lower bound must be above this for the arm to be better.
  guarded: bool = True  # Without the guard against skew, the bounds are Student's own.

  def bounds(self, gains: np.ndarray) -> np.ndarray:
    """This returns the lower and upper bounds [2, ...] on the mean gain.

    They are NaN if the seeds are too few, or if a gain is NaN: to leave a failed run out would be
    to pick seeds. Equal gains have their own value as both bounds.
    """
    from scipy import special  # Every launch loads this module, and only a study needs SciPy.

    count, mean = gains.shape[-1], gains.mean(-1)
    if count < MIN_SEEDS:
      return np.full((2, *mean.shape), np.nan)
    t, spread = -special.stdtrit(count - 1, self.level), gains.std(-1, ddof=1)
    z = (gains - mean[..., None]) / np.maximum(spread, 1e-12)[..., None]
    skewness = (z * z * z).sum(-1) * count / ((count - 1) * (count - 2))
    # This is Johnson's (1978) correction, but it never moves a bound inward.
    shift = self.guarded * skewness * (2 * t**2 + 1) / (6 * count**0.5)
    reach = np.stack([np.minimum(shift, 0) - t, np.maximum(shift, 0) + t])
    return (mean + reach * spread / count**0.5).round(9)  # Rounding errors must decide nothing.

  def outcomes(self, bounds: np.ndarray) -> np.ndarray:
    """This returns the outcomes [...] of bounds [2, ...]. A bound of NaN decides nothing."""
    low, high = bounds
    cases = [high < 0, high < self.margin, low > self.least]
    return np.select(cases, [Outcome.WORSE, Outcome.NO_GAIN, Outcome.BETTER], Outcome.UNRESOLVED)

  def seeds_needed(self, gains: np.ndarray, effect: float) -> int | None:
    """This returns the seeds with which a new study of a true gain `effect` is likely resolved.

    It simulates normal gains. Each trial draws its spread from those that `gains` [R] leave
    plausible, so few seeds ask for more. It returns None if `MAX_SEEDS` would not give `POWER`.
    """
    ratios = np.random.default_rng(0).chisquare(len(gains) - 1, (_TRIALS, 1)) / (len(gains) - 1)
    spreads = gains.std(ddof=1) / np.sqrt(ratios)

    def is_enough(count: int) -> bool:
      outcomes = self.outcomes(self.bounds(effect + spreads * _noise()[:, :count]))
      return bool(np.mean(outcomes != Outcome.UNRESOLVED) >= POWER)

    count = bisect.bisect_left(range(MAX_SEEDS + 1), True, MIN_SEEDS, key=is_enough)
    return count if count <= MAX_SEEDS else None


@functools.cache
def _noise() -> np.ndarray:
  return np.random.default_rng(1).normal(size=(_TRIALS, MAX_SEEDS))


def of_comparison(outcome: Outcome, *, denied: bool = False) -> Verdict:
  """This returns the verdict on a statement that an arm is better, or if `denied` that it isn't."""
  if outcome == Outcome.UNRESOLVED:
    return Verdict.INCONCLUSIVE
  return Verdict.SUPPORTED if (outcome == Outcome.BETTER) != denied else Verdict.NOT_SUPPORTED


def of_claim(verdicts: Sequence[Verdict]) -> Verdict:
  """This combines verdicts: a claim needs all to be supported, and one can refute it."""
  if Verdict.NOT_SUPPORTED in verdicts:
    return Verdict.NOT_SUPPORTED
  return Verdict.SUPPORTED if set(verdicts) == {Verdict.SUPPORTED} else Verdict.INCONCLUSIVE
