import json
import re

import numpy as np
import pytest
import scipy.stats

from agentrl_jax import cli
from agentrl_jax.ablation.plan import Job
from agentrl_jax.analysis import collecting, results, tables, verdicts
from agentrl_jax.analysis.comparisons import rule_of
from agentrl_jax.analysis.verdicts import Outcome, Rule, Verdict
from experiments import document, error_rates
from tests import stand_in
from tests.ablation.test_plan import plan_of

GAINS = np.array([0.1, 0.2, 0.15, 0.25, 0.05])
NOISE = np.array([0, 0.02, -0.02, 0.01, -0.01, 0])


def outcome(gains, **rule):
  return Rule(**rule).outcomes(Rule(**rule).bounds(np.asarray(gains, float))).item()


def test_the_bounds_are_students_but_reach_further_on_the_side_of_a_long_tail():
  skewed = np.array([0.06, -0.34, 0.01, -0.06, 0.05, 0.08, 0.07, 0.05])
  low, high = scipy.stats.ttest_1samp(skewed, 0).confidence_interval(0.95)
  assert Rule(0.025, guarded=False).bounds(skewed) == pytest.approx([low, high])
  t, skewness = scipy.stats.t.isf(0.025, 7), scipy.stats.skew(skewed, bias=False)
  low += scipy.stats.sem(skewed) * skewness * (2 * t**2 + 1) / (6 * 8**0.5)
  both = Rule(0.025).bounds(np.stack([skewed, -skewed]))
  np.testing.assert_allclose(both.T, [[low, high], [-high, -low]], atol=1e-8)


@pytest.mark.parametrize(
  ("gains", "rule", "expected"),
  [
    (GAINS, {"margin": 0.2}, "better"),
    (GAINS, {"margin": 0.3}, "no gain"),
    (-GAINS, {"margin": 0.3}, "worse"),
    (GAINS, {"level": 0.005}, "unresolved"),
    (GAINS, {"margin": 0.1, "least": 0.1}, "unresolved"),
    (GAINS[:4] + 9, {}, "unresolved"),
    ([1], {}, "unresolved"),
    ([*GAINS, np.nan], {}, "unresolved"),
    ([0.3] * 5, {}, "better"),
    ([0] * 5, {"margin": 0.01}, "no gain"),
    ([0.1 + 0.2 - 0.3] * 5, {}, "unresolved"),
  ],
)
@pytest.mark.filterwarnings("error")
def test_outcomes_by_hand(gains, rule, expected):
  assert outcome(gains, **rule) == expected


def test_verdicts_follow_from_outcomes():
  yes, no, unsure = Verdict
  assert [verdicts.of_comparison(each) for each in Outcome] == [yes, no, no, unsure]
  assert [verdicts.of_comparison(each, denied=True) for each in Outcome] == [no, yes, yes, unsure]
  claims = [yes, yes], [yes, unsure], [unsure, no], []
  assert list(map(verdicts.of_claim, claims)) == [yes, unsure, no, unsure]


def test_the_rule_errs_rarely_and_the_guard_helps_with_skew_at_little_cost():
  def rates(name, seeds, comparisons=1):
    return error_rates.rates(error_rates.GAINS[name], seeds, comparisons)

  for comparisons in (1, 4):
    guarded, plain = rates("Normal", 10, comparisons)
    assert guarded < plain == pytest.approx(0.05, abs=0.007)
  guarded, plain = rates("Exponential losses", 20)
  assert guarded < 0.085 and plain > 0.1
  guarded, plain = rates("Normal, with a true gain", 10)
  assert guarded > 0.72 and plain == pytest.approx(0.8, abs=0.01)


@pytest.mark.slow
@pytest.mark.ci
def test_the_docs_show_the_simulated_error_rates():
  assert document.studies_page() == document.STUDIES_PAGE.read_text()


def test_the_seeds_advised_give_the_power_that_is_promised():
  rule, rng = Rule(0.025), np.random.default_rng(0)
  many = rng.normal(size=5000)
  seeds = rule.seeds_needed(many, 0.6)
  power = np.mean(rule.outcomes(rule.bounds(rng.normal(0.6, 1, (5000, seeds)))) == "better")
  assert power == pytest.approx(0.81, abs=0.03)
  assert rule.seeds_needed(GAINS / GAINS.std(ddof=1), 0.6) > 1.3 * seeds  # The spread is in doubt.
  assert rule.seeds_needed(GAINS, 0) is None and rule.seeds_needed(np.ones(3), 1) == 5


