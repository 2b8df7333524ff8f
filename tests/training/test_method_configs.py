"""Each method that has a config of its own runs in the real loop, and resumes exactly."""

import pytest

import agentrl_jax
from agentrl_jax.config.loading import override
from experiments.survey_configs import TRIALS
from tests import support

pytestmark = pytest.mark.slow
SHORT = "log.progress=false optimizer.decay_steps=20 eval.tasks=4 eval.sets={} rollout.tasks=4"
WARM_UPS = dict.fromkeys(("archer", "digi_q"), "critic.warmup")
WARM_UPS |= dict.fromkeys(("reward_model", "themis", "dr_irl"), "prm.warmup")


def trained(method, steps, workdir):
  config = agentrl_jax.load_config(TRIALS[method].config)
  config.update_from_flattened_dict(
    {"method": method, "steps": steps, **dict(TRIALS[method].settings)}
  )
  # After a shorter cold start these never succeed, and so have no gradient.
  if method not in ("chain_of_agents", "toolbox", "dynamic_iou"):
    config.cold_start.steps = min(config.cold_start.steps, 60)
  if method in ("coda", "cloze", "toolgen"):
    config.phases[0]["steps"] = 2
  if method in WARM_UPS:
    override(config, WARM_UPS[method], "2")
  if method == "ur2":  # A task's first group only measures it.
    config.curriculum.pool = 4
  if method == "urpo":
    config.mixture.weights = {}
  support.overridden(config, SHORT)
  return agentrl_jax.train(config, workdir)["params_sha256"]


@pytest.mark.parametrize("method", TRIALS)
def test_it_resumes_exactly(method, tmp_path):
  trained(method, 3, tmp_path / "broken")
  assert trained(method, 6, tmp_path / "broken") == trained(method, 6, tmp_path / "whole")
  broken, whole = (logs_without_times(tmp_path / name) for name in ("broken", "whole"))
  learning = ("grad_norm", "memory/notes")
  assert broken == whole
  assert any(x for row in whole[3:] for key, x in row.items() if key.endswith(learning))


def logs_without_times(workdir):
  rows = support.read_rows(workdir / "metrics.jsonl")
  return [{k: x for k, x in row.items() if "time/" not in k and "second" != k[-6:]} for row in rows]
