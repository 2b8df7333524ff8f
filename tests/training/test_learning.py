"""The bundled configs reach their documented results. Minutes each."""

import pytest

import agentrl_jax

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
  ("name", "method", "seed", "least_gain", "least_success"),
  [
    ("quickstart", "grpo", 0, 0.4, 0.8),
    ("quickstart", "grpo", 1, 0.4, 0.8),
    ("quickstart", "grpo", 2, 0.4, 0.8),
    ("quickstart", "ppo", 0, 0.3, 0.0),
    ("bandit", "ppo", 0, 0.3, 0.7),
    ("gridworld", "ppo", 0, 0.3, 0.7),
    ("frozen_lake", "grpo", 0, 0.25, 0.5),
    ("sokoban", "grpo", 0, 0.25, 0.5),
    ("sat", "grpo", 0, 0.2, 0.35),
    ("searchgym", "grpo", 0, 0.15, 0.85),
    ("sql", "grpo", 0, 0.4, 0.6),
  ],
)
def test_held_out_success_rises(tmp_path, name, method, seed, least_gain, least_success):
  config = agentrl_jax.load_config(name)
  config.method, config.seed = method, seed
  summary = agentrl_jax.train(config, tmp_path)
  assert summary["success_after"] >= max(summary["success_before"] + least_gain, least_success)


@pytest.mark.parametrize("name", ["oprl", "prime", "spa_rl", "cooper", "igpo"])
def test_a_prms_defaults_do_not_collapse_a_run(tmp_path, name):
  config = agentrl_jax.load_config("two_hops")
  config.method = name
  assert agentrl_jax.train(config, tmp_path)["success_after"] >= 0.7