def study_of(tmp_path, arguments, curves):
  """`curves` has each arm's held-out values [seeds, steps + 1], or those by task and arm."""
  by_task = curves if "tasks=" in arguments else {"": curves}
  arms = next(iter(by_task.values()))
  seeds, points = np.shape(next(iter(arms.values())))
  arguments += f", arms={{arm: {{}} for arm in {list(arms)}}}, seeds=range({seeds})"
  design = plan_of(tmp_path, arguments, {"steps": str(points - 1)}).design()
  (tmp_path / "study.json").write_text(json.dumps(design))
  for task, arms in by_task.items():
    for arm, rows in arms.items():
      for seed, row in enumerate(np.asarray(rows, float).tolist()):
        stand_in.write_run(tmp_path / Job(task, arm, seed).path, {"steps": points - 1}, row)
  return collecting.of_study(tmp_path).results


def ending_at(scores):
  return [[0, score] for score in scores]


def test_a_studys_comparisons_share_the_error_rate_and_its_control_does_not(tmp_path):
  curves = {"a": ending_at(0.5 + GAINS), "b": ending_at([0.5] * 5), "c": ending_at([0.5] * 5)}
  stated = "[Higher('a', 'b', margin=0.01), NoHigher('b', 'c'), Higher('b', 'a')]"
  found = study_of(tmp_path, f"margin=0.02, control=Higher('a', 'c'), comparisons={stated}", curves)
  first, [control] = found["comparisons"][0], found["controls"]
  assert first["gains"] == pytest.approx(GAINS) and first["margin"] == 0.01
  assert first["bounds"] == pytest.approx(Rule(0.05 / 3).bounds(GAINS), abs=1e-6)
  assert control["bounds"] == pytest.approx(Rule(0.05).bounds(GAINS), abs=1e-6)
  assert [c["verdict"] for c in found["comparisons"]] == ["supported"] * 2 + ["not supported"]
  assert found["tally"] == {"better": 1, "worse": 1, "no gain": 1, "unresolved": 0}
  assert found["verdict"] == "not supported" and not found["uninformative"]
  assert "{:+.3f}, {:+.3f}".format(*first["bounds"]) in tables.of_comparisons(found).rows[1][1]


def test_a_failed_control_makes_a_study_uninformative_but_an_unfinished_one_does_not(
  tmp_path, capsys
):
  curves = {"a": ending_at(0.5 + GAINS), "b": ending_at([0.5] * 5), "c": ending_at([0.5] * 5)}
  found = study_of(tmp_path, "control=[Higher('b', 'c')], comparisons=[Higher('a', 'b')]", curves)
  assert (found["verdict"], found["uninformative"]) == ("inconclusive", True)
  assert found["tally"]["better"] == 1 and "1 (100%) are" in document.overview({"s": found})
  assert cli.main(["report", str(tmp_path)]) == 0
  page = (tmp_path / "report.html").read_text()
  for text in (capsys.readouterr().out, page, document.section("s", found).lower()):
    assert "uninformative" in text
  assert "fewer than 5 seeds" not in tables.conclusion(found)
  assert "fewer than 5 seeds" in tables.conclusion(found | {"design": {"seeds": [0, 1]}})
  assert "Control: b &gt; c (unresolved)" in (tmp_path / "report/gains.svg").read_text()
  (tmp_path / "runs/c/seed-0/summary.json").unlink()
  found = collecting.of_study(tmp_path).results
  assert (found["verdict"], found["uninformative"]) == ("inconclusive", False)


def test_a_comparison_over_tasks_on_its_own_metric_shows_a_collapse(tmp_path):
  low, high = ending_at(0.5 + NOISE), ending_at(0.8 + NOISE)
  curves = {"s": {"a": high, "b": low}, "t": {"a": [*high[:5], [0, 0.2]], "b": low}}
  stated = "[Higher('a', 'b', metric='reward'), Higher('a', 'b', 's', metric='reward')]"
  arguments = f"tasks={{'s': {{}}, 't': {{}}}}, metric='turns', score='area', comparisons={stated}"
  found = study_of(tmp_path, arguments, curves)
  both, one = found["comparisons"]
  assert found["arms"]["a"] == [None] * 6  # No run has the study's own metric.
  assert both["gains"] == [0.15] * 5 + [0] and both["collapsed"] == [[5], []]
  assert one["bounds"] == [0.15, 0.15] and one["collapsed"] == [[], []]
  assert tables.of_comparisons(found).rows[0][-1] == "a: 1 collapsed"


