"""Each warning on scripted rows. tests/training/test_warnings.py causes them in real runs."""

import random
import re
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

from agentrl_jax import cli, load_config
from agentrl_jax.analysis import diagnosis, figures
from agentrl_jax.analysis.runs import Run
from agentrl_jax.config.identity import Identity, as_json
from agentrl_jax.config.loading import flatten
from agentrl_jax.config.schema import SETTINGS
from agentrl_jax.config.validation import resolve
from tests import stand_in, support

HEALTHY = {"success": 0.3, "reward": 0.3, "entropy": 0.5, "policy_tokens": 8, "invalid_turns": 0.1}
HEALTHY |= {"stop/max_turn_tokens": 0.1, "stop/max_tokens": 0, "stop/void_turn": 0, "staleness": 0}
HEALTHY |= {"tied_groups": 0.3, "trained/tokens": 99, "grad_norm": 1, "learning_rate": 1e-3}
HEALTHY |= {"logprob_gap": 1e-7}
FAILING = {"success": 0, "reward": 0, "tied_groups": 1}
SUCCEEDING = {"success": 1, "reward": 1, "tied_groups": 1}
FLAT = {"grad_norm": 0}
UNTRAINED = {"trained/tokens": 0, "grad_norm": ...}  # The row lacks a metric that is `...`.
TEACHER = "distill.weight=1 distill.teacher=runs/teacher"
PLAYBOOK = "method=playbook memory.writer=successes"
NO_NOTES = {"memory/notes": 0, "memory/new_notes": 0, "memory/unusable_replies": 0}


def rows_of(changes, steps=10):
  """A change is a value, or a function of the step."""
  rows = (
    {"step": step} | {k: v(step) if callable(v) else v for k, v in (HEALTHY | changes).items()}
    for step in range(1, steps + 1)
  )
  return [{name: value for name, value in row.items() if value is not ...} for row in rows]


def warnings_of(overrides, changes, steps=10):
  settings = flatten(resolve(support.smoke(f"steps={steps} {overrides}")))
  return diagnosis.warnings_of(settings, rows_of(changes, steps))


def after(step, before, then):
  return {
    k: lambda s, k=k: (before if s <= step else then).get(k, HEALTHY[k]) for k in before | then
  }


CAUSES = [
  ("", {"stop/max_turn_tokens": 0.7, "invalid_turns": 0.7}, "cut off.*rollout.max_turn_tokens"),
  ("", {"stop/max_tokens": 0.6}, r"cut off.*70%.*rollout.max_tokens \(now 256\)"),
  ("", {"invalid_turns": 0.8}, "mostly invalid.*80%.*cold_start.steps"),
  (PLAYBOOK, NO_NOTES, "No note.*only successes"),
  (f"{PLAYBOOK} memory.writer=builtins:len", NO_NOTES, "No note.*rollout.temperature"),
  (
    f"{PLAYBOOK} memory.writer=builtins:len",
    NO_NOTES | {"memory/notes": 3, "memory/unusable_replies": 1},
    "No note.*memory.writer_tokens",
  ),
  ("", FAILING | FLAT, "tied.*too hard.*cold_start.steps"),
  ("loss.entropy_coef=0.01", FAILING, "tied.*too hard"),
  ("", SUCCEEDING | FLAT, "tied.*too easy.*data.train"),
  ("", {"tied_groups": 1} | FLAT, "tied.*too alike.*rollout.temperature"),
  ("method=ppo", FAILING | {"tied_groups": None}, "tied.*one reward.*too hard"),
  ("method=oprl", FAILING | FLAT, "tied.*too hard"),
  (
    "filter.void=true filter.truncated=true",
    UNTRAINED | {"stop/void_turn": 1},
    "by filter.void\\.",
  ),
  ("loss.min_advantage=9", UNTRAINED, "No token.*loss.min_advantage"),
  ("", FLAT, "no gradient.*advantage.name"),
  ("", {"grad_norm": None}, "not finite.*optimizer.learning_rate"),
  ("method=ppo loss.value_warmup=10", {}, "warm-up.*loss.value_warmup"),
  ("optimizer.learning_rate=0", {"learning_rate": 0}, "rate was 0.*Raise optimizer.learning_rate"),
  ("optimizer.learning_rate=1e-12", {"learning_rate": 1e-12}, "Raise optimizer.learning_rate"),
  ("", {"learning_rate": 0}, "rate was 0.*optimizer.decay_steps"),
  ("", {"entropy": 1e-3}, "Entropy has collapsed.*rollout.temperature"),
  ("", {"logprob_gap": 0.2}, "apart.*model.dtype"),
  ("rollout.staleness=2", {"logprob_gap": 0.4, "staleness": 2}, "apart.*rollout.staleness"),
]
TRENDS = [
  ("method=oprl", {"prm/weight": 0.02}, "never rose above 0.02, against prm.weight=1"),
  ("", after(2, {}, {"invalid_turns": 1}), "mostly invalid.*optimizer.learning_rate"),
  ("", after(2, {}, {"stop/max_turn_tokens": 1}), "cut off.*optimizer.learning_rate"),
  ("", after(2, {}, FAILING), "tied.*optimizer.learning_rate"),
  # A small batch's success varies, which must not pass for learning.
  ("", after(1, {"success": 0}, {"success": 0.7}) | UNTRAINED, "No token"),
  ("", after(2, {}, {"entropy": 0.02}), "Entropy has collapsed.*optimizer.learning_rate"),
  (
    "",
    {"reward": lambda s: 0.3 + s / 20, "reward/env": 0.3, "reward/format": lambda s: s / 20},
    "Reward is rising.*'format'.*reward.weights",
  ),
]


