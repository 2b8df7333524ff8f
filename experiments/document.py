"""python -m experiments.document: rewrites the studies in docs/results.md from their results."""

import json
import re
import textwrap
from pathlib import Path

from agentrl_jax.analysis import figures, tables
from agentrl_jax.analysis.results import Json
from agentrl_jax.analysis.runs import AXES, LABELLED

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
_GENERATED = re.compile(r"(?<=<!-- studies -->\n).*(?=<!-- end of studies -->)", re.DOTALL)


def all_results() -> dict[str, Json]:
  paths = sorted(ROOT.glob("experiments/results/*.json"))
  return {path.stem: json.loads(path.read_bytes()) for path in paths}


def figures_of(name: str, results: Json) -> dict[str, str]:
  """The axis of each file."""
  axes = figures.axes_of(results)
  files = {f"{name}.svg": "episodes" if "episodes" in axes else axes[0]}
  if results["design"]["threshold"] is not None:
    files[f"{name}{LABELLED}.svg"] = f"episodes{LABELLED}"
  return {file: axis for file, axis in files.items() if axis in axes}


def section(name: str, results: Json) -> str:
  design = results["design"]

  def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)

  parts = [
    f"### `{name}`: {results['verdict']}",
    paragraph(f"**Claim**, after {design['paper']}: {results['claim']}"),
    *(
      f"![Held-out {design['metric']} of each arm, by {AXES[axis]}](figures/{file})"
      for file, axis in figures_of(name, results).items()
    ),
    paragraph(f"A run's score is its {tables.score_name(design)}."),
    tables.of_scores(results).markdown(),
    tables.of_comparisons(results).markdown(),
    paragraph(f"**Differences from the paper.** {design['differences']}"),
    f"```sh\npython -m experiments.ablate --study=experiments/studies/{name}.py\n```",
  ]
  return "".join(f"\n{part}\n" for part in parts)


def page() -> str:
  sections = "".join(section(name, results) for name, results in all_results().items())
  return _GENERATED.sub(lambda _: sections + "\n", PAGE.read_text("utf-8"))


def main() -> None:
  PAGE.write_text(page(), "utf-8")
  (folder := PAGE.parent / "figures").mkdir(exist_ok=True)
  for name, results in all_results().items():
    for file, axis in figures_of(name, results).items():
      (folder / file).write_text(figures.of_results(results, axis), "utf-8")


if __name__ == "__main__":
  main()
