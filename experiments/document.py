"""This rewrites the docs' tables and figures of recorded runs: python -m experiments.document

It writes the studies' sections of docs/results.md and their plots from experiments/results/, the
tables of docs/methods.md and the evidence of `agentrl describe` from those, the methods' notes and
experiments/survey.json, and the table of error rates in docs/studies.md.
"""

import argparse
import functools
import json
import re
import textwrap
from pathlib import Path

from agentrl_jax.analysis import figures, tables
from agentrl_jax.analysis.results import Json, rounded, to_bytes, up_to_date
from agentrl_jax.analysis.runs import AXES, LABELLED
from agentrl_jax.analysis.verdicts import Outcome
from agentrl_jax.core import storage
from agentrl_jax.methods import FAMILIES, METHODS, descriptions
from experiments import error_rates, evidence, survey
from experiments.survey_configs import TRIALS

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
METHODS_PAGE = ROOT / "docs" / "methods.md"
STUDIES_PAGE = ROOT / "docs" / "studies.md"
SURVEY = ROOT / "experiments" / "survey.json"
_METHOD_COLUMNS = (
  "| Name | Paper and idea | Departures | Formula from | One run | Where it matters |"
)


@functools.cache
def all_results() -> dict[str, Json]:
  """This returns the recorded results of every study, by its name."""
  paths = sorted(ROOT.glob("experiments/results/*.json"))
  return {path.stem: up_to_date(json.loads(path.read_bytes())) for path in paths}


def figures_of(name: str, results: Json) -> dict[str, str]:
  """This maps the file name of each of a study's plots of curves to the cost on its x-axis."""
  axes, budget = figures.axes_of(results), results["design"].get("budget")
  files = {f"{name}.svg": budget[0] if budget else axes[0]}
  if results["design"]["threshold"] is not None:
    files[f"{name}{LABELLED}.svg"] = f"episodes{LABELLED}"
  return {file: axis for file, axis in files.items() if axis in axes}


def overview(studies: dict[str, Json]) -> str:
  """This returns the table of all studies, and the share of their comparisons left unresolved."""
  rows = [["Study", "Seeds", "Control", *map(str.capitalize, Outcome), "Verdict"], ["---"] * 8]
  total, unresolved = 0, 0
  for name, results in studies.items():
    control = "failed" if results["uninformative"] else "held" if results["controls"] else "none"
    tally, count = results["tally"], len(results["comparisons"])
    seeds = str(len(results["design"]["seeds"]))
    rows.append([f"[`{name}`](#{name})", seeds, control, *tally.values(), _verdict(results)])
    total += count
    unresolved += count if results["uninformative"] else tally[Outcome.UNRESOLVED]
  lines = (f"| {' | '.join(map(str, row))} |" for row in rows)
  share = f"Of the {total} comparisons, {unresolved} ({unresolved / total:.0%}) are unresolved."
  if any(results["uninformative"] for results in studies.values()):
    share += " That counts all those of a study whose control failed."
  return "\n{}\n\n{}\n".format("\n".join(lines), _paragraph(share))


def section(name: str, results: Json) -> str:
  """This returns a study's section of the results page, as Markdown."""
  design = results["design"]
  after = f", after {design['paper']}" * bool(design["paper"])
  control = " A control did not hold, so the outcomes say nothing of it." * results["uninformative"]
  images = [
    f"![Held-out {design['metric']} of each arm, by {AXES[axis]}](figures/{file})"
    for file, axis in figures_of(name, results).items()
  ]
  scores = tables.of_scores(results, each_seed=False).markdown()
  parts = [
    f"### `{name}`",
    _paragraph(
      f"**{_verdict(results).capitalize()}.** The claim{after}: {results['claim']}{control} "
      f"A run's score is its {tables.score_name(design)}."
    ),
    tables.of_comparisons(results).markdown(),
    "\n".join([*images, f"![Each seed's gain in each comparison](figures/{name}_gains.svg)"]),
    "<details><summary>Each arm's score, and the study's set-up</summary>",
    scores,
    tuned.markdown() if (tuned := tables.of_tuning(results)).rows else "",
    _paragraph(design["differences"]),
    "</details>",
  ]
  return "".join(f"\n{part}\n" for part in parts if part)


