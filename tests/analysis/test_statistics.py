import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from agentrl_jax.analysis import attempts, statistics
from agentrl_jax.core.records import (
  Episode,
  Feedback,
  Group,
  Origin,
  Segment,
  StopReason,
  Task,
  Turn,
)

RLIABLE = json.loads((Path(__file__).parents[1] / "fixtures/rliable_reference.json").read_text())


@pytest.mark.parametrize("case", RLIABLE["cases"], ids=lambda case: str(np.shape(case["x"])))
def test_against_rliable(case):
  x, y, chance = np.array(case["x"]), np.array(case["y"]), statistics.probability_of_improvement
  assert statistics.iqm(x) == pytest.approx(case["iqm"], abs=1e-12)
  assert chance(x, y) == pytest.approx(case["probability"], abs=1e-12)
  # The resamples are not the same ones, and the probability moves in steps.
  interval = statistics.bootstrap_interval(statistics.iqm, x)
  np.testing.assert_allclose(interval, case["iqm_interval"], atol=0.005)
  interval = statistics.bootstrap_interval(chance, x, y)
  np.testing.assert_allclose(interval, case["probability_interval"], atol=0.021)


def test_the_bootstrap_keeps_tasks_apart():
  scores = np.tile([0.0, 1.0], (6, 1))  # Pooled resampling would vary the tasks' shares.
  assert statistics.bootstrap_interval(statistics.iqm, scores).tolist() == [0.5, 0.5]


def test_the_p_value_against_scipy_and_against_every_swap():
  gains = np.random.default_rng(0).normal(0.5, 1, 12)
  theirs = scipy.stats.wilcoxon(gains, alternative="greater", method="exact").pvalue
  assert statistics.p_value(gains) == pytest.approx(theirs)

  tied = np.array([0.3 - 0.2, 0.1, -0.1, 0, 0.3, 0.3, 0.2])
  ranks, signs = [2, 2, 2, 5.5, 5.5, 4], list(itertools.product((0, 1), repeat=6))
  assert statistics.p_value(tied) == np.mean(np.dot(signs, ranks) >= 19)
  assert statistics.p_value(np.zeros(5)) == 1


@pytest.mark.parametrize(("threshold", "x"), [(0.1, 0), (0.4, 50), (0.7, 280), (0.9, np.inf)])
def test_first_reaching(threshold, x):
  curve = np.array([0, 100, 200, 300]), np.array([0.2, 0.6, 0.3, 0.8])
  assert statistics.first_reaching(*curve, threshold) == pytest.approx(x)


@pytest.mark.parametrize("k", [1, 2, 8, 10])
def test_pass_at_k_is_the_mean_over_all_subsets(k):
  subsets = list(itertools.combinations([True] * 3 + [False] * 7, k))
  assert attempts.pass_at_k(10, 3, k) == pytest.approx(np.mean(list(map(any, subsets))))
  assert attempts.pass_all_k(10, 3, k) == pytest.approx(np.mean(list(map(all, subsets))))


@pytest.mark.parametrize("wins", [0, 7, 20])
def test_with_one_attempt_or_attempts_that_agree_the_interval_is_wilsons(wins):
  expected = scipy.stats.binomtest(wins, 20).proportion_ci(method="wilson")
  for episodes in (20, 160):
    interval = attempts.success_interval([1] * wins + [0] * (20 - wins), episodes)
    assert interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize("alike", [0.2, 50])
def test_the_interval_covers_whether_tasks_differ_or_not(alike):
  rng = np.random.default_rng(0)
  rates = rng.binomial(8, rng.beta(alike, 3 * alike, (1000, 50))) / 8
  low, high = np.transpose([attempts.success_interval(row.tolist(), 400) for row in rates])
  assert 0.93 < np.mean((low < 0.25) & (0.25 < high)) < 0.98


def attempt(answer, success=False, stop=StopReason.DONE):
  action = Segment((1, 2), Origin.POLICY, Segment((1, 2, 3), Origin.PROMPT))
  feedback = Feedback(reward=float(success), success=success, answer=answer)
  return Episode(Task("t"), (), (Turn(action, "", feedback),), stop)


def test_a_summary_by_hand():
  outage = attempt("7", stop=StopReason.UNAVAILABLE)
  groups = [
    [attempt("3"), attempt("1,000", True), attempt("1000.0", True)],  # Two spellings, one answer.
    [attempt(None), attempt(None), attempt("a", True)],  # No answer is no vote.
    [attempt("-3"), attempt("3", True), outage],  # The earlier wins a tie.
    [outage] * 3,
  ]
  summary = attempts.summarize([Group(Task("t"), tuple(group)) for group in groups], [1, 2, 3])
  assert (summary["tasks"], summary["episodes"], summary["failed_episodes"]) == (3, 8, 4)
  assert (summary["success"], summary["majority_vote"]) == pytest.approx((0.5, 2 / 3))
  assert summary["pass@k"] == pytest.approx({"1": 0.5, "2": 8 / 9, "3": 1})
  assert summary["pass^k"] == pytest.approx({"1": 0.5, "2": 1 / 9, "3": 0})
  assert (summary["sampled_tokens"], summary["input_tokens"], summary["turns"]) == (2, 3, 1)
