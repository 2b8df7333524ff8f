"""This module computes a study's results as plain JSON values, which docs/studies.md describes.

They hold no time or path, so the same runs always give the same file.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agentrl_jax.analysis import statistics
from agentrl_jax.analysis.comparisons import Json, judge, scores_of
from agentrl_jax.analysis.runs import Curve, Run

Runs = Mapping[str, Mapping[str, Sequence[Run]]]  # By task, then arm, then seed.


def summarize(design: Json, runs: Runs) -> Json:
  """This returns a study's scores, curves, comparisons and verdict, given its study.json."""
  tasks = {task: _task(design, task, arms) for task, arms in runs.items()}
  names = list(next(iter(runs.values())))
  return rounded(
    {
      "format_version": design["format_version"],
      "claim": design["claim"],
      **judge(design, tasks),
      "arms": {arm: scores_of(tasks, arm).mean(1).tolist() for arm in names},
      "unfinished": [
        {"task": task, "arm": arm, "run": run.path.name, "status": run.status}
        for task, arms in runs.items()
        for arm, seeds in arms.items()
        for run in seeds
        if not run.finished
      ],
      "design": {key: value for key, value in design.items() if key != "runs"},
      "tasks": tasks,
    }
  )


def up_to_date(results: Json) -> Json:
  """This judges stored results anew from their scores, if an earlier rule had judged them."""
  if "tally" in results:
    return results
  judged = rounded(judge(results["design"], results["tasks"]))
  return results | judged | {"earlier_verdict": results["verdict"]}


def to_bytes(results: Json) -> bytes:
  """This encodes results as indented JSON, with each list of numbers on one line."""
  numbers = re.compile(r"\[\n[-+\d.e,\snul]+\]")
  text = numbers.sub(lambda match: json.dumps(json.loads(match[0])), json.dumps(results, indent=2))
  return text.encode() + b"\n"


def _task(design: Json, task: str, arms: Mapping[str, Sequence[Run]]) -> Json:
  references = design["references"].get(task, {})
  low, high = (references[name] for name in design["scale"]) if design["scale"] else (0, 1)

  def curve(run: Run) -> Curve:
    raw = run.search_curve() if design.get("search_tokens") else run.curve(design["metric"])
    return raw | {"values": [(value - low) / (high - low) for value in raw["values"]]}

  def score(run: Run, curve: Curve) -> float:
    if "search_tokens" in curve:
      return statistics.at_cost(curve["search_tokens"], curve["values"], design["search_tokens"])
    values, steps = curve["values"], curve["steps"]
    if not run.finished or steps[-1:] != [len(run.metrics)]:
      return np.nan
    if budget := design.get("budget"):
      values, steps = _up_to(budget[1], curve[budget[0]], values)
    if design["score"] == "final" or len(steps) == 1:
      return values[-1]
    return float(np.trapezoid(values, steps) / (steps[-1] - steps[0]))

  def final(run: Run, metric: str) -> float | None:
    return run.evaluations[-1].get(metric) if run.finished else None

  curves = {arm: [curve(run) for run in runs] for arm, runs in arms.items()}
  also = {
    metric: {arm: [final(run, metric) for run in runs] for arm, runs in arms.items()}
    for metric in design.get("also", ())
  }
  others = {
    metric: {arm: [score(run, run.curve(metric)) for run in runs] for arm, runs in arms.items()}
    for each in (*design.get("controls", ()), *design["comparisons"])
    if (metric := each.get("metric"))
  }
  return rounded(
    {
      "references": {name: (value - low) / (high - low) for name, value in references.items()},
      "scores": {arm: list(map(score, runs, curves[arm])) for arm, runs in arms.items()},
      "curves": curves,
      **({"also": also} if also else {}),
      **({"other_scores": others} if others else {}),
    }
  )


def _up_to(
  budget: float, costs: list[float], values: list[float]
) -> tuple[list[float], list[float]]:
  """This cuts a curve at `budget`, and returns its values and costs.

  The last value is NaN if the run spent less, so such a run has no score.
  """
  kept = [index for index, cost in enumerate(costs) if cost < budget]
  last = float(np.interp(budget, costs, values, right=np.nan))
  return [*(values[index] for index in kept), last], [*(costs[index] for index in kept), budget]


def rounded(value: Any) -> Any:
  """This rounds every float in a JSON value to six significant digits, and turns NaN into None.

  The rounding keeps floating-point error from breaking a tie.
  """
  if isinstance(value, dict):
    return {key: rounded(item) for key, item in value.items()}
  if isinstance(value, list):
    return [rounded(item) for item in value]
  if isinstance(value, float):
    return None if np.isnan(value) else float(f"{value:.6g}")
  return value
