"""Whole runs with a process reward model, and what is done with it afterwards."""

import dataclasses
import functools
import json
import os
import re
import shutil
import signal

import numpy as np
import pytest

import agentrl_jax
from agentrl_jax import InputError, cli
from agentrl_jax.config.validation import resolve
from agentrl_jax.envs import Environment, GraphSearch
from agentrl_jax.methods import METHODS
from agentrl_jax.prm import Assessment, ProcessReward, on_turn_ends
from agentrl_jax.prm.trainer import PrmTrainer
from agentrl_jax.training.run import run
from tests import support

pytestmark = [pytest.mark.slow, pytest.mark.ci]  # Each of these makes whole runs.
PRMS = [name for name, method in METHODS.items() if "prm.name" in method.settings]
BASES = {"grpo": "grpo", "rloo": "rloo", "gae": "ppo"}
LEARNED = ["oprl", "prime", "spa_rl", "math_shepherd", "pav", "cooper"]
LEARNED += ["rudder", "ridge", "linear_probe"]
EXTRA = {
  "ppr": f"prm.judge={__name__}:judge",
  "atom_searcher": f"prm.judge={__name__}:judge rollout.workers=2",
  "agent_evolver": f"prm.judge={__name__}:judge",
  "text2grad": f"prm.judge={__name__}:critic loss.kl_coef=0 advantage.lam=1",
  "dr_irl": "prm.dr_irl.scaling=false",  # That acts at any weight.
  "math_shepherd": "prm.rollouts=2 prm.forked_episodes=2",
  "pav": "prm.rollouts=2 prm.prover=start prm.updates=2",
}


def judge(episode):
  return [float(bool(turn.progressed)) for turn in episode.turns]


def critic(episode):
  return {"good": [turn.text for turn in episode.turns if turn.progressed], "poor": []}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
  """Runs share their cold start. Without a `workdir`, equal settings are run once."""
  root = tmp_path_factory.mktemp("prms")

  @functools.cache
  def train(overrides, workdir=None):
    workdir = workdir or tmp_path_factory.mktemp("run")
    config = support.smoke(f"optimizer.decay_steps=4 optimizer.learning_rate=3e-3 {overrides}")
    return workdir, run(resolve(config), workdir, root)["params_sha256"]

  return train


def settings(name):
  return f"{'method' if name in METHODS else 'prm.name'}={name} {EXTRA.get(name, '')}"


def rows(workdir, name="metrics"):
  return support.read_rows(workdir / f"{name}.jsonl")


def prm_checksums(workdir, step):
  manifest = json.loads((workdir / f"checkpoints/{step}/manifest.json").read_text())
  return [manifest[name]["checksums"] for name in ("prm_params", "prm_optimizer")]


@pytest.mark.parametrize("name", PRMS)
def test_it_changes_the_update_and_at_weight_zero_it_does_not(name, train):
  _, outcome_only = train(f"method={BASES[METHODS[name].settings['advantage.name']]}")
  assert train(f"{settings(name)} prm.weight=0")[1] == outcome_only
  workdir, weights = train(settings(name))
  assert weights != outcome_only
  assert all(0 <= row["prm/progress_auc"] <= 1 for row in rows(workdir, "evaluations"))
  assert {"prm/reward_of_failures", "prm/ranking_accuracy"} < set(rows(workdir)[0])


@pytest.mark.parametrize("name", LEARNED)
def test_it_learns_and_resumes_exactly(name, train, tmp_path):
  unbroken, weights = train(settings(name))
  assert prm_checksums(unbroken, 0)[0] != prm_checksums(unbroken, 3)[0]
  train(f"{settings(name)} steps=2", tmp_path)
  assert train(settings(name), tmp_path)[1] == weights
  assert prm_checksums(tmp_path, 3) == prm_checksums(unbroken, 3)
  assert rows(tmp_path, "evaluations")[-1] == rows(unbroken, "evaluations")[-1]


