"""This module builds the tables of a study's results, and renders them in three formats."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agentrl_jax.analysis import statistics
from agentrl_jax.analysis.comparisons import FASTER, NO_HIGHER, Json, scores_of
from agentrl_jax.analysis.runs import AXES, LABELLED, Curve, along
from agentrl_jax.analysis.verdicts import MIN_SEEDS
from agentrl_jax.text.terminal import printable

_NONE = "n/a"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


@dataclasses.dataclass(frozen=True)
class Table:
  """A table holds cells of plain text, which each format escapes in its own way."""

  header: Sequence[str]
  rows: Sequence[Sequence[str]]

  def markdown(self) -> str:
    """This renders the table as Markdown."""

    def line(cells: Sequence[str]) -> str:
      # An underscore inside a word, and brackets without a link, are plain as they are.
      special = r"[\\`*|<&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]"
      return "| " + " | ".join(re.sub(special, r"\\\g<0>", _one_line(c)) for c in cells) + " |"

    return "\n".join(map(line, [self.header, ["---"] * len(self.header), *self.rows]))

  def latex(self) -> str:
    """This renders the table as a LaTeX tabular, which needs the booktabs package."""

    def line(cells: Sequence[str]) -> str:
      return " & ".join(_one_line(cell).translate(str.maketrans(_LATEX)) for cell in cells) + r" \\"

    begin = rf"\begin{{tabular}}{{{'l' * len(self.header)}}}"
    body = [r"\toprule", line(self.header), r"\midrule", *map(line, self.rows), r"\bottomrule"]
    return "\n".join([begin, *body, r"\end{tabular}"])

  def text(self) -> str:
    """This renders the table in aligned columns, for a terminal."""
    lines = [list(map(_one_line, cells)) for cells in (self.header, *self.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines)


def score_name(design: Json) -> str:
  """This describes in words what a study's score measures, such as "final held-out success"."""
  metric = f"held-out {design['metric']}"
  metric = f"final {metric}" if design["score"] == "final" else f"{metric}, averaged over training"
  if budget := design.get("budget"):
    metric += f", up to {budget[1]:,} {AXES[budget[0]]}"
  if tokens := design.get("search_tokens"):
    metric = f"held-out success in a search of {tokens:g} sampled tokens for a task"
  return metric + (" ({} is 0 and {} is 1)".format(*design["scale"]) if design["scale"] else "")


def of_scores(results: Json, *, each_seed: bool = True) -> Table:
  """This returns the table of each arm's IQM, interval and per-seed scores on each task."""
  tasks, threshold = results["tasks"], results["design"]["threshold"]
  header = ["Task", "Arm", "IQM [95% interval]", "Each seed"]
  costs = {} if threshold is None else {"episodes": f"Episodes to {threshold:g} (median)"}
  curves = (curve for task in tasks.values() for own in task["curves"].values() for curve in own)
  if costs and any("episodes" + LABELLED in curve for curve in curves):
    costs["episodes" + LABELLED] = "With labelling rollouts"
  header += [*costs.values(), *(f"Final {metric}" for metric in results["design"].get("also", ()))]
  rows = []
  for name, task in tasks.items():
    for arm, scores in task["scores"].items():
      each = ", ".join(_NONE if score is None else f"{score:.2f}" for score in scores)
      reaching = [_cost_of(threshold, task["curves"][arm], axis) for axis in costs]
      also = [_estimate(np.array([x[arm]], float).T) for x in task.get("also", {}).values()]
      rows.append([name, arm, _estimate(scores_of(tasks, arm, name)), each, *reaching, *also])
    rows += [[name, f"{who} (reference)", f"{x:.3f}"] for who, x in task["references"].items()]
  if len(tasks) > 1:
    rows += [["all", arm, _estimate(scores_of(tasks, arm))] for arm in results["arms"]]
  kept = [i for i in range(len(tasks) == 1, len(header)) if each_seed or header[i] != "Each seed"]
  header, *rows = ([row[i] if i < len(row) else "" for i in kept] for row in (header, *rows))
  return Table(header, rows)


def named_comparisons(results: Json) -> list[tuple[str, Json]]:
  """This returns a study's controls and comparisons, each after what it states."""

  def name(c: Json) -> str:
    text = f"{c['arm']} {'no higher than' if c.get('kind') == NO_HIGHER else '>'} {c['than']}"
    if c.get("kind") == FASTER:
      text = f"{c['arm']} faster than {c['than']} to {c['threshold']:g}, in {AXES[c['cost']]}"
    return text + f" in {c.get('metric')}" * ("metric" in c) + f" on {c['task']}" * bool(c["task"])

  controls = [(f"Control: {name(c)}", c) for c in results["controls"]]
  return controls + [(name(c), c) for c in results["comparisons"]]


def gain_text(comparison: Json, gain: float | None) -> str:
  """This formats a comparison's gain or bound. That of `Faster` is shown as a ratio."""
  if gain is None:
    return _NONE
  return f"{2**gain:.2f}x" if comparison.get("kind") == FASTER else f"{gain:+.3f}"


