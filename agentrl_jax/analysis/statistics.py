"""Statistics of independent runs, after Agarwal et al. 2021. Scores are [..., runs, tasks]."""

from collections.abc import Callable, Sequence

import numpy as np

RESAMPLES = 50_000
_CHUNK = 1_000  # Resamples in memory at once.


def iqm(scores: np.ndarray) -> np.ndarray:
  """The mean of all entries but the lowest and the highest quarter. [..., R, T] -> [...]."""
  pooled = np.sort(scores.reshape(*scores.shape[:-2], -1))
  cut = pooled.shape[-1] // 4
  return pooled[..., cut : pooled.shape[-1] - cut].mean(-1)


def probability_of_improvement(x: np.ndarray, y: np.ndarray) -> np.ndarray:
  """That a run of x beats one of y on a random task. A tie is half a win."""
  wins = (np.sign(x[..., :, None, :] - y[..., None, :, :]) + 1) / 2
  return wins.mean((-3, -2, -1))


def bootstrap_interval(
  statistic: Callable[..., np.ndarray], *arms: np.ndarray, resamples: int = RESAMPLES
) -> np.ndarray:
  """The 95% percentile interval [2, ...]. Runs are drawn anew for each arm and each task."""
  rng = np.random.default_rng(0)  # The same scores always give the same interval.

  def resampled(scores: np.ndarray, count: int) -> np.ndarray:
    runs, tasks = scores.shape[-2:]
    return scores[..., rng.integers(runs, size=(count, runs, tasks)), np.arange(tasks)]

  counts = np.diff([*range(0, resamples, _CHUNK), resamples])
  values = [statistic(*(resampled(arm, count) for arm in arms)) for count in counts]
  return np.percentile(np.concatenate(values, axis=-1), [2.5, 97.5], axis=-1)


def p_value(gains: np.ndarray) -> float:
  """How often each seed's gain [R] would rank this well if the arms made no difference.

  Wilcoxon's signed-rank test, exact over all ways to swap the arms within seeds, ties included.
  """
  gains = gains.round(9)  # So that rounding errors break no tie.
  gains = gains[gains != 0]
  sizes = np.abs(gains)
  ranks = (np.sign(sizes[:, None] - sizes) + 1).sum(1).astype(int) + 1  # Twice the mid-ranks.
  chances = np.zeros(ranks.sum() + 1)  # Of each sum of the positive gains' ranks.
  chances[0] = 1
  for rank in ranks:
    chances = (chances + np.roll(chances, rank)) / 2
  return float(chances[ranks[gains > 0].sum() :].sum())


def at_cost(costs: Sequence[float], values: Sequence[float], cost: float) -> float:
  """On the line through the points, against the logarithm of cost. NaN outside them."""
  if not costs:
    return np.nan
  x, y = np.array(sorted(zip(costs, values, strict=True))).T
  return float(np.interp(np.log(cost), np.log(x), y, left=np.nan, right=np.nan))


def first_reaching(x: np.ndarray, y: np.ndarray, threshold: float) -> float:
  """Where the line through the points ([N] each) first reaches `threshold`, or infinity."""
  if not (reached := y >= threshold).any():
    return np.inf
  pair = slice(max(reached.argmax() - 1, 0), reached.argmax() + 1)
  return float(np.interp(threshold, y[pair], x[pair]))