def test_any_estimator_takes_any_prm_and_a_frozen_one_stays(train):
  workdir, weights = train("method=ppo prm.name=oprl prm.learning_rate=0")
  assert weights != train("method=ppo")[1]
  assert prm_checksums(workdir, 0) == prm_checksums(workdir, 3)


def test_the_schedule_the_cost_of_labels_and_a_judge_that_knows(train):
  workdir, _ = train(settings("atom_searcher"))
  assert [row["prm/weight"] for row in rows(workdir)] == [0.5, 0.375, 0.25]
  assert rows(workdir, "evaluations")[0]["prm/progress_auc"] == 1
  for row in rows(train(settings("pav"))[0]):
    assert row["spent/episodes"] == 16 and row["spent/labelling_episodes"] >= 4 * 2 * 2


def test_the_report_colours_each_step_by_its_score(train):
  workdir, _ = train(settings("ppr"))
  page = (workdir / "report.html").read_text()
  assert '<b class="step down" style="--a:1.00">' in page and "PRM score -1" in page
  assert '"step ' not in (train("method=ppo")[0] / "report.html").read_text()


@dataclasses.dataclass(frozen=True)
class Brief(ProcessReward):
  beta: float
  weight: float = 3.0

  def read(self, models, episodes):
    return np.zeros(len(episodes))

  def assess(self, outputs, episode):
    return Assessment(on_turn_ends(episode, [-self.beta * self.weight] * len(episode.turns)), 0.5)


def test_a_run_ends_by_printing_its_prms_figures_and_its_search(train, tmp_path, capsys):
  workdir = shutil.copytree(train(settings("prime"))[0], tmp_path / "run")
  search = "eval.search.method=best_of_n eval.search.budgets=4"
  train(f"{settings('prime')} log.progress=true {search}", workdir)
  assert re.search(r"prm/progress_auc \d.*\n.*\nbest_of_n +4 ", capsys.readouterr().out)


def test_a_prm_of_ones_own(train):
  row = rows(train(f"prm.name={__name__}:Brief prm.beta=2 steps=1")[0])[0]
  assert row["prm/reward"] == -6 * row["turns"]


@dataclasses.dataclass(frozen=True)
class Peeking(Brief):
  gold: object = dataclasses.field(kw_only=True)


def test_a_runs_own_episodes_are_read_back_even_if_they_were_cut(train):
  short = "rollout.max_tokens=11 cold_start.steps=0"
  source, _ = train(f"{short} steps=1")
  assert rows(source)[0]["stop/max_tokens"] > 0.5
  workdir, _ = train(f"{short} method=prime steps=0 prm.data={source} prm.offline_steps=1")
  assert rows(workdir, "offline_prm")[0]["prm/loss"] == pytest.approx(np.log(2))


def messages_of(episode):
  turns = (turn for turn in episode["turns"])
  said = ([("assistant", t["action"]), ("tool", t["observation"].split()[1:2])] for t in turns)
  pairs = [(role, "".join(text)) for pair in said for role, text in pair][:-1]
  return episode["prompt"] + [{"role": role, "content": text} for role, text in pairs]


@pytest.mark.parametrize("name", ["oprl", "prime", "pav", "linear_probe"])
def test_an_exported_prm_scores_as_it_did_in_its_run(name, train, tmp_path, capsys):
  workdir = shutil.copytree(train(settings(name))[0], tmp_path / "run")
  episodes = rows(workdir, "episodes/eval-00000003")
  assert cli.main(["export", str(workdir), "--prm", f"--out={tmp_path / 'prm'}"]) == 0
  shutil.rmtree(workdir)
  episode = next(e for e in episodes if e["stop"] == "done" and e["turns"][0]["calls"])
  steps, prm_score = agentrl_jax.load_prm(tmp_path / "prm").score(messages_of(episode))
  assert steps == pytest.approx([turn["score"] for turn in episode["turns"]], rel=2e-3, abs=1e-6)
  assert prm_score == pytest.approx(episode["worth"], abs=1e-5) and any(steps)
  assert not list(tmp_path.rglob("*optimizer*"))


