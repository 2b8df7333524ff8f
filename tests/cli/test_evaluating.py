import json
import re

import pytest

import agentrl_jax
from agentrl_jax import cli
from tests import support


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
  workdir = tmp_path_factory.mktemp("run")
  agentrl_jax.train(support.smoke("method=rloo"), workdir)
  return workdir


def evaluate(capsys, *arguments):
  assert cli.main(["eval", *map(str, arguments), "--json"]) == 0
  return json.loads(capsys.readouterr().out)


def test_one_sample_repeats_the_runs_own_evaluation(workdir, capsys):
  first, last = support.read_rows(workdir / "evaluations.jsonl")
  for flags, row in [(["--step=0"], first), ([], last)]:
    found = evaluate(capsys, workdir, "--samples=1", *flags)
    ours = [found[key] for key in ("step", "success", "turns", "tool_calls", "sampled_tokens")]
    assert ours == [row[key] for key in ("step", "success", "turns", "tool_calls", "policy_tokens")]


def test_greedy_decoding_repeats_the_runs_greedy_success(workdir, capsys):
  summary = json.loads((workdir / "summary.json").read_text())
  for flags, key in [(["--step=0"], "greedy_before"), ([], "greedy_after")]:
    found = evaluate(capsys, workdir, "--samples=1", "--temperature=0", *flags)
    assert found["success"] == summary[key]
  assert "With greedy decoding it was" in (workdir / "report.html").read_text()


def test_samples_differ_unless_greedy(workdir, capsys):
  sampled, greedy = (evaluate(capsys, workdir, f"--temperature={t}") for t in (1, 0))
  assert list(sampled["pass@k"]) == ["1", "2", "4"] and sampled["episodes"] == 64
  assert sampled["pass^k"]["4"] < sampled["success"] < sampled["pass@k"]["4"]
  assert greedy["pass^k"]["4"] == greedy["pass@k"]["4"] == greedy["majority_vote"]
  assert cli.main(["eval", str(workdir), "--k=3"]) == 0
  assert re.search(r"pass@k  [\d.]+% \(k=3\)\n", capsys.readouterr().out)


def test_a_hugging_face_folder_scores_like_the_run_that_it_came_from(workdir, tmp_path, capsys):
  assert cli.main(["export", str(workdir), f"--out={tmp_path / 'model'}"]) == 0
  capsys.readouterr()
  terse = "--config=smoke", "--config.env.instructions=false"
  # Greedy, because the export has no spare rows, and so turns the same luck into other tokens.
  model = evaluate(capsys, tmp_path / "model", *terse, "--temperature=0")
  run = evaluate(capsys, workdir, "--temperature=0")
  assert {key for key in run if run[key] != model[key]} <= {"policy", "step", "seconds"}


def test_mistakes(workdir, capsys):
  for arguments, message in [
    ([workdir, "--k=5"], "Raise --samples"),
    ([workdir, "--top-p=2"], "eval.top_p must be"),
    ([workdir, "--config.model.layers=2"], "the run's own"),
    ([workdir / "absent"], "add --config"),
  ]:
    assert cli.main(["eval", *map(str, arguments)]) == 2 and message in capsys.readouterr().err


def test_transcripts_hold_the_advantages_that_were_trained_on(workdir):
  episodes = [e for path in workdir.glob("episodes/train-*") for e in support.read_rows(path)]
  for start in range(0, len(episodes), 4):
    total = sum(e["reward"] for e in episodes[start : start + 4])
    for episode in episodes[start : start + 4]:
      expected = episode["reward"] - (total - episode["reward"]) / 3
      for turn in episode["turns"]:
        assert turn["advantages"] == pytest.approx([expected] * len(turn["action_tokens"]), 1e-3)
        assert "".join(turn["action_pieces"]).startswith(turn["action"][:8])
  assert any(turn["advantages"][0] for episode in episodes for turn in episode["turns"])
  assert "training, step 3" in (workdir / "report.html").read_text()


def test_weights_and_biases_gets_every_metric_and_one_run_for_a_directory(tmp_path, monkeypatch):
  wandb = pytest.importorskip("wandb", reason="needs the wandb extra")
  for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
    monkeypatch.setenv(f"WANDB_{name}", value)
  logged, log = [], wandb.Run.log
  monkeypatch.setattr(
    wandb.Run, "log", lambda run, row: logged.append((run.id, row)) or log(run, row)
  )
  for steps in (1, 2):
    agentrl_jax.train(support.smoke(f"method=rloo steps={steps} log.wandb=project"), tmp_path)
  wandb.teardown()
  rows = support.read_rows(tmp_path / "metrics.jsonl")
  assert [row for _, row in logged if "metrics/step" in row] == [
    {f"metrics/{name}": value for name, value in row.items()} for row in rows
  ]
  assert len({run for run, _ in logged}) == 1
  assert b"grad_norm" in next(tmp_path.glob("wandb/offline*/*.wandb")).read_bytes()
