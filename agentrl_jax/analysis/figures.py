"""This module draws learning curves with confidence bands, and paired gains, as SVG."""

import contextlib
import dataclasses
import io
import itertools
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from agentrl_jax.analysis import statistics, tables
from agentrl_jax.analysis.comparisons import FASTER, Json
from agentrl_jax.analysis.runs import AXES, SEARCH_AXES, Curve, Run, along
from agentrl_jax.text.terminal import printable

_POINTS = 60  # A longer curve is averaged down to this many.
_PROXY_POINTS = 12
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
_DASHES = ("-", "--", ":", "-.")
_MARKERS = "os^D"
_OUTCOME_COLOURS = {"better": "#009e73", "worse": "#d55e00", "no gain": "#0072b2"}
# Two points are not joined, since a straight line would pass for steady progress.
_DOTS: Any = {"linestyle": "none", "marker": "o", "markersize": 6}
_STYLE: Any = {
  "font.size": 9,
  "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
  "axes.spines.top": False,
  "axes.spines.right": False,
  "svg.fonttype": "none",
  "svg.hashsalt": "",  # The same figure always gives the same file.
  "text.parse_math": False,  # A name stays text.
}


@dataclasses.dataclass(frozen=True)
class Panel:
  """A panel is one plot of a figure, with a curve for each arm and a line for each reference."""

  title: str
  arms: Mapping[str, Sequence[Curve]]  # A curve for each seed.
  references: Mapping[str, float] = dataclasses.field(default_factory=dict)


def axes_of(results: Json) -> list[str]:
  """This returns the x-axes worth plotting, leaving out any cost that is zero in every run."""
  if results["design"].get("search_tokens"):
    return list(SEARCH_AXES)
  tasks = results["tasks"].values()
  curves = [curve for task in tasks for seeds in task["curves"].values() for curve in seeds]
  return [axis for axis in AXES if axis == "steps" or any(any(c.get(axis, ())) for c in curves)]


def of_run(run: Run, metrics: Sequence[str], axis: str) -> str:
  """This returns the SVG of one run's metrics, on held-out tasks and on its training batches."""
  panels = [
    Panel(name, {"held out": [run.curve(name)], "training": [run.curve(name, held_out=False)]})
    for name in dict.fromkeys(metrics)
  ]
  return draw(panels, axis)


def of_results(results: Json, axis: str) -> str:
  """This returns the SVG of a study's held-out curves on one x-axis, with a panel for each task."""
  design = results["design"]
  metric = f"held-out {design['metric']}" + ", rescaled" * bool(design["scale"])
  panels = [
    Panel(f"{name}: {metric}" if name else metric, task["curves"], task["references"])
    for name, task in results["tasks"].items()
  ]
  return draw(panels, axis, each_seed=True)


def of_gains(results: Json) -> str:
  """This returns the SVG of each seed's gain in each comparison, with the bounds on their mean."""
  units: dict[str, list[tuple[str, Json]]] = {}
  for name, c in tables.named_comparisons(results):
    unit = f"gain in {c.get('metric', 'score')}" if c.get("kind") != FASTER else "log2 of speed-up"
    units.setdefault(unit, []).append((name, c))
  heights = [len(rows) for rows in units.values()]
  with _figure(6.4, 0.42 * sum(heights) + 0.55 * len(units)) as figure:
    grid = figure.subplots(len(units), squeeze=False, height_ratios=heights)
    for [axes], (unit, rows) in zip(grid, units.items(), strict=True):
      for y, (_, c) in enumerate(rows):
        gains, colour = np.array(c["gains"], float), _OUTCOME_COLOURS.get(c["outcome"], "#777777")
        axes.plot(gains, y + np.linspace(-0.25, 0.25, len(gains)), ".", color="#222222", ms=4)
        axes.plot(np.array(c["bounds"], float), [y, y], color=colour, lw=7, alpha=0.4, zorder=1)
        axes.plot(gains.mean(), y, "|", color=colour, markersize=14, markeredgewidth=2)
        axes.vlines(c["margin"], y - 0.5, y + 0.5, color="#888888", lw=0.8, linestyle="--")
      axes.axvline(0, color="#444444", linewidth=0.8)
      names = [textwrap.fill(printable(f"{name} ({c['outcome']})"), 44) for name, c in rows]
      axes.set_yticks(range(len(rows)), names, size=8)
      axes.set(xlabel=printable(unit), ylim=(len(rows) - 0.5, -0.5))
    return _svg(figure)


def of_proxy(arms: Mapping[str, Sequence[Run]]) -> str:
  """This returns the SVG of each run's path through its PRM's reward and its true success."""
  with _figure(6.4, 3.6) as figure:
    axes, lines = figure.add_subplot(), {}
    for number, (arm, runs) in enumerate(arms.items()):
      for points in filter(None, map(proxy_points, runs)):
        x, y = _downsampled([x for x, _ in points], [y for _, y in points], _PROXY_POINTS)
        style: Any = {"color": _COLOURS[number % len(_COLOURS)], "markersize": 4}
        [lines[printable(arm)]] = axes.plot(x, y, linewidth=1, alpha=0.7, **style)
        axes.plot(x[0], y[0], "o", markerfacecolor="white", **style)
        axes.plot(x[-1], y[-1], "o", **style)
    axes.set(xlabel="the model's reward", ylabel="true success", ylim=(-0.03, 1.03))
    if len(lines) > 1:
      figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)
    return _svg(figure)


