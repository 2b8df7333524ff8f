"""The search of a grid on made-up scores, and tuned studies with a stand-in for the trainer."""

import json
import math
import shutil

import numpy as np
import pytest

import agentrl_jax
from agentrl_jax import InputError, cli, load_config
from agentrl_jax.ablation import Study, Tune, grids, workers
from agentrl_jax.ablation.plan import Plan, config_of_run
from agentrl_jax.config import validation
from agentrl_jax.core.saved_steps import step_of
from agentrl_jax.training import run
from tests import stand_in, support

RATE = "optimizer.learning_rate"


def searched(values, score, widenings=4, allows=lambda point: True):
  """Returns the best point, its edges, and the values of the points that were tried, in order."""
  search, tried, scores = grids.search(values, widenings, allows), [], None
  while True:
    try:
      points = [tuple(point.values()) for point in search.send(scores)]
    except StopIteration as end:
      assert len(set(tried)) == len(tried)
      return *end.value, tried
    tried, scores = tried + points, [score(*point) for point in points]


@pytest.mark.parametrize(
  ("given", "peak", "limits", "added", "best", "edge"),
  [
    ([1e-3, 2e-3, 4e-3], 2e-3, (0, 1), [], 2e-3, None),
    ([4e-3, 1e-3, 2e-3], 8e-3, (0, 1), [8e-3, 1.6e-2], 8e-3, None),
    ([1e-4, 3e-4], 3e-5, (0, 1), [3.33e-5, 1.11e-5], 3.33e-5, None),
    ([0.1, 0.2, 0.3], 0.41, (0, 1), [0.4, 0.5], 0.4, None),
    ([0.1, 0.2, 0.3], -1, (0, 1), [0.0], 0.0, "limit"),
    ([0.1, 0.2, 0.3], 0.06, (1e-9, 1), [0.05, 0.025], 0.05, None),
    ([0.0, 0.01, 0.1], 0.9, (0, math.inf), [1.0, 10.0], 1.0, None),
    ([0.8, 0.9, 0.97], 2, (0, 1), [1.0], 1.0, "limit"),
    ([0.9, 0.99], 0.994, (0, 0.9999), [0.995, 0.9975], 0.995, None),
    ([2, 4, 8], 0, (1, math.inf), [1], 1, "limit"),
    ([4, 10, 16], 0, (2, math.inf), [2], 2, "limit"),
    ([2, 3], 6, (1, math.inf), [4, 5, 6, 7], 6, None),
    ([1.0, 2.0, 4.0], 999, (0, math.inf), [8, 16, 32, 64], 64, "widenings"),
  ],
)
def test_a_grid_widens_until_its_best_value_is_inside(given, peak, limits, added, best, edge):
  found, edges, tried = searched(
    {"x": given}, lambda x: -abs(x - peak), allows=lambda p: limits[0] <= p["x"] <= limits[1]
  )
  assert (found["x"], edges.get("x")) == (best, edge) and type(found["x"]) is type(given[0])
  assert sorted(tried[: len(given)]) == sorted(zip(given))
  assert tried[len(given) :] == list(zip(added))


def test_a_plateau_ends_the_search_and_names_are_not_widened():
  assert searched({"x": [1, 2, 4]}, lambda x: 0)[:2] == ({"x": 2}, {})
  assert searched({"x": [1, 2, 4, 8, 16]}, lambda x: min(x, 8))[:2] == ({"x": 8}, {})
  best, edges, tried = searched({"x": [1, 2, 4]}, lambda x: min(x, 8))
  assert (best, edges, tried[3:]) == ({"x": 8}, {}, [(8,), (16,)])
  best, edges, tried = searched({"x": ["a", "b", "c"], "y": [3]}, lambda x, y: x == "c")
  assert (best, edges, len(tried)) == ({"x": "c", "y": 3}, {}, 3)


def test_several_keys_end_at_a_point_whose_neighbours_were_all_tried():
  def score(rate, epochs):  # A ridge: fewer epochs want a higher rate.
    return -(math.log2(rate * epochs / 16) ** 2) / 8 - math.log2(epochs / 2) ** 2

  best, edges, tried = searched({"rate": [1.0, 2.0, 4.0], "epochs": [2, 4, 8]}, score)
  assert (best, edges) == ({"rate": 8.0, "epochs": 2}, {})
  assert {(4, 2), (16, 2), (8, 1), (8, 4)} <= set(tried) and len(tried) < 5 * 4
  assert len(searched({"x": [1, 2, 4], "y": [1, 2, 4]}, lambda x, y: x == y == 2)[2]) == 5


