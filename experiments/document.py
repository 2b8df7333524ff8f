"""python -m experiments.document: rewrites the studies in docs/results.md from their results."""

import json
import re
import textwrap
from pathlib import Path

from agentrl_jax.analysis import figures, tables
from agentrl_jax.analysis.results import Json

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
_GENERATED = re.compile(r"(?<=<!-- studies -->\n).*(?=<!-- end of studies -->)", re.DOTALL)


def all_results() -> dict[str, Json]:
  paths = sorted(ROOT.glob("experiments/results/*.json"))
  return {path.stem: json.loads(path.read_bytes()) for path in paths}


def section(name: str, results: Json) -> str:
  design = results["design"]

  def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)

  parts = [
    f"### `{name}`: {results['verdict']}",
    paragraph(f"**Claim**, after {design['paper']}: {results['claim']}"),
    f"![Held-out {design['metric']} of each arm over training](figures/{name}.svg)",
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
    (folder / f"{name}.svg").write_text(figures.of_results(results, "episodes"), "utf-8")


if __name__ == "__main__":
  main()
