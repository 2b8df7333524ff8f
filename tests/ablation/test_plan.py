import json
import re

import numpy as np
import pytest

from agentrl_jax import InputError, cli, load_config
from agentrl_jax.ablation import Faster, Higher, NoHigher, Reference, Study, grid, running, tuning
from agentrl_jax.ablation.plan import STUDIES, Job, Plan, config_of_run
from agentrl_jax.analysis import collecting, results, tables
from agentrl_jax.analysis.runs import Run
from agentrl_jax.config.loading import bundled
from agentrl_jax.methods import METHODS, descriptions
from experiments import document
from tests import stand_in, support

ARMS = {"a": {}, "b": {"method": "ppo"}}


def plan_of(tmp_path, arguments, overrides=None):
  (tmp_path / "s.py").write_text(
    "from agentrl_jax import load_config\nfrom agentrl_jax.ablation import *\n"
    f"def get_study():\n  return Study(base=load_config('bandit'), {arguments})"
  )
  return Plan(tmp_path / "s.py", overrides or {})


def test_a_grid():
  assert grid({"method": ["grpo", "ppo"], "advantage.lam": [0.9]}) == {
    "method=grpo, lam=0.9": {"method": "grpo", "advantage.lam": 0.9},
    "method=ppo, lam=0.9": {"method": "ppo", "advantage.lam": 0.9},
  }
  assert list(grid({"steps": [1], "cold_start.steps": [2]})) == ["steps=1, cold_start.steps=2"]
  own = grid(
    {"reward.terms": [{"short": abs}], "advantage.lam": np.float64([0.5]), "seed": np.arange(1)}
  )
  assert list(own) == ["terms={short: abs}, lam=0.5, seed=0"]
  for values in ({"method": "ppo"}, {"steps": [1, 1]}):
    with pytest.raises(InputError, match="grid"):
      grid(values)


def test_tuning_tries_every_arm_alike_on_other_seeds():
  study = Study(base=load_config("smoke"), arms=ARMS, comparisons=[Higher("a", than="b")])
  tuned = tuning(study, {"steps": [1, 2]}, [7])
  assert list(tuned.arms) == ["a, steps=1", "a, steps=2", "b, steps=1", "b, steps=2"]
  assert tuned.arms["b, steps=2"] == {"method": "ppo", "steps": 2} and not tuned.comparisons
  with pytest.raises(InputError, match="Tune on others"):
    tuning(study, {"steps": [1]}, [4, 5])


@pytest.mark.parametrize(
  ("score", "budget", "expected"), [("final", 20, 0.6), ("area", 20, 0.35), ("final", 31, None)]
)
def test_a_budget_cuts_each_curve_at_one_cost(score, budget, expected, tmp_path):
  (folder := tmp_path / "run").mkdir()
  (folder / "summary.json").touch()
  spent = [{"step": n, "spent/tool_calls": 10 * n} for n in (1, 2)]
  seen = [{"step": n, "success": 0.4 * n, "turns": 5 - n} for n in (0, 1, 2)]
  support.write_rows(folder / "metrics.jsonl", spent)
  support.write_rows(folder / "evaluations.jsonl", seen)
  stated = f"score={score!r}, budget=('tool_calls', {budget}), also=['turns'], seeds=[0]"
  design = plan_of(tmp_path, f"arms={{'a': {{}}}}, {stated}").design()
  summary = results.summarize(design, {"": {"a": [Run(folder)]}})
  assert summary["arms"] == {"a": [expected]} and tables.of_scores(summary).rows[0][-1] == "3.000"


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"seeds": 5}, "seeds is 5.*range"),
    ({"seeds": [1, 1]}, "twice"),
    ({"arms": {"a": "ppo"}}, r"arms\['a'\] is 'ppo'"),
    ({"arms": {"a": {"seed": 1}}}, "cannot set `seed`"),
    ({"base": "smoke"}, "ConfigDict"),
    ({"score": "best"}, "'final' or 'area'"),
    ({"comparisons": [Higher("a", than="c")]}, "two of its arms: a, b"),
    ({"comparisons": [Higher("a", than="b", task="t")]}, "tasks have no 't'"),
    ({"comparisons": [Higher("a", than="b", margin=-1)]}, "margin is -1"),
    ({"comparisons": [NoHigher("a", than="b")]}, "a margin above 0"),
    ({"comparisons": [Faster("a", than="b")]}, "give it or the study a threshold"),
    ({"comparisons": [Faster("a", than="b", cost="updates", threshold=1)]}, "'steps', 'episodes'"),
    ({"comparisons": [Faster("a", than="b", threshold=1)], "search_tokens": 9}, "Use Higher"),
    ({"control": Higher("a", than="c")}, "two of its arms: a, b"),
    ({"control": "a"}, "control is 'a'.*Higher"),
    ({"references": [Reference("random")], "metric": "turns"}, "not on turns"),
  ],
)
def test_mistakes_in_a_study(change, message):
  with pytest.raises(InputError, match=message):
    Study(**{"base": load_config("smoke"), "arms": ARMS, **change})


