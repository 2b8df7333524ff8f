"""The table of methods claims only what the recorded studies show."""

import pytest

from agentrl_jax.methods import METHODS
from experiments import document, evidence
from experiments.survey_configs import TRIALS

NOT_SHOWN = "No study shows a gain."
LINK = "[`trial`](results.md#trial)"


def cell(monkeypatch, *outcomes, uninformative=False, metric="success", **more):
  links = [("trial", "A", "B", "dapo gspo"), ("unrecorded", "A", "B", "dapo")]
  monkeypatch.setattr(evidence, "LINKS", links)
  pair = {"arm": "A", "than": "B", "task": "", "outcome": "better"}
  ours = [pair | {"outcome": outcome} | more for outcome in outcomes]
  results = {"controls": [pair], "comparisons": [*ours, pair | {"arm": "C"}]}
  results |= {"uninformative": uninformative, "design": {"metric": metric}}
  assert evidence.findings("ppo", {"trial": results}) == [NOT_SHOWN]
  return " ".join(evidence.findings("dapo", {"trial": results}))


def test_a_better_arm_shows_a_mechanism_and_hides_no_loss(monkeypatch):
  won = f"{LINK}: **A was higher than B in success**."
  assert cell(monkeypatch, "better") == won
  assert cell(monkeypatch, "better", metric="turns") == won.replace("success", "turns")
  sooner = cell(monkeypatch, "better", kind="Faster", cost="episodes", threshold=0.5)
  assert sooner.startswith(f"{LINK}: **A was lower than B in ") and sooner.endswith(" to 0.5**.")
  both = f"{LINK}: A was lower than B in success. {won}"
  assert cell(monkeypatch, "worse", "better") == both


@pytest.mark.parametrize(
  ("outcome", "words"),
  [
    ("worse", "was lower than"),
    ("no gain", "was not usefully higher than"),
    ("unresolved", "is unresolved against"),
  ],
)
def test_no_other_outcome_shows_one(monkeypatch, outcome, words):
  assert cell(monkeypatch, outcome) == f"{NOT_SHOWN} {LINK}: A {words} B in success."


def test_nor_does_a_control_an_uninformative_study_or_a_refuted_denial(monkeypatch):
  assert cell(monkeypatch) == NOT_SHOWN
  assert cell(monkeypatch, "better", uninformative=True) == f"{NOT_SHOWN} {LINK} is uninformative."
  assert cell(monkeypatch, "better", kind="NoHigher").startswith(NOT_SHOWN)


def has_mechanism(method, ours, theirs):
  """One arm has the method or one of its settings, and the other arm has something else."""
  recipe = {"method": method, **METHODS[method].settings}
  differing = {key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key)}
  chosen = {"loss.aggregation": None} | recipe  # The default, token-mean, is not recorded.
  is_set = any(ours.get(key) == chosen[key] for key in differing & chosen.keys())
  # An arm may also turn off a part that only the method turns on.
  parts = {key.partition(".")[0] for key in recipe} if ours.get("method") == method else set()
  if ours.get("method") == theirs.get("method") == method and method in TRIALS:
    # Its environment and its players are part of it, and `steps` turns off its only reward.
    parts |= {"env", "roles", "model", "phases", "histories", "steps"}
    return any(key.partition(".")[0] in parts for key in differing)
  return is_set or any(key.partition(".")[0] in parts for key in differing - ours.keys())


@pytest.mark.parametrize(("study", "arm", "than", "methods"), evidence.LINKS)
def test_each_link_is_of_a_comparison_that_tests_its_methods(study, arm, than, methods):
  results = document.all_results()[study]
  assert evidence.comparisons_of(results, arm, than)
  for arms in results["design"]["settings"].values():
    for name in methods.split():
      assert has_mechanism(name, arms[arm], arms[than]) or has_mechanism(
        name, arms[than], arms[arm]
      )


def test_arms_that_differ_in_something_else_do_not_test_a_method():
  arms = document.all_results()["noisy_tools"]["design"]["settings"][""]
  assert not has_mechanism("gigpo", arms["SimpleTIR"], arms["GRPO"])


def test_every_comparison_of_two_methods_has_a_link():
  compared = {
    (study, each["arm"], each["than"])
    for study, results in document.all_results().items()
    for arms in results["design"]["settings"].values()
    for each in results["comparisons"]
    if arms[each["arm"]].get("method") != arms[each["than"]].get("method")
  }
  assert compared and compared <= {link[:3] for link in evidence.LINKS}
