"""This module pairs the runs of each of a study's comparisons by seed, and applies the rule."""

import math
from typing import Any

import numpy as np

from agentrl_jax.analysis import statistics, verdicts
from agentrl_jax.analysis.runs import LABELLED, along
from agentrl_jax.analysis.verdicts import Outcome, Rule, Verdict

Json = dict[str, Any]
NO_HIGHER, FASTER = "NoHigher", "Faster"  # A stored comparison's `kind`. `Higher` has none.


def judge(design: Json, tasks: Json) -> Json:
  """This returns the keys of a study's results that follow from its scores and curves."""
  comparisons, controls = (
    [_compared(design, tasks, each, key) for each in design.get(key, ())]
    for key in ("comparisons", "controls")
  )
  doubted = [each for each in controls if each["verdict"] != Verdict.SUPPORTED]
  return {
    "verdict": verdicts.of_claim([] if doubted else [each["verdict"] for each in comparisons]),
    # A control whose runs lack a score has not failed yet.
    "uninformative": any(not np.isnan(each["mean_gain"]) for each in doubted),
    "tally": {str(name): [c["outcome"] for c in comparisons].count(name) for name in Outcome},
    "controls": controls,
    "comparisons": comparisons,
  }


def rule_of(design: Json, comparison: Json, key: str) -> Rule:
  """This returns the rule for one of a design's "comparisons" or "controls", as `key` says.

  Controls need no correction, since all of them must hold before any comparison counts.
  """
  level = verdicts.ERROR_RATE / (len(design[key]) if key == "comparisons" else 1)
  if comparison.get("kind") == FASTER:
    return Rule(level, margin := math.log2(comparison["factor"]), least=margin)
  margin = (design | comparison)["margin"]
  return Rule(level, margin, least=margin if comparison.get("kind") == NO_HIGHER else 0.0)


def scores_of(tasks: Json, arm: str, only: str = "", metric: str = "") -> np.ndarray:
  """This returns an arm's scores [seeds, tasks], with NaN for a run that has no score.

  `only` selects a single task by name, and `metric` one that a comparison names.
  """
  chosen = [tasks[only]] if only else tasks.values()
  scores = (task["other_scores"][metric] if metric else task["scores"] for task in chosen)
  return np.array([each[arm] for each in scores], float).T


def _compared(design: Json, tasks: Json, comparison: Json, key: str) -> Json:
  rule, kind = rule_of(design, comparison, key), comparison.get("kind")
  x, y = (
    scores_of(tasks, comparison[side], comparison["task"], comparison.get("metric", ""))
    for side in ("arm", "than")
  )
  gains, lacking, more = (x - y).mean(1).round(9), np.zeros(2, bool), Json()
  if kind == FASTER:
    ratios, unreached = _speed_ups(tasks, comparison)
    gains = np.where(np.isnan(gains), np.nan, ratios)
    # The cap understates a cost, so it must not help to show that a run which failed was fast.
    lacking = np.array([unreached[0] > unreached[1], unreached[1] > 0])
    more = {"unreached": unreached}
  mean = float(gains.mean())
  bounds = np.where(lacking, np.nan, rule.bounds(gains))
  outcome = Outcome(rule.outcomes(bounds).item())
  if kind != FASTER and not np.isnan(mean):
    more = _rank_statistics(x, y, rule.margin)
  can_plan = len(gains) > 1 and not np.isnan(mean) and not lacking[int(mean < rule.least)]
  return comparison | {
    "outcome": outcome,
    "verdict": verdicts.of_comparison(outcome, denied=kind == NO_HIGHER),
    "margin": rule.margin,
    "mean_gain": mean,
    "bounds": bounds.tolist(),
    "gains": gains.tolist(),
    "collapsed": [_collapsed(design, scores) for scores in (x, y)],
    "seeds_needed": rule.seeds_needed(gains, mean) if can_plan else None,
    **more,
  }


def _speed_ups(tasks: Json, comparison: Json) -> tuple[np.ndarray, list[int]]:
  """This returns each seed's log2 ratio [R] of costs, and each arm's runs that never got there.

  Both costs of a pair are capped at the least that either run spent in all.
  """
  chosen = [tasks[comparison["task"]]] if comparison["task"] else list(tasks.values())

  def needed_and_spent(curve: Json) -> tuple[float, float]:
    costs = along(curve, comparison["cost"] + LABELLED) or [np.nan]
    values = np.array(curve["values"], float)
    return statistics.first_reaching(np.array(costs), values, comparison["threshold"]), costs[-1]

  curves = [[task["curves"][comparison[side]] for side in ("arm", "than")] for task in chosen]
  found = [[list(map(needed_and_spent, seeds)) for seeds in sides] for sides in curves]
  needed, spent = np.transpose(found, (3, 1, 2, 0))  # Each is [2, R, T].
  ours, theirs = np.minimum(needed, cap := spent.min(0))
  with np.errstate(divide="ignore", invalid="ignore"):
    ratios = np.log2(theirs / ours)
  ratios[np.isinf(ratios)] = np.nan  # A run that began at the threshold says nothing of speed.
  return ratios.mean(1), (needed > cap).sum((1, 2)).tolist()


def _collapsed(design: Json, scores: np.ndarray) -> list[int]:
  """This returns the seeds whose score [R, T] on some task is far below the arm's other seeds'."""
  median = np.median(scores, axis=0)
  fence = median - np.maximum(5 * np.median(np.abs(scores - median), axis=0), 0.1 * np.abs(median))
  return [seed for seed, row in zip(design["seeds"], scores < fence, strict=True) if row.any()]


def _rank_statistics(x: np.ndarray, y: np.ndarray, margin: float) -> Json:
  """This returns rliable's summaries of scores [R, T] and Wilcoxon's tests, for reference only."""

  def gain(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return statistics.iqm(x) - statistics.iqm(y)

  chance, gains = statistics.probability_of_improvement, (x - y).mean(1)
  return {
    "gain": float(gain(x, y)),
    "gain_interval": statistics.bootstrap_interval(gain, x, y).tolist(),
    "probability_of_improvement": float(chance(x, y)),
    "probability_interval": statistics.bootstrap_interval(chance, x, y).tolist(),
    "seeds_ahead": int((gains > 0).sum()),
    "p_above_zero": statistics.p_value(gains),
    "p_below_margin": statistics.p_value(margin - gains),
  }
