import json

import numpy as np
import pytest

from agentrl_jax import cli
from agentrl_jax.ablation import pilot
from agentrl_jax.analysis.verdicts import Rule
from tests.ablation.test_plan import ARMS, plan_of
from tests.ablation.test_running import STUDY, calls, study  # noqa: F401
from tests.analysis.test_verdicts import GAINS, ending_at, study_of


@pytest.mark.slow
@pytest.mark.ci
def test_a_pilot_runs_other_seeds_after_tuning_and_leaves_the_results(study, tmp_path, capsys):  # noqa: F811
  tune = "tune=Tune({'learner.epochs': [1]}, seeds=[1001], widenings=0), threshold"
  text = STUDY.replace("import Higher", "import Tune, Higher").replace("threshold", tune)
  (tmp_path / "studies/rates.py").write_text(text.replace("range(5)", "[0, 1000]"))
  (work := tmp_path / "work").mkdir()
  (work / "results.json").write_text("kept")
  flags = ["ablate", *study, "--pilot=0.05", "--seeds=3", "--workers=1"]
  assert cli.main(flags) == 0 and "With 10 seeds" in capsys.readouterr().out
  made = [path.removeprefix(f"{work}/").split("/") for _, path in calls(tmp_path)]
  assert [parts[0] for parts in made] == ["tuning"] * 2 + ["pilot"] * 6
  assert {parts[-1] for parts in made[2:]} == {"seed-1002", "seed-1003", "seed-1004"}
  found = json.loads((work / "pilot.json").read_text())
  assert found["comparisons"][0]["gains"] == [0.3] * 3 and found["seeds_advised"] == 10
  assert json.loads((work / "study.json").read_text())["seeds"] == [0, 1000]
  assert (work / "results.json").read_text() == "kept" and not list(tmp_path.glob("results/*"))
  assert cli.main(flags) == 0 and len(calls(tmp_path)) == 8


def test_each_comparison_is_planned_for_its_own_gain_under_its_own_rule(tmp_path):
  stated = "[Higher('a', 'b'), NoHigher('b', 'a', margin=0.1), Higher('a', 'b', metric='reward')]"
  curves = {"a": ending_at(0.5 + GAINS), "b": ending_at([0.5] * 5)}
  found = study_of(tmp_path, f"control=Higher('a', 'b'), comparisons={stated}", curves)
  advice = pilot.advised(found, 0.05)
  planned = [*advice["controls"], *advice["comparisons"]]
  assert [c["planned_gain"] for c in planned] == [0.15, 0.05, 0, 0.15]
  most, fewer = (
    Rule(0.05 / 3).seeds_needed(GAINS, 0.05),
    Rule(0.05 / 3, 0.1, least=0.1).seeds_needed(-GAINS, 0),
  )
  assert [c["planned_seeds"] for c in planned] == [10, most, fewer, 10] and most > fewer > 10
  assert advice["seeds_advised"] == most and "verdict" not in advice
  assert "too many" in pilot.text(pilot.advised(found, 0.001))

  doubtful = pilot.advised(study_of(tmp_path, "control=Higher('b', 'a')", curves), 0.05)
  assert "likely to fail" in pilot.text(doubtful) and "Warning" not in pilot.text(advice)

  curves["a"][0][1] = np.nan
  unscored = pilot.advised(study_of(tmp_path, f"comparisons={stated}", curves), 0.05)
  assert unscored["seeds_advised"] is None and "lacks a score" in pilot.text(unscored)


@pytest.mark.parametrize(
  ("stated", "flag", "message"),
  [
    ("", "--workers=1", "has none"),
    ("comparisons=[Higher('a', 'b')]", "--seeds=2", "three seeds or more"),
    ("comparisons=[Higher('a', 'b')]", "--shard=0/2", "Leave out --shard"),
  ],
)
def test_mistakes(stated, flag, message, tmp_path, capsys):
  flags = [f"--study={plan_of(tmp_path, f'arms={ARMS}, {stated}').path}", flag, "--pilot=0.1"]
  assert cli.main(["ablate", *flags, f"--workdir={tmp_path / 'w'}"]) == 2
  assert message in capsys.readouterr().err and not (tmp_path / "w").exists()
