"""This module chooses which of a run's further metrics a report and a run's last lines show."""

import re
from collections.abc import Iterable, Sequence

from agentrl_jax.analysis import metrics
from agentrl_jax.analysis.comparisons import Json
from agentrl_jax.analysis.history import roles_differ

_OF_A_SEAT = re.compile(r"(role|player)/[^/]+/(success|reward)")
_OF_PAIRS = re.compile(r"loss/batch|batch/(?!pairs$).*|prm/pair_accuracy")
_IN_TRAINING = re.compile(
  r"losses|loss/batch|(batch|info|league|untrained)/.*|(role|player)/[^/]+/(success|reward|entropy)"
)


def held_out(rows: Iterable[Json]) -> list[str]:
  """This names each subset's success, the user's own metrics, and those of matches."""
  names = _names(rows)
  seats = filter(_OF_A_SEAT.fullmatch, names)
  return [*_common(names), *yardsticks(names), *seats, *(x for x in names if x.startswith("info/"))]


def training(rows: Iterable[Json]) -> list[str]:
  """This is the same for the rows of training steps."""
  names = _names(rows)
  return [*_common(names), *filter(_IN_TRAINING.fullmatch, names)]


def yardsticks(names: Sequence[str]) -> list[str]:
  """This picks `losses`, what a game has computed itself, and the metrics of held-out pairs."""
  known = {*metrics.names(), "step", "tied_groups"}
  own = (
    x for x in names if "/" not in (last := metrics.split_name(x).metric) and last not in known
  )
  return [*own, *filter(_OF_PAIRS.fullmatch, names)]


def changes(evaluations: Sequence[Json]) -> dict[str, str]:
  """This says how each role's results and each yardstick changed from the first evaluation."""
  last = list(evaluations[-1]) if evaluations else []
  names = [*yardsticks(last), *(x for x in last if _OF_A_SEAT.fullmatch(x) and x[:4] == "role")]
  is_share = ("success", "losses", "pair_accuracy")
  return {x: change(evaluations, x, ".1%" if x.endswith(is_share) else ".3g") for x in names}


def change(evaluations: Sequence[Json], metric: str, form: str = ".1%") -> str:
  """This gives a metric's first and last held-out values in words."""
  return " and ".join(
    f"{row[metric]:{form}} " + (f"after {row['step']} step(s)" if row["step"] else "before RL")
    for row in (*evaluations[:1], *evaluations[1:][-1:])
    if row.get(metric) is not None
  )


def caveat(evaluations: Sequence[Json]) -> str:
  """This warns of a held-out success that is no measure of strength, or else is empty."""
  if any(map(roles_differ, evaluations)) and not any("losses" in row for row in evaluations):
    return "Trained players had every role, so success says only that one of them succeeded."
  return ""


def _names(rows: Iterable[Json]) -> list[str]:
  return list(dict.fromkeys(name for row in rows for name in row))


def _common(names: Sequence[str]) -> list[str]:
  subsets = metrics.subsets(dict.fromkeys(names))
  return [*(f"{x}/success" for x in subsets), *(x for x in names if x.startswith("custom/"))]