def reaching(*steps):
  """Each curve reaches 0.5 at one of `steps`, and ends at step 8."""
  return [np.arange(9) / step / 2 if step else np.ones(9) for step in steps]


@pytest.mark.parametrize(
  ("ours", "theirs", "factor", "ratios", "bounded", "expected"),
  [
    ([2] * 6, [8, 6, 8, 6, 8, 6], 2, [4, 3] * 3, [True, True], "better"),
    ([4] * 6, [6, 5, 6, 5, 6, 5], 2, [1.5, 1.25] * 3, [True, True], "no gain"),
    ([2] * 6, [99] * 6, 2, [4] * 6, [True, False], "better"),
    ([6] * 6, [99] * 6, 2, [8 / 6] * 6, [True, False], "unresolved"),
    ([99] * 6, [99] * 6, 2, [1] * 6, [True, False], "unresolved"),
    ([1] * 11 + [99], [8] * 12, 1, [8] * 11 + [1], [False, True], "unresolved"),
    ([99] * 6, [4] * 6, 1, [0.5] * 6, [False, True], "worse"),
    ([0, 0, *[2] * 4], [0, *[4] * 5], 1, [np.nan] * 2 + [2] * 4, [False, False], "unresolved"),
  ],
)
def test_faster_compares_capped_costs(ours, theirs, factor, ratios, bounded, expected, tmp_path):
  arguments = f"threshold=0.5, comparisons=[Faster('a', 'b', factor={factor})]"
  found = study_of(tmp_path, arguments, {"a": reaching(*ours), "b": reaching(*theirs)})
  [c] = json.loads(results.to_bytes(found))["comparisons"]
  np.testing.assert_allclose(2 ** np.array(c["gains"], float), ratios, rtol=1e-4)
  assert [bound is not None for bound in c["bounds"]] == bounded and c["outcome"] == expected
  assert c["unreached"] == [ours.count(99), theirs.count(99)]
  assert tables.of_comparisons(found).rows[0][2:4] == [f"{factor}x", expected]


def test_faster_counts_the_cost_that_it_is_given_and_labelling_too(tmp_path):
  stated = ", ".join(f"Faster('a', 'b', cost={c!r}, threshold=0.5)" for c in ("steps", "episodes"))
  study_of(tmp_path, f"comparisons=[{stated}]", {"a": reaching(1), "b": reaching(2)})
  log = tmp_path / "runs/a/seed-0/metrics.jsonl"
  labelling = '{"spent/labelling_episodes": 30, "spent/labelling_tokens": 1, '
  log.write_text(log.read_text().replace("{", labelling))
  assert [c["gains"] for c in collecting.of_study(tmp_path).results["comparisons"]] == [[1], [-1]]


def test_results_of_the_earlier_rule_are_judged_anew_and_the_report_says_so(tmp_path, capsys):
  curves = {"a": ending_at([0.51, 0.52, 0.53, 0.54, 1]), "b": ending_at([0.5] * 5)}
  found = study_of(tmp_path, "comparisons=[Higher('a', 'b')]", curves)
  keys = "arm than task gain gain_interval probability_of_improvement probability_interval"
  keys += " seeds_ahead p_above_zero p_below_margin"
  old = {key: found[key] for key in "format_version claim arms unfinished design tasks".split()}
  old["comparisons"] = [{k: found["comparisons"][0][k] for k in keys.split()}]
  old["verdict"] = old["comparisons"][0]["verdict"] = "supported"
  (path := tmp_path / "old.json").write_bytes(results.to_bytes(old))
  assert collecting.collect([path]).results == found | {"earlier_verdict": "supported"}
  assert cli.main(["report", str(path), f"--out={tmp_path / 'page.html'}"]) == 0
  assert re.search('records the verdict "supported".*: inconclusive', capsys.readouterr().out, re.S)


def test_no_harm_is_refuted_only_by_a_gain_above_the_margin():
  design = {"comparisons": [{}], "margin": 0.05}
  denied, stated = (rule_of(design, each, "comparisons") for each in ({"kind": "NoHigher"}, {}))
  bounds = np.array([[0.01, 0.06], [0.07, 0.09]])  # These are two lower and two upper bounds.
  assert denied.outcomes(bounds).tolist() == ["unresolved", "better"]
  assert stated.outcomes(bounds).tolist() == ["better", "better"]