def of_comparisons(results: Json) -> Table:
  """This returns the table of each comparison's outcome, with the bounds that decide it."""

  def row(name: str, c: Json) -> list[str]:
    gain = gain_text(c, c["mean_gain"])
    if c["bounds"] != [None, None]:
      gain += f" [{', '.join(gain_text(c, bound) for bound in c['bounds'])}]"
    margin = f"{c['factor']:g}x" if c.get("kind") == FASTER else f"{c['margin']:g}"
    arms = c["arm"], c["than"]
    counts = {
      "collapsed": list(map(len, c["collapsed"])),
      "not reached": c.get("unreached", (0, 0)),
    }
    failed = [
      f"{arm}: {count} {what}"
      for what, pair in counts.items()
      for arm, count in zip(arms, pair, strict=True)
      if count
    ]
    return [name, gain, margin, c["outcome"], str(c["seeds_needed"] or _NONE), "; ".join(failed)]

  header = [
    "Comparison",
    "Mean gain [bounds]",
    "Margin",
    "Outcome",
    "Seeds needed",
    "Outlying runs",
  ]
  return Table(header, [row(*each) for each in named_comparisons(results)])


def conclusion(results: Json) -> str:
  """This gives the tally of a study's outcomes, and any reason to read its verdict with care."""
  tally = ", ".join(f"{count} {name}" for name, count in results["tally"].items() if count)
  text = f"Outcomes on {len(results['design']['seeds'])} seed(s): {tally or 'none'}."
  if results["uninformative"]:
    text += " The study is uninformative, because a control did not hold."
  if len(results["design"]["seeds"]) < MIN_SEEDS:
    text += f" No comparison or control can be resolved with fewer than {MIN_SEEDS} seeds."
  if (earlier := results.get("earlier_verdict", results["verdict"])) != results["verdict"]:
    text += f' The file records the verdict "{earlier}", from an earlier rule.'
  return text


def of_tuning(results: Json) -> Table:
  """This returns the table of the values that tuning chose, with any reason to doubt them."""
  design = results["design"]
  edges = {"limit": " (its limit)", "widenings": " (still at the grid's edge)", None: ""}

  def row(found: Json) -> list[str]:
    values = (f"{key}={x}{edges[found['edges'].get(key)]}" for key, x in found["values"].items())
    scores, like = [point["scores"] for point in found["points"]], design["tune"]["like"]
    notes = [f"{len(scores)} point(s)"] if scores else []
    notes += [f"like {like[found['arm']]}"] if found["arm"] in like else []
    notes += ["all tied"] * (len(scores) > 1 and scores.count(scores[0]) == len(scores))
    notes += [f"{n} without a score"] if (n := sum(None in each for each in scores)) else []
    notes += [f"{n} run(s) had failures"] if (n := len(found["troubles"])) else []
    name = ", ".join(filter(None, [found["task"], found["arm"]]))
    return [name, ", ".join(values), ", ".join(notes)]

  seeds = ", ".join(map(str, design.get("tune", {}).get("seeds", ())))
  header = ["Arm", f"Values tuned on the seeds {seeds}", "Search"]
  return Table(header, list(map(row, design.get("tuning", ()))))


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
  """This returns the keys whose values are not the same in all of the settings."""
  keys = dict.fromkeys(key for each in settings for key in each)
  return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def of_settings(columns: Mapping[str, Mapping[str, Any]], keys: Sequence[str]) -> Table:
  """This returns a table of the keys' values, with a column for each named group of settings.

  If there are fewer keys than columns, the table is transposed.
  """

  def shown(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)

  rows = [[key, *(shown(settings.get(key)) for settings in columns.values())] for key in keys]
  if not 0 < len(keys) < len(columns):
    return Table(["Key", *columns], rows)
  return Table(["Arm", *keys], list(zip(columns, *(row[1:] for row in rows), strict=True)))


def _estimate(scores: np.ndarray) -> str:
  """This formats the IQM and interval of scores [seeds, tasks], over the seeds with no NaN."""
  whole = scores[~np.isnan(scores).any(1)]
  if not len(whole):
    return _NONE
  text = f"{statistics.iqm(whole):.3f}"
  if len(whole) > 1:
    text += " [{:.3f}, {:.3f}]".format(*statistics.bootstrap_interval(statistics.iqm, whole))
  return text + f" ({len(whole)} of {len(scores)} seeds)" * (len(whole) < len(scores))


def _cost_of(threshold: float, curves: Sequence[Curve], axis: str) -> str:
  needed = [
    statistics.first_reaching(np.array(along(curve, axis)), np.array(curve["values"]), threshold)
    for curve in curves
  ]
  median, reached = np.median(needed), f"({np.isfinite(needed).sum()} of {len(needed)} seeds)"
  return f"{median:,.0f} {reached}" if np.isfinite(median) else f"not reached {reached}"


def _one_line(cell: str) -> str:
  return " ".join(printable(cell).split())