@pytest.mark.parametrize(
  ("arguments", "message"),
  [
    ({"values": {RATE: 0.1}}, "A grid is a list"),
    ({"values": {RATE: [0.1, math.nan]}}, "values has nan"),
    ({"values": {RATE: [0.1, 0.1]}}, "each value once"),
    ({"values": {"seed": range(2)}}, "Leave out `seed`"),
    ({"seeds": [4, 5]}, "seeds of its own"),
    ({"by_arm": {"c": {RATE: np.geomspace(1, 4, 3)}}}, "'c', which is not one of its arms"),
    ({"like": {"a": "b", "b": "a"}}, "like each other"),
    ({"widenings": -1}, "widenings has -1"),
  ],
)
def test_mistakes_in_a_tune(arguments, message):
  with pytest.raises(InputError, match=message):
    Study(
      base=load_config("smoke"), arms={"a": {}, "b": {}}, tune=Tune(**{"values": {}} | arguments)
    )


class InlineWorker(workers.Worker):
  """Makes each run in this process, which saves starting another."""

  def __init__(self, plan, workdir, index, count):
    self.index, self._where = index, (Plan(plan.path, plan.overrides), workdir)
    self.pipe, self._child = workers.multiprocessing.Pipe()

  def begin(self, plan, job, **options):
    super().begin(plan, job, **options)
    self._child.send(workers._run_job(*self._where, *self._child.recv()))

  def close(self):
    self.pipe.close()
    self._child.close()


@pytest.fixture
def ablate(tmp_path, monkeypatch):
  """Runs a study of the stand-in, whose best rate is `loss.kl_coef`, and returns what it made."""
  monkeypatch.setattr(workers, "Worker", InlineWorker)
  monkeypatch.setattr(workers.os, "dup2", lambda *_: None)
  monkeypatch.setattr(run, "run", stand_in.run)

  def command(arguments, *flags, status=0):
    (tmp_path / "s.py").write_text(
      "from agentrl_jax import load_config\nfrom agentrl_jax.ablation import *\n"
      f"RATE, BEST = {RATE!r}, 'loss.kl_coef'\n"
      f"def get_study():\n  return Study(base=load_config('smoke'), seeds=[0], {arguments})"
    )
    (calls := tmp_path / "w/calls").unlink(missing_ok=True)
    where = [f"--study={tmp_path / 's.py'}", f"--workdir={tmp_path / 'w'}", "--workers=1"]
    assert cli.main(["ablate", *where, *flags]) == status
    lines = calls.read_text().splitlines() if calls.exists() else []
    return [line.partition("/w/")[2] for line in lines]

  return command


def found(tmp_path):
  return {
    x["arm"]: x for x in json.loads((tmp_path / "w/results.json").read_text())["design"]["tuning"]
  }


def test_a_study_tunes_each_arm_and_then_reports_other_seeds(ablate, tmp_path, capsys):
  arms = "{'a': {BEST: 0.04}, 'b': {BEST: 0.8}, 'twin': {BEST: 0.02}, 'set': {RATE: 0.1}}"
  by_arm = "{'twin': {'learner.epochs': [1, 2]}}"
  tune = f"Tune({{RATE: [0.01, 0.02]}}, [1], {by_arm}, like={{'twin': 'a'}}, widenings=2)"
  made = ablate(study := f"arms={arms}, tune={tune}")
  assert made[-4:] == [f"runs/{arm}/seed-0" for arm in ("a", "b", "twin", "set")]
  assert made[-5] == "tuning/twin/learning_rate=0.04_epochs=2/seed-1" and len(made) == 14
  assert {arm: (x["values"], x["edges"]) for arm, x in found(tmp_path).items()} == {
    "a": ({RATE: 0.04}, {}),
    "b": ({RATE: 0.08}, {RATE: "widenings"}),
    "twin": ({RATE: 0.04, "learner.epochs": 1}, {"learner.epochs": "limit"}),
  }
  scores = [(x["values"][RATE], *x["scores"]) for x in found(tmp_path)["a"]["points"]]
  assert scores == [(0.01, 0.085), (0.02, 0.16), (0.04, 0.31), (0.08, 0.16)]
  results = (tmp_path / "w/results.json").read_text()
  assert json.loads(results)["arms"] == {"a": [0.3], "b": [0.03], "twin": [0.15], "set": [0.3]}
  said = capsys.readouterr()
  assert f"{RATE}=0.08 (still at the grid's edge)" in said.out and "2 point(s), like a" in said.out
  assert "learner.epochs=1 (its limit)" in (tmp_path / "w/report.html").read_text()
  assert f"for b, the best {RATE} is 0.08, which is still at the edge" in said.err
  assert (
    config_of_run(tmp_path / "s.py", tmp_path / "w/runs/b/seed-0").optimizer.learning_rate == 0.08
  )

  shutil.rmtree(tmp_path / "w/tuning")  # What was found is stored.
  assert ablate(study) == [] and (tmp_path / "w/results.json").read_text() == results
  assert ablate(study, "--seeds=2", "--shard=7/8") == ["runs/set/seed-2"]  # Seed 1 was tuned on.