def test_the_gate_resumes_exactly(train, tmp_path):
  gated = "prm.name=linear_probe"
  train(f"{gated} steps=2", tmp_path)
  workdirs = train(gated)[0], train(gated, tmp_path)[0]
  first, second = (json.loads((w / "checkpoints/3/manifest.json").read_text()) for w in workdirs)
  assert first["memory"] == second["memory"] and any(first["memory"]["_prm_gate"])


def test_under_lora_it_is_a_second_set_of_adapters(tmp_path):
  support.write_llama(tmp_path)
  sizes = "rollout.max_turns=2 rollout.max_turn_tokens=4 eval.tasks=2 env.instructions=false"
  config = support.smoke(
    f"model.source={tmp_path} lora.rank=2 cold_start.steps=0 method=prime {sizes}"
  )
  agentrl_jax.train(config, tmp_path / "run")
  manifest = json.loads((tmp_path / "run/checkpoints/3/manifest.json").read_text())
  assert all("lora" in name or "value_" in name for name in manifest["prm_params"]["arrays"])
  assert cli.main(["export", str(tmp_path / "run"), "--prm"]) == 0
  said = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "ab"}]
  own, exported = (agentrl_jax.load_prm(tmp_path / p).score(said) for p in ("run", "run/prm"))
  assert own == exported and own.steps[0] != 0


def test_a_run_starts_from_a_saved_prm(train):
  source, _ = train(settings("oprl"))
  workdir, _ = train(f"method=oprl steps=0 prm.source={source}")
  assert prm_checksums(workdir, 0)[0] == prm_checksums(source, 3)[0]
  with pytest.raises(InputError, match=r"prm.source has prm.name=oprl, and this run prime"):
    train(f"method=prime prm.source={source}")


def test_a_prm_learns_from_saved_episodes_and_survives_an_interrupt(train, tmp_path, monkeypatch):
  offline = f"method=spa_rl steps=0 prm.data={train('method=grpo')[0]} prm.offline_steps=30"
  unbroken, _ = train(offline)
  losses = [row["prm/loss"] for row in rows(unbroken, "offline_prm") if "prm/loss" in row]
  assert np.mean(losses[-6:]) < 0.8 * np.mean(losses[:6])

  update, calls = PrmTrainer.update, iter(range(99))

  def interrupted(*arguments):
    if next(calls) == 4:
      os.kill(os.getpid(), signal.SIGINT)
    return update(*arguments)

  monkeypatch.setattr(PrmTrainer, "update", interrupted)
  with pytest.raises(KeyboardInterrupt):
    train(offline, tmp_path)
  train(offline, tmp_path)
  assert next(calls) == 30 and prm_checksums(tmp_path, 0) == prm_checksums(unbroken, 0)
  assert rows(tmp_path, "offline_prm") == rows(unbroken, "offline_prm")


def test_a_prm_learns_step_labels(train, tmp_path):
  def row(person, relation):
    steps = [f"<search> {person} {relation} </search>", f"<answer> {person} </answer>"]
    return {
      "prompt": f"who is {person} ?",
      "completions": steps,
      "labels": [relation == "boss", None],
    }

  labelled = [row(person, relation) for person in ("ada", "dev") for relation in ("boss", "rival")]
  offline = (
    f"method=math_shepherd steps=0 prm.data={support.write_rows(tmp_path / 'a.jsonl', labelled)}"
  )
  prm = agentrl_jax.load_prm(train(f"{offline} prm.offline_steps=30")[0])
  for each in labelled:
    said = {"user": each["prompt"], "assistant": each["completions"][0]}
    [step], prm_score = prm.score([{"role": role, "content": text} for role, text in said.items()])
    assert abs(prm_score - each["labels"][0]) < 0.2
    assert abs(step - (each["labels"][0] - 0.5)) < 0.3
  with pytest.raises(
    InputError, match=r"line 1: its \d+ tokens are more than rollout.max_tokens=14"
  ):
    train(f"{offline} prm.offline_steps=1 rollout.max_tokens=14")


def search(capsys, workdir, *flags):
  assert cli.main(["eval", str(workdir), "--json", "--budgets=1,4", *flags]) == 0
  return json.loads(capsys.readouterr().out)["search"]


