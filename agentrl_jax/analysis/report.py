"""This module writes a report as one self-contained HTML page with no scripts."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import markupsafe

from agentrl_jax.analysis import cross_play, curves, figures, tables, verdicts, viewer
from agentrl_jax.analysis.collecting import ReportData
from agentrl_jax.analysis.metrics import GREEDY, subsets
from agentrl_jax.analysis.results import Json
from agentrl_jax.analysis.runs import AXES, Run
from agentrl_jax.core import storage
from agentrl_jax.text import shorten
from agentrl_jax.text.terminal import outcome_word, printable

_TRAINING = (
  *("success", "reward", "entropy", "turns", "policy_tokens", "tool_calls", "invalid_turns"),
  *("stop/max_turn_tokens", "stop/max_tokens", "tied_groups", "trained/tokens", "grad_norm"),
  *("learning_rate", "logprob_gap", "kl", "loss/value", "clip_fraction", "curriculum/level"),
  *("router/max_load", "prm/loss", "prm/ranking_accuracy", "prm/progress_auc"),
  *("prm/reward", "prm/reward_of_successes", "prm/reward_of_failures", "critic/loss"),
)
_MAX_CHARACTERS = 20_000  # A longer text on the page has its middle cut out.


def write(data: ReportData, page: Path, *, extras: bool = False) -> None:
  """This writes the report to `page`.

  With `extras`, the figures and tables also go into a folder named after the page.
  """
  results, files, run = data.results, {}, data.only_run
  for axis in figures.axes_of(results):
    files[f"{axis}.svg"] = (
      figures.of_run(run, [results["design"]["metric"], *curves.held_out(run.evaluations)], axis)
      if run
      else figures.of_results(results, axis)
    )
  if tables.named_comparisons(results):
    files["gains.svg"] = figures.of_gains(results)
  training, proxies = {}, {}
  for number, (task, arms) in enumerate(data.runs.items(), 1):
    if panels := _training_panels(arms):
      training[task] = f"training-{number}.svg" if task else "training.svg"
      files[training[task]] = figures.draw(panels, "steps")
    if any(figures.proxy_points(each) for runs in arms.values() for each in runs):
      proxies[task] = f"proxy-{number}.svg" if task else "proxy.svg"
      files[proxies[task]] = figures.of_proxy(arms)
  shown = {"scores": tables.of_scores(results), "comparisons": tables.of_comparisons(results)}
  shown["tuning"] = tables.of_tuning(results)
  for name, table in shown.items():
    files |= {f"{name}.md": table.markdown(), f"{name}.tex": table.latex()} if table.rows else {}

  html = _render(data, files=files, tables=shown, training=training, proxies=proxies)
  storage.write_atomic(page, html.encode())
  if extras:
    page.with_suffix("").mkdir(exist_ok=True)
    for name, text in files.items():
      storage.write_atomic(page.with_suffix("") / name, text.encode() + b"\n")


def write_cross_play(result: Json, page: Path) -> None:
  """This writes a page with only the tables of a result of cross-play."""
  html = _template("cross_play_page.html").render(shown=_cross_play(result))
  storage.write_atomic(page, html.encode())


def _training_panels(arms: Mapping[str, Sequence[Run]]) -> list[figures.Panel]:
  panels, rows = [], (row for runs in arms.values() for run in runs for row in run.metrics)
  for metric in (*_TRAINING, *curves.training(rows), "phase"):
    drawn = {arm: [r.curve(metric, held_out=False) for r in runs] for arm, runs in arms.items()}
    if any(curve["values"] for seeds in drawn.values() for curve in seeds):
      panels.append(figures.Panel(metric, drawn))
  return panels


def _render(data: ReportData, **made: Any) -> str:
  results, design = data.results, data.results["design"]
  furthest = {
    name: max(runs, key=lambda run: (len(run.metrics), bool(run.settings)))
    for name, runs in _by_name(data.runs).items()
  }
  chosen = {name: run for name, run in furthest.items() if run.settings}
  alone = len(chosen) == 1
  settings = {name: run.settings for name, run in chosen.items()} or _by_name(design["settings"])
  keys = [key for key in tables.differing(list(settings.values())) if key != "seed"]
  first: Json = next(iter(settings.values()), {})
  return _template("report.html").render(
    results=results,
    design=design,
    **made,
    overview=_overview(data.only_run) if data.only_run else {},
    warned=[
      (f"{name}, {run.path.name}" if len(runs) > 1 else name, run.warnings)
      for name, runs in _by_name(data.runs).items()
      for run in runs
      if run.warnings
    ],
    axes={axis: AXES[axis] for axis in figures.axes_of(results)},
    score_name=tables.score_name(design),
    rule=verdicts.RULE,
    cross_plays=[
      _cross_play(cross_play.read(path))
      for runs in _by_name(data.runs).values()
      for run in runs
      if (path := run.path / cross_play.FILE).exists()
    ],
    conclusion=tables.conclusion(results) if tables.named_comparisons(results) else "",
    differences=tables.of_settings(settings, keys),
    shared=tables.of_settings({"Value": first}, [key for key in first if key not in keys]),
    samples=[s for name, run in chosen.items() for s in viewer.samples_of(run, name * (not alone))],
  )


def _template(name: str) -> jinja2.Template:
  templates = jinja2.Environment(
    loader=jinja2.PackageLoader("agentrl_jax.analysis"),
    autoescape=True,
    finalize=_as_text,
    trim_blocks=True,
    lstrip_blocks=True,
  )
  templates.filters["data_url"] = _data_url
  templates.globals |= {"outcome_word": outcome_word, "shown_before": viewer.shown_before}
  return templates.get_template(name)


def _cross_play(result: Json) -> dict[str, Any]:
  return {
    "heading": cross_play.heading(result),
    "results": cross_play.against_each(result),
    "pairs": cross_play.of_pairs(result),
    "ratings": cross_play.of_ratings(result),
    "notes": cross_play.notes(result),
  }


def _overview(run: Run) -> dict[str, str]:
  """This returns the task, method, model and result of a run, as far as they are known."""
  get = run.settings.get
  task, model = get("env.name"), get("model.source")
  if task and get("data.train"):
    task = f"{task}, on {get('data.train')}"
  if members := [key.split(".")[2] for key in run.settings if key.startswith("mixture.members.")]:
    task = f"a mixture of {', '.join(dict.fromkeys(members))}"
  if model == "scratch":
    model = f"from scratch, with {get('model.layers')} layer(s) of width {get('model.width')}"
  if get("lora.rank"):
    model = f"{model}, with LoRA of rank {get('lora.rank')}"
  if get("model.quantization") not in (None, "none"):
    model = f"{model} on an {get('model.quantization')} base"
  method = get("method")
  if method and get("advantage.name") != method:
    method = f"{method}, with advantage.name={get('advantage.name')}"
  if get("prm.name", "none") != "none":
    method = f"{method} and prm.name={get('prm.name')}"
  if phases := get("phases"):
    methods = (str(phase.get("method", get("method"))) for phase in phases)
    method = f"{len(phases)} phase(s): {', then '.join(methods)}"
  result = "There is no held-out score yet."
  if scores := curves.change(run.evaluations, "success"):
    count = run.evaluations[-1].get("episodes")
    result = f"Held-out success{f' on {count} tasks' if count else ''} was {scores}."
    if get("eval.temperature") == 0:
      result += " That is with greedy decoding."
    elif greedy := curves.change(run.evaluations, GREEDY):
      result += f" With greedy decoding it was {greedy}."
  if caveat := curves.caveat(run.evaluations):
    result += f" {caveat}"
  elif opponent := get("eval.opponent") or get("roles.opponent"):
    result += f" The opponent was {opponent}." * (opponent != "league")
  if not run.finished:
    result += f" The run has not finished ({run.status})."
  facts = {"Task": task, "Method": method, "Model": model, "Result": result}
  for subset in subsets(run.evaluations[-1] if run.evaluations else {}):
    facts[subset] = f"Held-out success was {curves.change(run.evaluations, f'{subset}/success')}."
  facts |= {name: f"{text}." for name, text in curves.changes(run.evaluations).items() if text}
  return {name: str(text) for name, text in facts.items() if text}


def _by_name(tasks: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
  named = (((task, arm), item) for task, arms in tasks.items() for arm, item in arms.items())
  return {", ".join(filter(None, names)): item for names, item in named}


def _as_text(value: Any) -> Any:
  if type(value) is not str:  # A `Markup` string comes from the template, so it is left whole.
    return value
  return printable(shorten.to_characters(value, _MAX_CHARACTERS))


def _data_url(svg: str) -> Any:
  return markupsafe.Markup("data:image/svg+xml;base64,") + base64.b64encode(svg.encode()).decode()