def test_a_key_that_a_task_sets_is_not_tuned_there(ablate):
  tasks = "{'free': {}, 'fixed': {RATE: 0.5}}"
  made = ablate(
    f"arms={{'a': {{BEST: 0.1}}}}, tasks={tasks}, tune=Tune({{RATE: [0.05, 0.1, 0.2]}}, [7])"
  )
  assert [path.split("/")[:2] for path in made[:-2]] == [["tuning", "free"]] * 3


def test_only_the_tuning_has_its_settings(ablate, tmp_path):
  tune = "Tune({RATE: [0.05, 0.1]}, [7], settings={BEST: 0.05}, widenings=0)"
  ablate(f"arms={{'a': {{BEST: 0.1}}}}, tune={tune}")
  assert found(tmp_path)["a"]["values"] == {RATE: 0.05}
  assert (
    json.loads((tmp_path / "w/runs/a/seed-0/config.json").read_text())["loss"]["kl_coef"] == 0.1
  )


def test_a_diverged_run_loses_and_an_outage_decides_nothing(ablate, tmp_path, capsys):
  study = "arms={'a': {BEST: 0.01}}, tune=Tune({RATE: [0.001, 0.01, 1]}, [7])"
  (down := tmp_path / "w/tuning/a/learning_rate=0.01/seed-7").mkdir(parents=True)
  (down / "fault").write_text("outage")
  assert len(ablate(study, status=3)) == 3 and not (tmp_path / "w/runs").exists()
  assert "Tuning cannot choose without a, learning_rate=0.01, seed 7" in capsys.readouterr().err
  (down / "fault").unlink()
  assert len(ablate(study)) == 3  # The run that had finished is not made again.
  record = found(tmp_path)["a"]
  assert record["values"] == {RATE: 0.01} and record["points"][-1]["scores"] == [None]
  assert "so its point lost: the gradient" in record["troubles"][0] in capsys.readouterr().err


def test_the_lowest_of_another_metric_and_an_override_of_a_tuned_key(ablate, tmp_path):
  grid = "{RATE: [0.1, 0.2], 'learner.epochs': [1, 2], 'prm.weight': [1, 2]}"
  tune = f"Tune({grid}, [7], metric='reward', lowest=True, widenings=0)"
  study = f"arms={{'a': {{BEST: 0.1}}}}, metric='turns', tune={tune}"
  assert len(ablate(study, f"--config.{RATE}=0.1", "--config.prm.weight=1")) == 3
  assert found(tmp_path)["a"]["values"] == {"learner.epochs": 2}


@pytest.mark.parametrize(
  ("tune", "message"),
  [
    ("{'optimizer.lr': [1, 2]}", "Did you mean optimizer.learning_rate?"),
    ("{'learner.epochs': [0, 1]}", "learner.epochs must be an integer, 1 or more"),
    ("{'prm.weight': [1, 2]}", "tunes prm.weight, but each arm sets it or has no part"),
    ("{RATE: [1, 2]}, metric='sucess'", "not reward/PART or among"),
  ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(tune, message, ablate, tmp_path, capsys):
  ablate(f"arms={{'a': {{}}}}, tune=Tune({tune})", status=2)
  assert message in capsys.readouterr().err and not (tmp_path / "w").exists()


def test_tuning_in_which_every_run_diverges_is_an_error(ablate, capsys):
  ablate("arms={'a': {BEST: 0.01}}, tune=Tune({RATE: [1, 2, 4]}, [7])", status=2)
  assert "No point that tuning tried for a has a score" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("kl_coef", [pytest.param(0, marks=pytest.mark.ci), 0.1])
def test_a_run_that_keeps_only_its_scores_equals_a_whole_one(kl_coef, tmp_path, monkeypatch):
  config = load_config("smoke")
  config.eval.every, config.checkpoint.every, config.loss.kl_coef = 1, 2, kl_coef
  config.cold_start.steps, config.loss.entropy_coef, config.log.progress = 4, 0.1, False
  whole = agentrl_jax.train(config, tmp_path / "whole")

  def lean(name):
    resolved = validation.resolve(config)
    return run.run(resolved, tmp_path / name, tmp_path / "shared", scores_only=True)

  def evaluations(name):
    return support.read_rows(tmp_path / name / "evaluations.jsonl")

  assert lean("first") == whole and evaluations("first") == evaluations("whole")
  assert not [*tmp_path.glob("first/checkpoints"), *tmp_path.glob("first/report.html")]
  with pytest.raises(InputError, match="kept no weights"):
    step_of(tmp_path / "first", None)

  config.steps = 1  # A longer run starts again, and one that was stopped resumes.
  lean("second")
  config.steps, record = 3, run.Monitor.record

  def stopping(monitor, step, result):
    record(monitor, step, result)
    assert step.number != 1

  with monkeypatch.context() as patch, pytest.raises(AssertionError):
    patch.setattr(run.Monitor, "record", stopping)
    lean("second")
  assert (tmp_path / "second/checkpoints/1").exists()
  assert lean("second") == whole and evaluations("second") == evaluations("whole")
