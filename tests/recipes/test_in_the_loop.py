"""Each recipe's mechanism acts in the real loop, and at its neutral setting it is its base."""

import functools
import shlex

import pytest

import agentrl_jax
from agentrl_jax.config.loading import override
from agentrl_jax.config.validation import resolve
from agentrl_jax.training.run import run
from experiments.survey_configs import TRIALS
from tests import support

pytestmark = [pytest.mark.slow, pytest.mark.ci]
SHORT = "steps=3 log.progress=false log.episodes_every=1 eval.tasks=4 eval.sets={} phases=[]"
SHORT += " rollout.tasks=4 model.layers=1 model.width=32 model.mlp_width=64 cold_start.steps=60"
SHORT += " cold_start.learning_rate=2e-2 learner.micro_batch_tokens=256"
RANKED = "advantage.name=grpo loss.objective=clip loss.aggregation=seq-mean-token-mean"
RANKED += " loss.kl_coef=0 learner.minibatches=1"
FROZEN = "method=grpo optimizer.learning_rate=0"

# A method, what it needs here, a metric of its mechanism, its neutral setting, and its base.
RECIPES = [
  ("vpo", "", "reward/vpo", "reward.weights.vpo=0", "method=grpo"),
  ("rank_grpo", "", "kl", RANKED, "method=grpo"),
  (
    "dw_grpo",
    "reward.dynamic_window=2",
    "reward/dynamic_weights",
    "reward.dynamic_temperature=1e9",
    "method=grpo reward.dynamic_window=0",
  ),
  ("text2grad", "", "prm/weight", "prm.weight=0", "prm.name=none prm.judge="),
  ("promed", "", "prm/weight", "prm.weight=0", "method=grpo"),
  ("agent_evolver", "", "prm/weight", "prm.weight=0", "method=grpo prm.judge="),
  (
    "masa",
    "",
    "closed_book/reward",
    "reward.weights.masa=0 guidance.closed_book=false",
    "method=grpo",
  ),
  ("fun_rl", "", "entropy_bonus", "advantage.entropy_bonus=1e-9", "method=grpo"),
  ("chat_r1", "", "reward/chat_r1", "reward.query_weight=0", "method=ppo"),
  ("reseek", "", "reward/reseek", "reward.weights.reseek=0", "method=grpo"),
  ("duration_aware", "", "duration/mean", "env.passwords.seconds=1", "method=grpo"),
  ("latr", "lookahead.least=0.1", "runner_up/episodes", "lookahead.until=0", "method=grpo"),
  ("rex_rag", "probes.chance=1", "probe/kept", "probes.chance=0 loss.kl_coef=0", "method=grpo"),
  ("snapshot", "", "assisted/episodes", "guide.chance=1e-9", "method=ppo"),
  ("ppo_pp", "", "assisted/episodes", "guide.chance=1e-9", "method=ppo"),
  ("aggrevated", "", "assisted/episodes", "guide.chance=1e-9", "method=ppo"),
  (
    "ur2",
    "curriculum.pool=4",
    "closed_book/episodes",
    "guidance.hard_below=0 reward.weights.ur2=0",
    "method=grpo",
  ),
  (
    "hard_focus",
    "curriculum.focus=[2] curriculum.pool=8",
    "curriculum/tasks",
    "curriculum.focus=[]",
    "method=grpo curriculum.focus=[]",
  ),
  (
    "c3po",
    "loss.token_budget=64",
    "budget_share",
    "loss.token_budget=99999",
    "method=lite_ppo advantage.name=grpo loss.token_budget=0",
  ),
  ("red", "", "demonstration/weight", "replay.demonstration=false", "method=grpo"),
  (
    "muon_clip",
    "optimizer.max_logit=0.5",
    "qk_clip/heads",
    "optimizer.max_logit=1e9",
    "method=grpo optimizer.max_logit=0",
  ),
  ("rank_reward", "", "reward/rank_reward", "reward.weights.rank_reward=0", "method=grpo"),
  ("erank", "", "reward/erank", "reward.weights.erank=0 advantage.name=grpo", "method=grpo"),
  (
    "toolgen",
    "rollout.group_size=16",
    "replay/episodes",
    "replay.per_task=0 replay.oracle=false loss.aggregation=seq-mean-token-sum",
    "method=expert_iteration",
  ),
  ("cloze", "", "member/cloze/reward", "filter.rounds=10", "method=dapo"),
]


@pytest.fixture(scope="module")
def rows_of(tmp_path_factory):
  cold_starts = tmp_path_factory.mktemp("cold")

  @functools.cache
  def rows_of(method, overrides):
    config = agentrl_jax.load_config(TRIALS[method].config)
    config.update_from_flattened_dict({"method": method, **TRIALS[method].settings})
    for text in shlex.split(f"{SHORT} {overrides}"):
      override(config, *text.split("=", 1))
    run(resolve(config), workdir := tmp_path_factory.mktemp("run"), cold_starts, scores_only=True)
    rows = support.read_rows(workdir / "metrics.jsonl")
    assert not any(row["failed_episodes"] or row["skipped_updates"] for row in rows)
    return rows

  return rows_of


def course(rows):
  return [value for row in rows for value in (row.get("grad_norm", 0), row["spent/tokens"])]


@pytest.mark.parametrize(
  ("method", "given", "metric", "neutral", "base"), RECIPES, ids=[x[0] for x in RECIPES]
)
def test_it_acts_and_at_its_neutral_setting_is_its_base(
  method, given, metric, neutral, base, rows_of
):
  rows, plain = rows_of(method, given), course(rows_of(method, f"{given} {base}"))
  assert any(row.get(metric) for row in rows) and course(rows) != pytest.approx(plain, rel=1e-5)
  assert course(rows_of(method, f"{given} {neutral}")) == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("method", ["case_memory", "training_free_grpo", "playbook"])
def test_a_memory_changes_the_prompts_and_without_notes_it_is_the_frozen_policy(method, rows_of):
  def entropies(overrides):
    return [row["entropy"] for row in rows_of(method, f"rollout.tasks=16 {overrides}")]

  own, frozen = entropies(""), entropies(FROZEN)
  assert own[0] == frozen[0] and own[-1] != frozen[-1]
  if method != "case_memory":
    assert entropies(f"memory.writer={__name__}:silent") == frozen


def silent(instruction, notes, episodes):
  return ""
