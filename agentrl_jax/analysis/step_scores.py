"""This module measures how well a PRM's scores agree with true outcomes and true progress."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Sequence
from statistics import fmean

from agentrl_jax.core.records import Group

_Scored = Sequence[tuple[float, bool]]


def auc(sets: Iterable[_Scored]) -> float:
  """This returns the AUC: the chance that a positive outscores a negative of the same set.

  Each set holds (score, label) pairs. A tie counts half, and the result is NaN if no set has both
  labels.
  """
  wins, pairs = 0.0, 0
  for scored in sets:
    false = sorted(score for score, truth in scored if not truth)
    for score in (score for score, truth in scored if truth):
      wins += (bisect.bisect_left(false, score) + bisect.bisect_right(false, score)) / 2
      pairs += len(false)
  return wins / pairs if pairs else float("nan")


def pair_metrics(groups: Sequence[Group]) -> dict[str, float]:
  """This returns how often a PRM scores the better of a group's two episodes higher.

  Any two whose rewards differ are a pair, and a tie counts half.
  """
  pairs = [
    [(better.prm_score or 0.0, True), (worse.prm_score or 0.0, False)]
    for group in groups
    for better, worse in itertools.permutations(group.episodes, 2)
    if better.reward > worse.reward
  ]
  return {"prm/pair_accuracy": auc(pairs)} if pairs else {}


def prm_metrics(groups: Sequence[Group]) -> dict[str, float]:
  """This returns the `prm/` metrics of the groups, or none if no PRM has scored them."""
  episodes = [e for group in groups for e in group.episodes if e.prm_score is not None]
  if not episodes:
    return {}
  sets = [group.episodes for group in groups]
  if all(len(group.episodes) == 1 for group in groups):  # Only different tasks can be compared.
    sets = [tuple(episodes)]
  ranked = [[(e.prm_score, e.success) for e in each if e.prm_score is not None] for each in sets]
  by_index = collections.defaultdict(list)  # A step's position alone then scores 0.5.
  for index, turn in (each for episode in episodes for each in enumerate(episode.turns)):
    if turn.progressed is not None and not turn.invalid:  # A rule scores the invalid ones.
      by_index[index].append((turn.score, turn.progressed))

  def reward(*outcomes: bool) -> float:
    totals = [sum(turn.score for turn in e.turns) for e in episodes if e.success in outcomes]
    return fmean(totals) if totals else float("nan")

  return {
    "prm/reward": reward(True, False),
    "prm/reward_of_successes": reward(True),
    "prm/reward_of_failures": reward(False),
    "prm/ranking_accuracy": auc(ranked),
    "prm/progress_auc": auc(by_index.values()),
  }
