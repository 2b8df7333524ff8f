"""A reward model in whole runs: what it pays, and when it and the policy learn."""

import json

import pytest

from agentrl_jax.config.validation import resolve
from agentrl_jax.core.errors import StoppedError
from agentrl_jax.training.run import run
from tests import support

pytestmark = [pytest.mark.slow, pytest.mark.ci]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
  cold_starts = tmp_path_factory.mktemp("cold")

  def train(overrides, phases=(), workdir=None, **keys):
    config = support.smoke(f"optimizer.learning_rate=3e-3 {overrides}")
    config.update_from_flattened_dict({"phases": list(phases), **keys})
    run(resolve(config), workdir := workdir or tmp_path_factory.mktemp("run"), cold_starts)
    return support.read_rows(workdir / "metrics.jsonl")

  return train


def test_terms_add_to_the_score_and_dpo_pairs_by_their_sum(train, tmp_path):
  settings = "method=dpo prm.name=reward_model prm.warmup=1 reward.weights.relative_length=0.5"
  row = train(settings, workdir=tmp_path)[-1]
  replaced = row["reward/correct"] + row["reward/reward_model"]
  assert row["reward"] == pytest.approx(replaced + row["reward/relative_length"], abs=1e-5)
  shown = list(
    map(json.loads, (tmp_path / "episodes/train-00000003.jsonl").read_text().splitlines())
  )
  assert len(shown) == 8  # The true rewards of some groups tie, and the model's of none.
  for episode in shown:
    parts = episode["reward_parts"]
    score = sum(turn["score"] for turn in episode["turns"])
    assert parts["correct"] + parts["reward_model"] == pytest.approx(score, rel=1e-3, abs=1e-5)
  assert all(a["reward"] > b["reward"] for a, b in zip(shown[::2], shown[1::2], strict=True))


def test_a_warm_up_counts_from_the_models_start_and_holds_every_loss(train):
  model = {"method": "reward_model", "prm.warmup": 1, "prm.freeze": True}
  phases = [{"steps": 1}, {"steps": 2, **model}, {"reset_reference": True, **model}]
  rows = train("steps=4 imitation.name=amft", phases)
  assert [("prm/loss" in row, "grad_norm" in row) for row in rows] == [
    *((False, True), (True, False), (False, True), (False, True))
  ]
  assert rows[3]["prm/reward"] != 0


ARCHER = "method=archer critic.count=1 critic.updates=1 critic.warmup=1"


def test_another_learning_rate_keeps_the_buffer_and_the_critics_age(train):
  rows = train(ARCHER, [{"steps": 2}, {"optimizer.learning_rate": 1e-3}])
  assert [(row["replay/buffer"], "grad_norm" in row) for row in rows] == [(16, 0), (32, 1), (48, 1)]


def test_replayed_episodes_do_not_hide_a_broken_reward(train):
  def term(group, step):
    return [1 / (step.number < 3)] * len(group.episodes)

  with pytest.raises(StoppedError, match="after 3 steps in which 16 of 16 episodes failed"):
    train(f"{ARCHER} steps=9", **{"reward.group_terms": {"mine": term}})
