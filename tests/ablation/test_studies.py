"""One real job of each documented study repeats the start of its recorded curve.

Each job has its study's settings, tuned values and first seed, and ends at an early evaluation.
"""

import json
from dataclasses import replace

import pytest

from agentrl_jax import cli
from agentrl_jax.ablation.plan import STUDIES, Job, Plan
from agentrl_jax.ablation.tuner import Tuner
from agentrl_jax.config.loading import bundled
from experiments import document
from tests import support

# Each study has a task, an arm, the steps to run, and the least that its metric must move by. That
# is half or less of what the recorded seed gained by then, or None where that gain was too small.
JOBS = {
  "branching": ("", "ARPO", 6, 0.1),
  "chain_of_agents": ("", "Chain-of-Agents", 30, None),
  "clip_higher": ("", "CISPO", 6, -0.025),
  "cold_start": ("", "20% demonstrations", 20, None),
  "curriculum": ("", "easy to hard", 32, 0.05),
  "dynamic_sampling": ("", "dynamic sampling", 8, None),
  "estimators": ("", "turn PPO dense", 6, None),
  "exploration": ("bandit", "full", 16, None),
  "exploration_aids": ("", "RED", 10, None),
  "grounding": ("", "GUI-G1", 50, None),
  "in_context": ("", "ReLIC", 80, None),
  "information_gain": ("", "IGPO", 8, 0.1),
  "length_bias": ("", "GRPO", 8, 3),
  "long_horizon": ("", "GiGPO", 9, None),
  "noisy_tools": ("", "SimpleTIR", 12, 0.1),
  "noisy_verifier": ("", "backward", 8, None),
  "off_policy_critics": ("", "ArCHer", 24, None),
  "overoptimisation": ("", "true reward", 16, None),
  "process_rewards": ("", "true progress", 8, 0.3),
  "ranking_credit": ("", "Rank-GRPO", 20, None),
  "replay": ("", "oracle replay", 30, 0.1),
  "search_self_play": ("", "SSP", 60, None),
  "search_teams": ("", "CoSearch", 20, 0.3),
  "self_play": ("", "SPIRAL", 50, -0.05),
  "staleness": ("", "truncated", 8, None),
  "step_credit": ("locks", "RUDDER", 12, 0.2),
  "step_credit_maze": ("", "true progress", 24, None),
  "step_credit_trade": ("", "RUDDER", 16, 0.2),
  "step_scores": ("", "OPRL", 16, 0.15),
  "team_pipelines": ("", "ReAd", 24, None),
  "teams": ("", "MARS2", 8, None),
  "test_time_search": ("", "best-of-N", 24, None),
  "thinking_with_images": ("", "DeepEyes", 30, None),
  "tool_cost": ("", "OTC", 10, -0.05),
  "tricks": ("", "DAPO", 4, 0.15),
  "without_policy_gradient": ("", "hindsight", 80, None),
}
# Processors round differently, so a run may drift from its record as another seed would.
SLACK = 0.06


def test_every_study_has_a_job():
  assert set(JOBS) == set(bundled(STUDIES)) == set(document.all_results())


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_and_scores_as_the_recorded_seeds_did(name, tmp_path, monkeypatch):
  monkeypatch.setenv("JAX_PLATFORMS", "cpu")
  monkeypatch.delenv("XLA_FLAGS", raising=False)  # The worker compiles as a user's would.
  (task, arm, steps, least), plan = JOBS[name], Plan(bundled(STUDIES)[name], seed_count=1)
  job, jobs = Job(task, arm, plan.study.seeds[0]), plan.jobs()
  flags = [f"--study={name}", f"--workdir={tmp_path}", "--seeds=1", "--workers=1"]
  flags += [f"--shard={jobs.index(job)}/{len(jobs)}", f"--config.steps={steps}"]
  flags += [
    f"--config.optimizer.decay_steps={plan.config(job).steps}"
  ]  # Schedules keep their pace.
  found = document.all_results()[name]["design"].get("tuning", ())
  monkeypatch.setattr(Tuner, "tuned", lambda self, *_, **__: replace(self._plan, tuning=found))
  assert cli.main(["ablate", *flags]) == 0

  results = json.loads((tmp_path / "results.json").read_text())
  assert len(results["unfinished"]) == len(jobs) - 1
  rows = support.read_rows(tmp_path / job.path / "metrics.jsonl")
  assert len(rows) == steps and not any(r["failed_episodes"] or r["skipped_updates"] for r in rows)
  assert any(row.get("grad_norm", 0) > 0 for row in rows)  # A critic's warm-up has none.

  ours, recorded = results["tasks"][task], document.all_results()[name]["tasks"][task]
  assert ours["references"] == recorded["references"]
  [curve], seeds = ours["curves"][arm], recorded["curves"][arm]
  values = curve["values"]
  print(name, values, seeds[0]["values"])  # A failure shows both.
  assert len(values) > 1 and curve.get("steps", []) == seeds[0].get("steps", [])[: len(values)]
  for index, value in enumerate(values):
    reached = [seed["values"][index] for seed in seeds]
    assert min(reached) - SLACK <= value <= max(reached) + SLACK
  assert least is None or (values[-1] - values[0]) / least >= 1