def proxy_points(run: Run) -> list[tuple[float, float]]:
  """This returns `prm/reward` and `success` in each step, from when the policy began to learn."""
  if run.settings.get("env.name") == "open_ended":  # It has no success.
    return []
  names = "prm/reward", "success"
  rows = itertools.dropwhile(lambda row: not row.get("trained/tokens"), run.metrics)
  return [(x[names[0]], x[names[1]]) for x in rows if None not in map(x.get, names)]


def draw(panels: Sequence[Panel], axis: str, *, each_seed: bool = False) -> str:
  """This draws the panels in a grid, and returns the SVG.

  Each arm is drawn as the interquartile mean of its seeds, inside its 95% bootstrap interval.
  `each_seed` adds a thin line for each seed, and leaves out the bands if many would hide those.
  """
  columns = min(len(panels), 3)
  rows, size = -(-len(panels) // columns), [(6.4, 3.6), (4.8, 3.4), (3.3, 2.3)][columns - 1]
  with _figure(size[0] * columns, size[1] * rows + 0.3) as figure:
    lines = {}
    for index, panel in enumerate(panels):
      axes = figure.add_subplot(rows, columns, index + 1)
      shown = {"each_seed": each_seed, "band": not each_seed or len(panel.arms) < 4}
      for number, (arm, curves) in enumerate(panel.arms.items()):
        lines[printable(arm)] = _draw_arm(axes, curves, axis, number, **shown)
      _label(axes, panel, axis)
    if len(lines) > 1:
      across = max(int(12 * size[0] * columns) // (max(map(len, lines)) + 8), 1)
      ncols = -(-len(lines) // -(-len(lines) // across))  # Rows of equal length.
      figure.legend(lines.values(), lines, loc="outside lower center", ncols=ncols, frameon=False)
    return _svg(figure)


@contextlib.contextmanager
def _figure(width: float, height: float) -> Iterator[Figure]:
  with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Glyph")  # The browser chooses the font.
    yield Figure((width, height), dpi=72, layout="constrained")


def _svg(figure: Figure) -> str:
  svg = io.StringIO()
  # `savefig` would draw the figure twice.
  FigureCanvasSVG(figure).print_svg(svg, metadata={"Date": None, "Creator": None})
  return svg.getvalue()


def _draw_arm(
  axes: Axes, curves: Sequence[Curve], axis: str, number: int, *, each_seed: bool, band: bool
) -> Line2D:
  dashes, colour = divmod(number, len(_COLOURS))
  style: Any = {"color": _COLOURS[colour], "linestyle": _DASHES[dashes % len(_DASHES)]}
  seeds = [_downsampled(along(curve, axis), curve["values"]) for curve in curves if curve["values"]]
  if not seeds:
    return axes.plot([], [], **style)[0]
  # Draw each seed too if the band misleads: few seeds make it narrow, and a short run ends it.
  if len(seeds) > 1 and (each_seed or len(seeds) < 4 or len({len(x) for x, _ in seeds}) > 1):
    for x, y in seeds:
      thin: Any = _DOTS | {"markersize": 3} if len(x) < 3 else {"linewidth": 0.5}
      axes.plot(x, y, alpha=0.5 if len(seeds) < 10 else 0.3, zorder=1.5, **style | thin)
  grid = min((x for x, _ in seeds), key=lambda x: x[-1])
  scores = np.stack([np.interp(grid, x, y) for x, y in seeds], axis=-1)[..., None]  # [N, R, 1]
  low, high = statistics.bootstrap_interval(statistics.iqm, scores, resamples=2000)
  if len(grid) < 3:
    axes.vlines(grid, low, high, color=_COLOURS[colour], alpha=0.3, linewidth=5)
    dots = _DOTS | {"marker": _MARKERS[dashes % len(_MARKERS)], "zorder": 3}
    return axes.plot(grid, statistics.iqm(scores), **style | dots)[0]
  if band:
    axes.fill_between(grid, low, high, color=_COLOURS[colour], alpha=0.15, linewidth=0)
  marker = "o" if len(grid) < 16 else ""
  return axes.plot(grid, statistics.iqm(scores), marker=marker, markersize=3, **style)[0]


def _downsampled(x: Sequence[float], y: Sequence[float], points: int = _POINTS) -> np.ndarray:
  """This averages a curve down to at most so many `points`, and returns x and y as [2, N]."""
  parts = np.array_split(np.array([x, y], float), min(len(x), points), axis=1)
  return np.stack([part.mean(1) for part in parts], axis=1)


def _label(axes: Axes, panel: Panel, axis: str) -> None:
  for index, (name, value) in enumerate(sorted(panel.references.items(), key=lambda r: r[1])):
    axes.axhline(value, color="#888888", linewidth=0.8, linestyle=(0, (4, 3)), zorder=1)
    place = (0.01 + 0.16 * (index % 2), value)  # Neighbours may be close.
    where = axes.get_yaxis_transform()
    axes.text(*place, printable(name), transform=where, va="bottom", color="#666666", size=8)
  low, high = axes.get_ylim()
  values = [value for seeds in panel.arms.values() for curve in seeds for value in curve["values"]]
  if not any([*values, *panel.references.values()]):
    low, high = -0.05, 1  # A line at 0 then lies at the bottom, clear of the axis.
  axes.set_ylim(min(low, 0), high + 0.03 * abs(high))  # From 0, so noise does not look like change.
  axes.set_title(printable(panel.title), loc="left", fontsize=10)
  axes.set_xlabel(AXES[axis])
  if axis in SEARCH_AXES and any(c["values"] for seeds in panel.arms.values() for c in seeds):
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
  else:
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
  axes.xaxis.set_major_formatter(EngFormatter(sep=""))
  axes.grid(axis="y", color="#eeeeee")
  axes.set_axisbelow(True)
