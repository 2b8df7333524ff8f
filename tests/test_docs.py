import json
import re
from pathlib import Path

import pytest

import agentrl_jax
from agentrl_jax.config import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_table_of_keys_is_current():
  assert (ROOT / "docs" / "configuration.md").read_text().endswith(reference.table() + "\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_python_snippets_run(page, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  text = page.read_text()
  assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#:]+)[)#]", text))
  for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
    exec(snippet, {})


def test_the_example_environment_runs(tmp_path):
  config = agentrl_jax.load_config(ROOT / "examples" / "own_environment.py")
  config.steps, config.model.layers, config.rollout.tasks, config.eval.tasks = 1, 1, 8, 64
  assert agentrl_jax.train(config, tmp_path)["success_before"] > 0.1


@pytest.mark.parametrize("name", ["own_tool", "own_dataset"])
def test_the_other_examples_learn_to_use_their_tool(name, tmp_path):
  config = agentrl_jax.load_config(ROOT / "examples" / f"{name}.py")
  config.steps, config.model.layers, config.rollout.tasks, config.eval.tasks = 1, 1, 4, 16
  config.cold_start.steps, config.cold_start.learning_rate = 40, 2e-2
  agentrl_jax.train(config, tmp_path)
  assert json.loads((tmp_path / "metrics.jsonl").read_text())["tool_calls/ok"] > 0.3


def test_the_examples_are_short():
  assert all(len(path.read_text().splitlines()) < 40 for path in ROOT.glob("examples/*.*"))
