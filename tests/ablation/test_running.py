"""Studies through the command line. All but the slow test have a stand-in for the trainer."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from agentrl_jax import cli

ROOT = Path(__file__).parents[2]
STUDY = """
import multiprocessing, sys
from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study
from tests import stand_in

if multiprocessing.parent_process():
  sys.modules["agentrl_jax.training.run"] = stand_in

def get_study():
  rate = "optimizer.learning_rate"
  return Study(
    base=load_config("smoke"),
    arms={"fast": {rate: 0.2}, "slow": {rate: 0.1}},
    seeds=range(5),
    claim="Fast is better.",
    comparisons=[Higher("fast", than="slow")],
    threshold=0.5,
  )
"""


@pytest.fixture
def study(tmp_path):
  for folder in ("studies", "results"):
    (tmp_path / folder).mkdir()
  (tmp_path / "studies/rates.py").write_text(STUDY)
  return [f"--study={tmp_path / 'studies/rates.py'}", f"--workdir={tmp_path / 'work'}"]


def results(tmp_path):
  return json.loads((tmp_path / "work/results.json").read_text())


def calls(tmp_path):
  path = tmp_path / "work/calls"
  return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def ask_for(tmp_path, run, fault):
  (folder := tmp_path / "work/runs" / run).mkdir(parents=True, exist_ok=True)
  (folder / "fault").write_text(fault)


def wait_until(condition, process=None):
  deadline = time.monotonic() + 300
  while not condition():
    assert time.monotonic() < deadline and (not process or process.poll() is None)
    time.sleep(0.02)


def test_failures_are_survived_reported_and_retried(study, tmp_path, capsys):
  ask_for(tmp_path, "fast/seed-0", "raise")
  ask_for(tmp_path, "slow/seed-2", "die")
  assert cli.main(["ablate", *study, "--workers=2"]) == 1
  said, broken = capsys.readouterr().err, results(tmp_path)
  assert "fast, seed 0 failed: ZeroDivisionError" in said and "ended by SIGKILL" in said
  assert "Traceback" in (tmp_path / "work/runs/fast/seed-0/log.txt").read_text()
  assert broken["arms"] == {
    "fast": [None, 0.61, 0.62, 0.63, 0.64],
    "slow": [0.3, 0.31, None, 0.33, 0.34],
  }
  assert broken["verdict"] == "inconclusive" and not list((tmp_path / "results").iterdir())
  assert "&lt;b&gt;oops" in (tmp_path / "work/report.html").read_text()

  for run in ("fast/seed-0", "slow/seed-2"):
    ask_for(tmp_path, run, "")
  assert cli.main(["ablate", *study, "--workers=1"]) == 0
  [(first, _), (second, _)] = calls(tmp_path)[10:]
  assert first == second  # One process made both.
  assert results(tmp_path)["verdict"] == "supported" and not results(tmp_path)["unfinished"]
  assert json.loads((tmp_path / "results/rates.json").read_text()) == results(tmp_path)
  assert "24 (5 of 5 seeds)" in (shown := capsys.readouterr().out) and "+0.300" in shown


def test_shards_make_each_run_once_and_overrides_are_not_recorded(study, tmp_path, capsys):
  flags = [*study, "--config.steps=1", "--seeds=4", "--workers=1"]
  assert cli.main(["ablate", *flags, "--shard=1/2"]) == 0
  assert results(tmp_path)["arms"]["fast"] == [None, None, 0.22, 0.23]
  assert cli.main(["ablate", *flags, "--shard=0/2"]) == 0
  assert results(tmp_path)["arms"]["fast"] == [0.2, 0.21, 0.22, 0.23]
  assert len(calls(tmp_path)) == 8 and not list((tmp_path / "results").iterdir())

  assert cli.main(["ablate", *flags, "--config.optimizer.b1=0.5"]) == 2
  assert "optimizer.b1 was 0.9, now 0.5" in capsys.readouterr().err
  assert results(tmp_path)["design"]["overrides"] == {"steps": "1"}
  assert cli.main(["ablate", *flags, "--config.steps=2", "--shard=1/2"]) == 0
  assert results(tmp_path)["arms"]["fast"] == [None, None, 0.42, 0.43]  # Lengths never mix.


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda n: n.name)
@pytest.mark.slow
@pytest.mark.ci
def test_workers_end_with_their_study_and_a_second_launch_is_refused(
  study, tmp_path, number, capsys, monkeypatch
):
  ask_for(tmp_path, "fast/seed-0", "hang")
  monkeypatch.setenv("JAX_PLATFORMS", "absent")  # The study's own process must start none.
  command = [sys.executable, "-m", "experiments.ablate", *study, "--workers=1"]
  with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE) as process:
    try:
      wait_until(lambda: calls(tmp_path), process)
      assert [cli.main(["ablate", *study, f"--shard=0/{n}"]) for n in (1, 2)] == [2, 2]
    finally:
      process.send_signal(number)
    process.communicate(timeout=60)
  status = Path(f"/proc/{calls(tmp_path)[0][0]}/status")
  wait_until(lambda: not status.exists() or "zombie" in status.read_text())
  assert "already running" in capsys.readouterr().err
  assert process.returncode == (143 if number == signal.SIGTERM else -number)


REAL = """
from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study

def get_study():
  base = load_config("smoke")
  base.steps, base.checkpoint.every, base.eval.every = 30, 4, 10
  arms = {"grpo": {}, "rloo": {"method": "rloo"}}
  return Study(base=base, arms=arms, seeds=[0, 1], comparisons=[Higher(*arms)], score="area")
"""


@pytest.mark.slow
@pytest.mark.ci
def test_a_killed_study_ends_with_the_results_of_an_unbroken_one(tmp_path, monkeypatch):
  monkeypatch.setenv("JAX_PLATFORMS", "cpu")
  monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
  (tmp_path / "study.py").write_text(REAL)
  broken, whole = tmp_path / "broken", tmp_path / "whole"

  def start(workdir):
    flags = [f"--study={tmp_path / 'study.py'}", f"--workdir={workdir}", "--workers=2"]
    return subprocess.Popen([sys.executable, "-m", "experiments.ablate", *flags], cwd=ROOT)

  for moment in ("cold_starts/*/cold_start.jsonl", "runs/rloo/*/checkpoints/8"):
    with start(broken) as process:
      wait_until(lambda moment=moment: any(broken.glob(moment)), process)
      process.kill()
    assert not (broken / "results.json").exists()
  assert [start(workdir).wait() for workdir in (broken, whole)] == [0, 0]
  assert (broken / "results.json").read_bytes() == (whole / "results.json").read_bytes()
  summaries = [[p.read_text() for p in sorted(w.rglob("summary.json"))] for w in (broken, whole)]
  assert summaries[0] == summaries[1] and len(set(summaries[0])) == 4
  assert len(list(whole.glob("cold_starts/*"))) == 2