@pytest.mark.parametrize(
  ("arguments", "flag", "message"),
  [
    ("arms={'a': {'stpes': 1}}", "--seeds=1", "In the arm 'a': Unknown config key stpes"),
    ("arms={'a': {'optimizer.lr': 1}}", "--seeds=1", "Did you mean optimizer.learning_rate?"),
    ("arms={'a': {'checkpoint.allow_changes': True}}", "--seeds=1", "would mix two settings"),
    ("arms={", "--seeds=1", "s.py, line 4"),
    ("arms={'a b': {}, 'A/b': {}}", "--seeds=1", "must differ"),
    ("arms={'..': {}}", "--seeds=1", "must differ"),
    ("arms={'a': {}}, metric='sucess'", "--seeds=1", "not reward/PART or among"),
    ("arms={'a': {}}, metric='reward/payot'", "--seeds=1", "'reward/payot' is not among"),
    ("arms={'a': {}}, metric='greedy_success', score='area'", "--seeds=1", "has no curve"),
    ("arms={'a': {}}, also=['prm/reward']", "--seeds=1", "needs an arm with prm.name"),
    (f"arms={ARMS}, control=Higher('a', 'b', metric='trns')", "--seeds=1", "'trns' is not"),
    ("arms={'a': {'env.bandit.pulls': 99}}", "--seeds=1", "max_turns=8 is too low"),
    ("arms={'a': {}}, references=[Reference('ucb')]", "--seeds=1", "'ucb1'"),
    ("arms={'a': {}}, scale=('random', 'oracle')", "--seeds=1", "a low and a high reference"),
    ("arms={'a': {}}", "--config.seed=1", "--seeds"),
    ("arms={'a': {}}", "--config.mesh.distributed", "--shard"),
  ],
)
def test_mistakes_are_found_before_anything_is_written(arguments, flag, message, tmp_path, capsys):
  study = plan_of(tmp_path, arguments).path
  assert cli.main(["ablate", f"--study={study}", f"--workdir={tmp_path / 'w'}", flag]) == 2
  assert message in capsys.readouterr().err and not (tmp_path / "w").exists()


def test_the_command_line_wins_over_the_arm_and_the_arm_over_the_task(tmp_path):
  task = {"steps": 1, "eval.tasks": 1, "eval.every": 1}
  arguments = f"tasks={{'t': {task}}}, arms={{'a': {{'steps': 2, 'eval.tasks': 2}}, 'b': {{}}}}"
  plan = plan_of(tmp_path, arguments, {"steps": "3"})
  a, b = (plan.config(Job("t", arm, 4)) for arm in "ab")
  assert (a.seed, a.steps, a.eval.tasks, a.eval.every, b.eval.tasks) == (4, 3, 2, 1, 1)
  assert plan.overridden() == ["steps"]
  assert [job for shard in range(7) for job in plan.jobs(shard, 7)] == plan.jobs()


def test_an_arm_with_an_object_of_its_own_shares_no_cold_start(tmp_path):
  plan = plan_of(tmp_path, "arms={'a': {'advantage.name': abs}, 'b': {'env.name': object()}}")
  assert [plan.shares_cold_start(Job("", arm, 0)) for arm in "ab"] == [True, False]


def test_a_runs_config_comes_back_from_its_study_with_the_users_own_parts(tmp_path):
  plan = plan_of(tmp_path, "arms={'a': {}, 'b c': {'advantage.name': abs}}", {"steps": "7"})
  (tmp_path / "study.json").write_text(json.dumps(plan.design()))
  config = config_of_run(plan.path, tmp_path / "runs/b_c/seed-3")
  assert (config.advantage.name, config.steps, config.seed) == (abs, 7, 3)
  with pytest.raises(InputError, match="is not a run of"):
    config_of_run(plan.path, tmp_path / "runs/d/seed-3")


def test_scores_by_hand_over_two_tasks(tmp_path):
  design = plan_of(tmp_path, f"arms={ARMS}, seeds=[0], tasks={{'s': {{}}, 't': {{}}}}").design()
  design |= {"score": "area", "scale": ["low", "high"]}
  design["references"] = {"s": {"low": 0.2, "high": 0.6}, "t": {"low": 0, "high": 1}}
  (tmp_path / "study.json").write_text(json.dumps(design))
  for task, arm in ("sa", "ta", "sb"):
    stand_in.write_run(tmp_path / Job(task, arm, 0).path, {"steps": 100}, [0.2] * 100 + [0.6])
  found = collecting.of_study(tmp_path).results
  assert found["arms"] == {"a": [pytest.approx((0.005 + 0.202) / 2)], "b": [None]}
  assert found["tasks"]["s"]["curves"]["a"][0]["tokens"][:3] == [0, 70, 140]
  assert [run["status"] for run in found["unfinished"]] == ["not started"]
  assert json.loads(results.to_bytes(found)) == found