def test_searches_in_eval_and_at_the_end_of_a_run(train, capsys):
  workdir, _ = train(f"{settings('ppr')} eval.search.method=beam eval.search.budgets=[1,4]")
  found = search(capsys, workdir, "--search=majority,best_of_n,weighted,beam,mcts")
  assert found["beam"] == rows(workdir, "search")
  alone = rows(workdir, "evaluations")[-1]
  for method in ("majority", "best_of_n", "weighted"):
    one, four = found[method]
    assert (one["success"], one["tokens"]) == (alone["success"], alone["policy_tokens"])
    assert four["scored"] == 4 * (method != "majority") and four["env_steps"] > 3 * alone["turns"]
  # This judge reads true progress, which a search hides from it. So the first episode wins a tie.
  assert found["best_of_n"][1]["success"] == alone["success"]


def test_another_runs_prm_or_the_value_head_can_guide(train, capsys):
  workdir, _ = train("method=ppo")
  for guide in (f"--prm={train(settings('pav'))[0]}", "--guide=value"):
    assert search(capsys, workdir, "--search=best_of_n", guide)["best_of_n"][1]["scored"] == 4
  assert cli.main(["eval", str(workdir), "--search=majority", "--budgets=4"]) == 0
  assert re.search(r"majority +4 +[\d.]+% \(", capsys.readouterr().out)


@pytest.mark.parametrize(
  ("run_of", "command", "message"),
  [
    ("grpo", "eval --search=beam", "has no PRM to guide a search"),
    ("grpo", "eval --search=beam --guide=value", "The value head is untrained"),
    ("grpo", "eval --search=dfs", "Choose from majority"),
    ("grpo", "eval --budgets=4", "Add --search"),
    ("grpo", "eval --search=majority --temperature=0", "needs different samples"),
    ("cooper", "eval --search=best_of_n", "reads the right answer"),
    ("grpo", "export --prm", "has no PRM"),
    ("igpo", "export --prm", "no weights of its own"),
  ],
)
def test_mistakes_afterwards(run_of, command, message, train, capsys):
  workdir, _ = train(settings(run_of) if run_of in PRMS else f"method={run_of}")
  assert cli.main([*command.split(), str(workdir)]) == 2
  assert message in capsys.readouterr().err


@pytest.mark.parametrize(
  ("overrides", "message"),
  [
    ("method=pav", "`fork` method, and GraphSearch has none.* set prm.rollouts=0"),
    (
      "method=oprl eval.search.method=mcts",
      "`fork` method, and GraphSearch has none.* use best_of_n",
    ),
    ("method=igpo env.name=bandit", "`gold` method, and Bandit has none"),
    ("method=ppr", "needs one judge"),
    ("method=oprl prm.judge=a:b", "prm.judge is only read with prm.name=ppr"),
    ("method=oprl prm.rollouts=2", "rollouts is only read with prm.name=math_shepherd/pav"),
    ("method=ppo prm.name=oprl rollout.group_size=1", "oprl compares a group's episodes"),
    ("method=spa_rl prm.weight=2", "must be 1 or less"),
    ("prm.data=a.jsonl prm.offline_steps=1", "prm.data is only read with prm.name=oprl"),
    ("method=oprl prm.data=a.jsonl", "go together"),
    ("method=igpo prm.source=a", "prm.source is only read with prm.name=oprl"),
    ("prm.name=oprm", "unknown name 'oprm'"),
    ("prm.name=json:loads", "not a subclass"),
    ("eval.search.method=best_of_n", "needs a PRM"),
    (f"prm.name={__name__}:Peeking eval.search.method=best_of_n", "reads the right answer"),
  ],
)
def test_mistakes_are_refused_before_anything_is_written(overrides, message, tmp_path, monkeypatch):
  monkeypatch.setattr(GraphSearch, "fork", Environment.fork)
  with pytest.raises(InputError, match=message):
    agentrl_jax.train(support.smoke(overrides), tmp_path / "run")
  assert not (tmp_path / "run").exists()
