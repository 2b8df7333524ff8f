"""This module scales a PRM's weight by how well it has predicted episodes before training on them.

Each batch gives a correlation between the returns and the sums of the PRM's step rewards. The gate
opens as a moving average of those correlations becomes significant, and closes if it falls again.
"""

import math
from collections.abc import Sequence

import numpy as np

from agentrl_jax.core.records import Group
from agentrl_jax.core.step import Step
from agentrl_jax.prm.protocol import scorable

_DECAY = 0.9  # Each step multiplies the weight of the earlier batches by this.
_CLOSED, _OPEN = 1.5, 3.0  # The gate opens linearly between these z-scores.
_NOISE = 1e-5  # Sums that vary less are rounding errors.


def opening(groups: Sequence[Group], step: Step, *, floor: float, is_reward: bool) -> float:
  """This adds a scored batch to the step's memory, and returns a factor from `floor` to 1.

  With `is_reward`, the PRM's sum becomes part of the return that the policy maximises. The factor
  is then at most the correlation, so that a weak PRM cannot outweigh the outcome.
  """
  if step.number > 1 and not step.phase and "_prm_gate" not in step.memory:
    return 1.0  # A run that began without a gate, as in format 1, stays the method that it was.
  correlation, count = _correlation(groups, by_step=True)
  if is_reward:  # The policy can also hack what the PRM pays for length.
    correlation = min(correlation, _correlation(groups, by_step=False)[0])
  total, weight, variance = step.memory.get("_prm_gate", (0.0, 0.0, 0.0))
  total, weight = _DECAY * total + count * correlation, _DECAY * weight + count
  variance = _DECAY**2 * variance + count  # That of `total`, if the PRM knows nothing.
  step.memory["_prm_gate"] = [total, weight, variance]
  if total <= 0:
    return floor
  significance = min(max((total / math.sqrt(variance) - _CLOSED) / (_OPEN - _CLOSED), 0), 1)
  return max(significance * (total / weight if is_reward else 1), floor)


def _correlation(groups: Sequence[Group], *, by_step: bool) -> tuple[float, int]:
  """This returns a batch's correlation and its degrees of freedom. It is 0 if nothing varies.

  With `by_step`, it counts only what the PRM knows of the steps themselves.
  """
  if not (episodes := scorable(groups)):
    return 0.0, 0
  scores = np.full((len(episodes), max(len(episode.turns) for episode in episodes)), np.nan)
  for row, episode in zip(scores, episodes, strict=True):
    row[: len(episode.turns)] = [turn.score for turn in episode.turns]
    if by_step:  # The floor of an invalid action's score is not the PRM's own knowledge.
      row[[n for n, turn in enumerate(episode.turns) if turn.invalid]] = np.nan
  if by_step:  # Nor is it skill to predict the return from where an episode ends.
    is_last = np.arange(scores.shape[1]) == np.array([[len(e.turns) - 1] for e in episodes])
    for alike in (is_last & np.isfinite(scores), ~is_last & np.isfinite(scores)):
      scores -= alike * np.where(alike, scores, 0).sum(0) / np.maximum(alike.sum(0), 1)
  pairs = np.stack([np.nansum(scores, 1), [episode.unshaped_reward for episode in episodes]], 1)
  # To tell easy tasks from hard ones does not help, unless each task has only one episode.
  sizes = [size for group in groups if (size := len(scorable([group])))]
  sets = np.split(pairs, np.cumsum(sizes)[:-1]) if max(sizes) > 1 else [pairs]
  centred = np.concatenate([each - each.mean(0) for each in sets])
  spreads, count = centred.std(0), len(episodes) - len(sets)
  return float(centred.prod(1).mean() / spreads.prod()) if spreads.min() > _NOISE else 0.0, count