def test_episodes_are_counted_with_labelling_and_without(tmp_path):
  design = plan_of(tmp_path, f"arms={ARMS}, seeds=[0], threshold=0.5").design()
  (tmp_path / "study.json").write_text(json.dumps(design))
  for arm in ARMS:
    stand_in.write_run(tmp_path / Job("", arm, 0).path, {"steps": 100}, [0] * 100 + [1])
  log = tmp_path / Job("", "b", 0).path / "metrics.jsonl"
  rows = support.read_rows(log)
  each = rows[0]["spent/episodes"]
  labelling = {"spent/labelling_episodes": 3 * each, "spent/labelling_tokens": 1}
  support.write_rows(log, [row | labelling for row in rows])
  table = tables.of_scores(collecting.of_study(tmp_path).results)
  plain, dear = (f"{99.5 * n * each:,.0f} (1 of 1 seeds)" for n in (1, 4))
  assert [row[-2:] for row in table.rows] == [[plain, plain], [plain, dear]]


def test_a_reward_part_of_the_environment_or_of_one_arm_is_a_metric(tmp_path):
  arms = "arms={'a': {}, 'b': {'reward.terms': {'own': lambda episode: 0}}}"
  plan = plan_of(tmp_path, f"{arms}, metric='reward/payout', also=['reward/own'], seeds=[0]")
  configs = {job: plan.config(job) for job in plan.jobs()}
  running._check(plan, tmp_path, configs)
  with pytest.raises(InputError, match=r"'reward/own' is not among .*: payout"):
    running._check(plan, tmp_path, dict([*configs.items()][:1]))


def test_a_search_is_scored_at_equal_tokens(tmp_path, real_figures):
  arms = {arm: {"eval.search.method": "majority"} for arm in "ab"}
  design = plan_of(tmp_path, f"arms={arms}, seeds=[0], search_tokens=20").design()
  (tmp_path / "study.json").write_text(json.dumps(design))
  for arm, least in [("a", 10), ("b", 30)]:
    stand_in.write_run(place := tmp_path / Job("", arm, 0).path, {"steps": 100}, [0] * 101)
    rows = [{"success": s, "tokens": least * n, "env_steps": n} for s, n in [(0.2, 1), (0.6, 4)]]
    support.write_rows(place / "search.jsonl", rows)
  assert collecting.of_study(tmp_path).results["arms"] == {"a": [0.4], "b": [None]}
  assert cli.main(["report", str(tmp_path)]) == 0
  assert "sampled tokens for a task" in (tmp_path / "report/search_tokens.svg").read_text()
  with pytest.raises(InputError, match=r"set eval.search.method in 'a'"):
    plan_of(tmp_path, f"arms={ARMS}, search_tokens=20").design()


@pytest.mark.parametrize("name", bundled(STUDIES))
def test_each_recorded_result_is_of_the_study_as_it_stands(name):
  recorded = document.all_results()[name]
  design = Plan(bundled(STUDIES)[name], tuning=recorded["design"].get("tuning", ())).design()
  del design["runs"]
  assert recorded["design"] == json.loads(results.to_bytes(results.rounded(design)))
  assert all(len(scores) >= 5 and None not in scores for scores in recorded["arms"].values())


def test_the_table_of_methods_is_current_and_each_has_learnt():
  page, scores = document.methods_page(), json.loads(document.SURVEY.read_text())
  assert page == document.METHODS_PAGE.read_text()
  assert descriptions.evidence() == document.evidence_of_methods()
  assert re.findall(r"^\| `(\w+)`", page, re.MULTILINE) == list(METHODS) == list(scores)
  for name, (before, after) in scores.items():
    assert (before - after if name in ("spiral", "league") else after - before) > 0.1, name
  surveys = document.SURVEY.parent.glob("survey*.py")
  assert sorted(x for file in surveys for x in Plan(file).design()["settings"][""]) == sorted(
    METHODS
  )


def test_the_docs_show_the_recorded_results():
  assert document.page() == document.PAGE.read_text()
  shown = re.findall(r"\(figures/(\w+\.svg)\)", document.PAGE.read_text())
  assert shown and all((document.PAGE.parent / "figures" / name).exists() for name in shown)
