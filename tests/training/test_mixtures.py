"""These tests train on mixtures and in phases, with evaluation sets and the user's metrics."""

import json
import math
import shutil

import pytest

import agentrl_jax
from agentrl_jax import cli
from agentrl_jax.envs import Mixture
from agentrl_jax.envs.diagnostics.lookup import Lookup
from agentrl_jax.records import Group
from agentrl_jax.training.evaluator import why_failed
from agentrl_jax.training.loop import Loop
from agentrl_jax.training.measuring import Measurer
from tests import support
from tests.training.test_monitor import BROKEN


def trains(test):
  return pytest.mark.slow(pytest.mark.ci(test))


def letters(episode):
  return len(episode.turns[0].text)


def small_mixture(overrides=""):
  small = "steps=6 rollout.tasks=6 rollout.group_size=4 eval.tasks=12 eval.every=2 model.width=32"
  small += " model.mlp_width=64 learner.micro_batch_tokens=256 log.progress=false checkpoint.keep=9"
  small += " cold_start.steps=30 cold_start.learning_rate=2e-2"
  return support.config_with("mixture", f"{small} {overrides}")


def logs_of(run):
  timed = ("time/", "tokens_per_second")
  rows = (row for path in sorted(run.glob("*.jsonl")) for row in support.read_rows(path))
  return [{name: x for name, x in row.items() if not name.startswith(timed)} for row in rows]


def resumed_from(step, run, config):
  """This resumes a copy of a finished run, as if it had been killed before its next checkpoint."""
  copy = shutil.copytree(run, run.with_name(f"from-{step}"))
  assert (copy / "checkpoints" / str(step)).exists()
  for later in (x for x in (copy / "checkpoints").glob("[0-9]*") if int(x.name) > step):
    shutil.rmtree(later)
  return agentrl_jax.train(config, copy), logs_of(copy)


def groups_of(*episodes):
  """This gives the episodes to the members a and b in turn."""
  tasks = Mixture({"a": Lookup(), "b": Lookup()}).tasks("eval")
  return [Group(task, (episode,)) for task, episode in zip(tasks, episodes, strict=False)]


def test_the_users_metrics_are_means_over_the_episodes_that_give_a_number(caplog):
  episodes = [support.tool_episode(tokens=n, won=n == 1) for n in (1, 2, 3, 6)]
  functions = {
    "tokens": lambda episode: episode.policy_tokens,
    "if_lost": lambda episode: None if episode.success else episode.policy_tokens > 2,
    "broken": lambda episode: "3",
  }
  row = Measurer(functions)(groups_of(*episodes, BROKEN))
  assert [row[f"{x}custom/tokens"] for x in ("", "member/a/", "member/b/")] == [3, 2, 4]
  assert row["custom/if_lost"] == 2 / 3 and math.isnan(row["custom/broken"])
  assert (row["member/a/success"], row["member/b/success"]) == (1 / 3, 0)
  assert caplog.text.count("log.metrics.broken leaves out") == 1


def test_one_member_that_fails_is_named_though_most_episodes_are_sound():
  fine = support.tool_episode()
  reason = why_failed({"": groups_of(fine, fine), "hard": groups_of(fine, BROKEN, fine)})
  assert reason.startswith("In evaluation of set hard member b, 1 of 1 episodes failed")


