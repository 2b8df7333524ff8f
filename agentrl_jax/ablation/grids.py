"""This module defines `Tune`, and searches its grids by coordinate ascent, widening them."""

import dataclasses
import graphlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import pydantic

from agentrl_jax.core.errors import InputError

Grids = Mapping[str, Sequence[bool | int | pydantic.FiniteFloat | str]]  # Values by config key.
Point = dict[str, Any]  # A value by config key.
# A search yields the points to try, and is sent their scores. It returns the best and its edges.
Search = Generator[list[Point], Sequence[float], tuple[Point, dict[str, str]]]

LIMIT, WIDENINGS = "limit", "widenings"  # These say why a grid was not widened any further.


@dataclasses.dataclass(frozen=True)
class Tune:
  """This has a study tune each arm on each task, before it runs the seeds that it reports.

  `values` gives a grid for each config key. A numeric grid is widened until its best value is
  inside. An arm is not tuned in a key that it or its task sets, or that none of its parts reads.
  """

  values: Grids
  seeds: Sequence[pydantic.NonNegativeInt] = (100, 101)  # The study must not report these.
  by_arm: Mapping[str, Grids] = dataclasses.field(default_factory=dict)  # Adds or replaces grids.
  # Each of these arms takes another's tuned values, and searches only its grids in `by_arm`.
  like: Mapping[str, str] = dataclasses.field(default_factory=dict)
  metric: str = ""  # Points are scored by this metric. By default it is the study's.
  lowest: bool = False  # The lowest score is the best.
  widenings: pydantic.NonNegativeInt = 4  # A grid gains at most this many values.
  # Only the runs of the tuning and of a pilot have these settings, such as other held-out tasks.
  settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  def __post_init__(self) -> None:
    for field in dataclasses.fields(self):
      kind: Any = field.type
      object.__setattr__(self, field.name, value := _plain(getattr(self, field.name)))
      try:
        pydantic.TypeAdapter(kind).validate_python(value, strict=True)
      except pydantic.ValidationError as error:
        first = error.errors()[0]
        hint = " A grid is a list of numbers or names." * (field.name in ("values", "by_arm"))
        raise InputError(
          f"Tune's {field.name} has {first['input']!r:.60}. {first['msg']}.{hint}"
        ) from None

  def conflicts(self, study: Any) -> Iterator[str]:
    """This yields the reasons why it cannot tune a study. Each completes "The study's"."""
    if not self.seeds or len({*self.seeds, *study.seeds}) < len(self.seeds) + len(set(study.seeds)):
      yield f"tune needs seeds of its own, each once. The study reports {list(study.seeds)}."
    for arm in sorted({*self.by_arm, *self.like, *self.like.values()} - set(study.arms)):
      yield f"tune names {arm!r}, which is not one of its arms: {', '.join(study.arms)}."
    for key, values in (
      item for own in (self.values, *self.by_arm.values()) for item in own.items()
    ):
      if key == "seed" or len(set(values)) < len(values):
        yield f"tune cannot try {key}={list(values)}. Leave out `seed`, and give each value once."
    if self.metric and study.search_tokens:
      yield "search_tokens scores a search. Leave out the metric of its tune."
    try:
      graphlib.TopologicalSorter({arm: [other] for arm, other in self.like.items()}).prepare()
    except graphlib.CycleError as error:
      yield f"tune has arms that are like each other: {' and '.join(error.args[1][1:])}. Tune one."


def _plain(value: Any) -> Any:
  """This turns tuples, ranges and NumPy's arrays and numbers into lists and Python's numbers."""
  if isinstance(value, Mapping):
    return {key: _plain(item) for key, item in value.items()}
  value = value.tolist() if hasattr(value, "tolist") else value
  return list(map(_plain, value)) if isinstance(value, list | tuple | range) else value


def search(
  grids: Mapping[str, Sequence[Any]], widenings: int, allows: Callable[[Point], bool]
) -> Search:
  """This maximises a score one key at a time, from the middle of the grids.

  It tries all the given values of each key once, and after that only the best point's neighbours.
  It moves only for a higher score, so a plateau ends it. A numeric grid gains a value beyond an
  edge that is best, at most `widenings` times. The search ends at a point that no neighbour beats,
  and also returns why that point is still at an edge, for each key at which it is. No point is
  asked for twice, and one that `allows` refuses is not asked for.
  """
  axes = {key: sorted(x) if is_numeric(x) else list(x) for key, x in grids.items()}
  best = {key: axis[(len(axis) - 1) // 2] for key, axis in axes.items()}
  scores: dict[tuple[Any, ...], float] = {}
  edges: dict[str, str] = {}

  def around(key: str) -> list[Any]:
    """This returns the neighbours of the best value, and widens the grid if one is missing."""
    axis, value = axes[key], best[key]
    edges.pop(key, None)
    if not is_numeric(axis):
      return axis
    if value in (axis[0], axis[-1]):
      inner = axis[1] if value == axis[0] else axis[-2]
      allowed = (x for x in _beyond(inner, value, grids[key]) if allows(best | {key: x}))
      if (new := next(allowed, None)) is None:
        edges[key] = LIMIT
      elif len(axis) - len(grids[key]) == widenings:
        edges[key] = WIDENINGS
      else:
        axis.insert(0 if new < value else len(axis), new)
    return axis[max(axis.index(value) - 1, 0) : axis.index(value) + 2]

  for sweep in itertools.count():
    before = best
    for key, axis in axes.items():
      values = around(key) if sweep else axis
      # `max` takes the first of equal scores, which is then the nearest to the best point.
      nearest = sorted((abs(axis.index(x) - axis.index(best[key])), axis.index(x)) for x in values)
      line = [best | {key: axis[index]} for _, index in nearest]
      new = [point for point in line if tuple(point.values()) not in scores and allows(point)]
      if new:
        scores.update(zip((tuple(point.values()) for point in new), (yield new), strict=True))
      best = max(line, key=lambda point: scores.get(tuple(point.values()), -math.inf))
    if sweep and best == before:
      break
  return best, edges


def is_numeric(values: Sequence[Any]) -> bool:
  """This says whether a grid has several numbers, and so can be widened."""
  return len(values) > 1 and not any(isinstance(value, bool | str) for value in values)


def _beyond(inner: float, edge: float, given: Sequence[float]) -> Iterator[float]:
  """This yields the value that continues a grid, and then nearer ones in case that is refused.

  The step is arithmetic if three or more given values are evenly spaced, or if it starts at 0 or
  crosses it. Otherwise it is geometric. Most settings end at 0 or 1, so those are tried next, and
  last the value halfway to them.
  """
  gaps = [high - low for low, high in itertools.pairwise(sorted(given))]
  is_even = len(gaps) > 1 and all(math.isclose(gap, gaps[0]) for gap in gaps)
  far = 2 * edge - inner if is_even or inner * edge <= 0 else edge * edge / inner
  far = 0.0 if abs(far) < 1e-9 * abs(edge) else float(f"{far:.12g}")  # This drops rounding errors.
  short = float(f"{far:.3g}")
  far = short if abs(short - far) < abs(far - edge) / 100 else far
  ends = [end for end in (0.0, 1.0) if min(edge, far) <= end <= max(edge, far) and end != edge]
  ends.sort(key=lambda end: abs(end - far))
  for value in (far, *ends, float(f"{(edge + [far, *ends][-1]) / 2:.12g}")):
    value = round(value) if isinstance(edge, int) else value
    if (value - edge) * (edge - inner) > 0:
      yield value