def _verdict(results: Json) -> str:
  return "uninformative" if results["uninformative"] else results["verdict"]


def _paragraph(text: str) -> str:
  return textwrap.fill(text, 100, break_on_hyphens=False)


def _filled(path: Path, name: str, text: str) -> str:
  """This returns a page with `text` between the two comments that bear `name`."""
  generated = f"(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)"
  return re.sub(generated, lambda _: text + "\n", path.read_text("utf-8"), flags=re.DOTALL)


def page() -> str:
  """This returns the results page, with the studies' sections generated anew."""
  sections = "".join(section(name, results) for name, results in all_results().items())
  return _filled(PAGE, "studies", overview(all_results()) + sections)


def studies_page() -> str:
  """This returns the page on studies, with the rule's error rates simulated anew."""
  return _filled(STUDIES_PAGE, "error rates", f"\n{error_rates.table().markdown()}\n")


def evidence_of_methods() -> dict[str, Json]:
  """This returns each method's command, the result of that run, and what the studies show."""
  scores = json.loads(SURVEY.read_bytes())
  return {
    name: {
      "command": survey.command_of(name),
      "run": _one_run(name, *scores[name]),
      "studies": evidence.findings(name, all_results()),
    }
    for name in METHODS
  }


def methods_page() -> str:
  """This returns the methods page, with each family's table generated anew."""
  shown, lines = evidence_of_methods(), []
  for family, methods in FAMILIES.items():
    lines += ["", f"## {family}", "", _METHOD_COLUMNS, "| --- " * 6 + "|"]
    for name, method in methods.items():
      note, own = descriptions.notes()[name], shown[name]
      cells = f"{method.paper}. {note['summary']}", note["departures"], note["source"], own["run"]
      lines.append(f"| `{name}` | {' | '.join(cells)} | {' '.join(own['studies'])} |")
  return _filled(METHODS_PAGE, "methods", "\n".join(lines) + "\n")


def _one_run(method: str, before: float, after: float) -> str:
  trial = TRIALS.get(method)
  task = f"`{trial.config}`" if trial else survey.task_of(method)[0]
  if trial and trial.metric != "success":
    return f"{task}: `{trial.metric}` {before:.2f} to {after:.2f}"
  return f"{task}: {before:.0%} to {after:.0%}"


def record_survey(workdir: Path) -> None:
  """This records the scores before and after training, for the methods of a finished survey."""
  results = json.loads((workdir / "results.json").read_bytes())
  if results["unfinished"]:
    raise SystemExit(f"The survey in {workdir} has unfinished runs.")
  scores = json.loads(SURVEY.read_bytes())
  for name, [path] in json.loads((workdir / "study.json").read_bytes())["runs"][""].items():
    rows = (workdir / path / "evaluations.jsonl").read_bytes().splitlines()
    metric = TRIALS[name].metric if name in TRIALS else "success"
    scores[name] = [json.loads(rows[index])[metric] for index in (0, -1)]
  in_order = {name: scores[name] for name in METHODS if name in scores}
  storage.write_atomic(SURVEY, to_bytes(rounded(in_order)))


def main() -> None:
  """This writes the three pages, the evidence and the plots."""
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--survey", type=Path, help="first record the run of either survey")
  if workdir := parser.parse_args().survey:
    record_survey(workdir)
  METHODS_PAGE.write_text(methods_page(), "utf-8")
  descriptions.EVIDENCE.write_text(json.dumps(evidence_of_methods(), indent=1) + "\n", "utf-8")
  PAGE.write_text(page(), "utf-8")
  STUDIES_PAGE.write_text(studies_page(), "utf-8")
  (folder := PAGE.parent / "figures").mkdir(exist_ok=True)
  for name, results in all_results().items():
    (folder / f"{name}_gains.svg").write_text(figures.of_gains(results), "utf-8")
    for file, axis in figures_of(name, results).items():
      (folder / file).write_text(figures.of_results(results, axis), "utf-8")


if __name__ == "__main__":
  main()
