import json
import re
from pathlib import Path

import pytest

import agentrl_jax
from agentrl_jax import cli
from agentrl_jax.config import loading, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors_of(page):
  headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
  return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_table_of_keys_is_current():
  assert (ROOT / "docs" / "configuration.md").read_text().endswith(reference.table() + "\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
  for link, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
    assert (target := page.parent / link if link else page).exists()
    assert not anchor or anchor in anchors_of(target)


@pytest.mark.parametrize(
  "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda page: page.name
)
@pytest.mark.slow
@pytest.mark.ci
def test_python_snippets_run(page, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
    exec(snippet, {})


@pytest.mark.slow
@pytest.mark.ci
def test_the_example_environment_runs(tmp_path):
  config = agentrl_jax.load_config(ROOT / "examples" / "own_environment.py")
  config.steps, config.model.layers, config.rollout.tasks, config.eval.tasks = 1, 1, 8, 64
  assert agentrl_jax.train(config, tmp_path)["success_before"] > 0.1


@pytest.mark.parametrize("name", ["own_tool", "own_dataset"])
@pytest.mark.slow
@pytest.mark.ci
def test_the_other_examples_learn_to_use_their_tool(name, tmp_path):
  config = agentrl_jax.load_config(ROOT / "examples" / f"{name}.py")
  config.steps, config.model.layers, config.rollout.tasks, config.eval.tasks = 1, 1, 4, 16
  config.cold_start.steps, config.cold_start.learning_rate = 40, 2e-2
  agentrl_jax.train(config, tmp_path)
  assert json.loads((tmp_path / "metrics.jsonl").read_text())["tool_calls/ok"] > 0.3


@pytest.mark.slow
@pytest.mark.ci
def test_the_guide_to_your_own_method_is_its_example_and_that_study_runs(tmp_path, monkeypatch):
  monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # For the worker, as in conftest.py.
  monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
  example = ROOT / "examples" / "own_method.py"
  code = example.read_text().partition("\n\n")[2]
  assert code in (ROOT / "docs" / "own_method.md").read_text() and code.count("\n") < 30
  smoke = loading.flatten(agentrl_jax.load_config("smoke"))
  own = loading.flatten(agentrl_jax.load_config("two_hops"))
  small = [f"--config.{key}={value}" for key, value in smoke.items() if value != own[key]]
  flags = [f"--study={example}", f"--workdir={tmp_path}", "--seeds=1", "--workers=1"]
  assert cli.main(["ablate", *flags, *small]) == 0
  assert list(json.loads((tmp_path / "results.json").read_text())["arms"]) == ["GRPO", "median"]
  summaries = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/*/summary.json")]
  assert len({summary["params_sha256"] for summary in summaries}) == 2


def test_the_examples_are_short():
  assert all(len(path.read_text().splitlines()) < 40 for path in ROOT.glob("examples/*.*"))