@trains
def test_a_mixture_resumes_exactly_and_reports_each_member_and_set(tmp_path, capsys):
  weights = "mixture.weights.locks=[(0,0),(4,3)] curriculum.pool=5 checkpoint.every=3"
  plain = agentrl_jax.train(small_mixture(weights), tmp_path / "plain")
  more = "eval.sets.few.env.name=lookup eval.sets.few.env.lookup.keys=2 eval.sets.few.eval.tasks=5"
  config = small_mixture(f"{weights} {more} checkpoint.best=set/few/custom/letters")
  config.log.metrics = {"letters": letters}
  summary = agentrl_jax.train(config, run := tmp_path / "run")
  assert summary["params_sha256"] == plain["params_sha256"]
  assert resumed_from(3, run, config) == (summary, logs_of(run))

  rows, last = support.read_rows(run / "metrics.jsonl"), logs_of(run)[-7]
  assert [row.get("member/locks/episodes") for row in rows[::5]] in ([None, 12], [None, 16])
  assert "member/lookup/custom/letters" in rows[0]
  counts = {name: each["eval_episodes"] for name, each in summary["subsets"].items()}
  assert counts == {"member/locks": 4, "member/lookup": 4, "member/tool_chain": 4, "set/few": 5}
  assert "set/few" in (run / "report.html").read_text()

  assert cli.main(["eval", str(run), "--samples=1", "--json"]) == 0
  scores = json.loads(capsys.readouterr().out)["subsets"]
  for name in counts:
    for metric in ("success", "custom/letters"):
      assert scores[name][metric] == pytest.approx(last[f"{name}/{metric}"])


@pytest.mark.slow
def test_phases_that_change_nothing_and_keep_their_schedules_give_the_plain_run(tmp_path):
  settings = "optimizer.schedule=cosine"
  plain = agentrl_jax.train(small_mixture(settings), tmp_path / "plain")["params_sha256"]
  settings += " phases.0.steps=3 phases.1.reset_schedules=false"
  assert agentrl_jax.train(small_mixture(settings), tmp_path / "a")["params_sha256"] == plain
  reset = small_mixture(f"{settings} phases.1.reset_optimizer=true")
  assert agentrl_jax.train(reset, tmp_path / "b")["params_sha256"] != plain


@trains
def test_phases_change_the_method_and_the_tasks_and_resume_exactly(tmp_path, monkeypatch):
  config = small_mixture("loss.kl_coef=0.1 optimizer.warmup_steps=2 checkpoint.every=1")
  config.phases = [
    {"steps": 2, "mixture.weights": {"locks": 0}},
    {"steps": 2, "method": "oprl", "reset_reference": True, "reset_optimizer": True},
    {"steps": 2, "method": "ppo", "env.name": "lookup", "loss.value_warmup": 1},
  ]
  summary = agentrl_jax.train(config, run := tmp_path / "run")
  rows = support.read_rows(run / "metrics.jsonl")

  def steps_with(metric):
    return [row["step"] for row in rows if metric in row]

  assert [row["phase"] for row in rows] == [0, 0, 1, 1, 2, 2]
  assert [row["learning_rate"] for row in rows] == pytest.approx([1e-3, 2e-3] * 3)
  assert steps_with("member/locks/success") == steps_with("prm/weight") == [3, 4]
  assert steps_with("member/lookup/success") == [1, 2, 3, 4] and steps_with("loss/value") == [5, 6]
  assert steps_with("kl") == [1, 2, 3, 4, 6]  # The critic's warm-up counts from its phase's start.
  assert [rows[index]["kl"] < 1e-9 for index in range(4)] == [True, False, True, False]
  for step in (2, 3, 4):
    assert resumed_from(step, run, config) == (summary, logs_of(run))

  messages = [{"role": "user", "content": "ba"}, {"role": "assistant", "content": "A"}]
  assert agentrl_jax.load_prm(run, 4).score(messages).steps != [0]
  with pytest.raises(agentrl_jax.InputError, match="has no PRM"):
    agentrl_jax.load_prm(run)

  def failing(self, step, *others, work=Loop.step):
    return work(self, step, *others) if step.number != 3 else 1 / 0

  config.checkpoint.every, config.checkpoint.keep = 0, 1
  with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
    patch.setattr(Loop, "step", failing)  # This is after the second phase has reset the states.
    agentrl_jax.train(config, tmp_path / "broken")
  assert agentrl_jax.train(config, tmp_path / "broken") == summary
  assert {"0", "2", "4", "6"} <= {x.name for x in (tmp_path / "broken" / "checkpoints").iterdir()}
