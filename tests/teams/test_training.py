"""Teams in the real loop."""

import pytest

import agentrl_jax
from tests import support

pytestmark = pytest.mark.slow


def last_and_first(name, workdir, overrides=""):
  config = support.config_with(name, f"log.progress=false {overrides}")
  agentrl_jax.train(config, workdir)
  first, *_, last = support.read_rows(workdir / "evaluations.jsonl")
  return last, first


# The least gains are about half of what the seed 100 showed.
@pytest.mark.parametrize(
  ("name", "gains"),
  [
    ("comas", {"info/accuracy": 0.2}),
    ("cory", {"set/alone/success": 0.15}),
    ("mars2", {"success": 0.15, "info/fresh_success": 0.2}),
    ("mars_sql", {"info/validator_success": 0.15, "role/grounder/reward": 0.25}),
  ],
)
def test_each_config_learns(name, gains, tmp_path):
  last, first = last_and_first(name, tmp_path)
  for metric, least in gains.items():
    assert last[metric] - first[metric] > least


# These vary more between seeds. The least gains are about half the mean in `team_pipelines`.
@pytest.mark.parametrize(("name", "least"), [("coda", 0.09), ("read", 0.24)])
def test_each_noisier_config_learns_on_average(name, least, tmp_path):
  runs = [last_and_first(name, tmp_path / str(seed), f"seed={seed}") for seed in range(3)]
  gains = [last["success"] - first["success"] for last, first in runs]
  assert sum(gains) / len(gains) > least