@pytest.mark.parametrize(("overrides", "changes", "expected"), CAUSES + TRENDS)
def test_a_cause_draws_its_warning_alone_within_ten_steps(overrides, changes, expected):
  [warning] = warnings_of(overrides, changes)
  assert re.search(expected, warning)
  assert set(re.findall(r"\b[a-z_]+\.[a-z_]+\b", warning)) <= set(SETTINGS)


@pytest.mark.parametrize(("overrides", "changes", "expected"), CAUSES)
def test_a_shorter_run_is_told_by_its_end(overrides, changes, expected):
  [warning] = warnings_of(overrides, changes, steps=2)
  assert re.search(expected, warning)


@pytest.mark.parametrize(
  ("overrides", "changes"),
  [
    ("", {}),
    (TEACHER, FAILING),
    (TEACHER, {"entropy": 1e-3}),
    ("method=igpo", FAILING),
    ("method=sasr", FAILING | {"tied_groups": 1, "imitation/updates": 2} | FLAT),
    ("method=ppo", {"tied_groups": 1, "reward": lambda step: 0.3 + step % 2 / 10}),
    ("method=ppo loss.value_warmup=12", after(12, FLAT, {})),
    ("", after(3, {}, SUCCEEDING | FLAT | {"entropy": 1e-4})),  # It has solved its task.
    ("method=dapo", after(3, {}, SUCCEEDING | UNTRAINED)),
    ("", after(5, FAILING | FLAT, {})),  # A sparse reward is found late.
    ("", {"invalid_turns": lambda step: max(1 - step / 10, 0)}),
    ("", {"stop/max_turn_tokens": 1, "success": 0.95}),  # The environment needs no end token.
    ("", SUCCEEDING | FLAT | {"curriculum/level": lambda step: min(step // 3, 2)}),
    ("", {"reward": lambda step: step / 40, "success": lambda step: step / 40}),
    ("", {"reward": lambda step: step / 40, "success": 0.95}),  # It saves costs once it succeeds.
    ("", {"logprob_gap": 0.03}),
    ("rollout.staleness=2", {"logprob_gap": 0.2, "staleness": 2}),
    ("", {"learning_rate": 1e-10}),  # A schedule's tail.
  ],
)
def test_a_run_that_can_learn_draws_none(overrides, changes):
  assert warnings_of(overrides, changes, steps=30) == []


def test_noise_in_the_reward_is_no_trend():
  rng = random.Random(0)
  assert warnings_of("", {"reward": lambda _: rng.gauss(0.3, 0.1)}, steps=300) == []


def test_a_run_that_learns_and_then_goes_wrong_is_told():
  learns = {"success": lambda s: min(s / 20, 0.8), "reward": lambda s: min(s / 20, 0.8)}

  def then(late):
    return {k: lambda s, k=k: late[k] if s > 60 else learns.get(k, lambda _: 0.5)(s) for k in late}

  [hacked] = warnings_of("", then({"success": 0.4, "reward": 1.5}), steps=100)
  assert hacked.startswith("Reward is rising")
  late = {"success": 0, "reward": 0, "entropy": 1e-4, "tied_groups": 1}
  collapsed, tied = warnings_of("", then(late), steps=100)
  assert collapsed.startswith("Entropy has collapsed") and "steps 61 to 68" in tied


def test_the_manual_explains_every_warning():
  page = (Path(__file__).parents[2] / "docs/diagnosis.md").read_text()
  titles = re.findall(r"^\| \*\*(.+?)\*\*", page, re.MULTILINE)
  warnings = [warnings_of(overrides, changes)[0] for overrides, changes, _ in CAUSES + TRENDS]
  hacked = {"prm/reward": lambda step: step / 10, "success": lambda step: 0.8 - step / 40}
  warnings += warnings_of("method=reward_model prm.learning_rate=0", hacked, steps=24)
  assert {next(t for t in titles if warning.startswith(t)) for warning in warnings} == set(titles)


def test_a_run_of_the_first_release_is_diagnosed():
  [warning, *_] = Run(Path(__file__).parents[1] / "fixtures/format_1/run").warnings
  assert warning.startswith("Turns are cut off")


def stopped_run(folder):
  config = as_json(resolve(support.smoke("steps=50 method=dapo")))
  stand_in.write_run(folder, config, (0.25, 0.0), finished=False)
  support.write_rows(folder / "metrics.jsonl", rows_of(FAILING | FLAT))
  return folder


def test_a_report_opens_with_the_run_and_its_warnings(tmp_path, real_figures):
  assert cli.main(["report", str(stopped_run(tmp_path))]) == 0
  header = re.search("<header>.*</header>", (tmp_path / "report.html").read_text(), re.DOTALL)[0]
  assert re.findall("<dd>(.*?)</dd>", header) == [
    "search",
    "dapo, with advantage.name=grpo",
    "from scratch, with 1 layer(s) of width 32",
    "Held-out success was 25.0% before RL and 0.0% after 1 step(s). The run has not finished "
    "(at step 10 of 50).",
  ]
  assert "Rewards are tied: in steps 1 to 8" in header
  titles = {node.text for node in ET.parse(tmp_path / "report/training.svg").iter()}
  assert {"success", "grad_norm"} < titles and "kl" not in titles  # Those are 0, and this is off.


def test_a_comparison_names_the_run_that_drew_a_warning(tmp_path):
  stopped_run(tmp_path / "stuck")
  stand_in.write_run(tmp_path / "fine", {"seed": 0, "steps": 2}, (0.1, 0.3, 0.5))
  assert cli.main(["report", str(tmp_path)]) == 0
  assert re.findall("<li><b>(.*?)</b>", (tmp_path / "report.html").read_text()) == ["stuck."]


@pytest.mark.parametrize(("points", "is_joined"), [(2, False), (3, True)])
def test_two_evaluations_are_not_joined_by_a_line(points, is_joined, real_figures):
  seeds = [{"steps": [0, 9, 20][:points], "values": [s, 0.5, 0.7][:points]} for s in (0.1, 0.2)]
  svg = ET.fromstring(figures.draw([figures.Panel("success", {"arm": seeds})], "steps"))
  paths = svg.iterfind(".//{*}g/{*}path")  # A marker's shape is under `defs`.
  lines = [p for p in paths if "stroke: #0072b2" in p.get("style", "") and "L" in p.get("d")]
  slanted = [line for line in lines if len(set(line.get("d").split()[1::3])) > 1]
  assert bool(slanted) == is_joined


def test_the_quickstart_has_a_curve_and_keeps_its_directory():
  config, released = load_config("quickstart"), load_config("quickstart")
  released.eval.every = 0
  assert config.steps // config.eval.every == 10 and load_config("two_hops").eval.every == 0
  assert Identity(resolve(config)).names() == Identity(resolve(released)).names()


def test_a_gate_that_once_opened_or_had_no_chance_draws_no_warning():
  assert not warnings_of("method=oprl", {"prm/weight": lambda step: float(step == 1)}, steps=60)
  assert not warnings_of("method=oprl prm.weight=0", {"prm/weight": 0})
  assert not warnings_of("method=oprl", {"prm/weight": 0.02}, steps=3)


CONTEST = {"role/first/success": 0.6, "role/second/success": 0.3}
TEAM = {"role/first/success": 0.3, "role/second/success": 0.3}
DRAWING = {"success": 0, "reward": 0, "tied_groups": 1, "entropy": 0.001, "grad_norm": 0}


@pytest.mark.parametrize(
  "changes", [after(2, {}, {"entropy": 0.04}), after(2, {}, DRAWING), {"reward": lambda s: s / 9}]
)
def test_success_that_does_not_rise_says_nothing_if_the_roles_compete(changes):
  assert warnings_of("", TEAM | changes, 20) and not warnings_of("", CONTEST | changes, 20)


def test_an_own_players_gradient_counts():
  alone = {"grad_norm": ..., "learning_rate": ..., "player/own_x/grad_norm": 1}
  assert not warnings_of("", alone)
  assert "no gradient" in warnings_of("", alone | {"player/own_x/grad_norm": 0})[0]
  assert "not finite" in warnings_of("", {"player/own_x/grad_norm": None})[0]


def test_a_contest_that_never_explored_is_warned():
  found = warnings_of("", CONTEST | DRAWING | {"success": 0.5})
  assert [text.partition(":")[0] for text in found] == ["Entropy has collapsed", "Rewards are tied"]
