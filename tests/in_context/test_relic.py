"""These tests cover ReLIC's partial updates on a scripted engine, and short runs of each method."""

import collections
import json
import types

import numpy as np
import pytest

import agentrl_jax
from agentrl_jax import InputError, Step
from agentrl_jax.algos.critics import turn_gae
from agentrl_jax.analysis.metrics import episodes_of
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.step import next_step
from agentrl_jax.learner import batches
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from agentrl_jax.training.in_context import episode_source
from agentrl_jax.training.rollouts import Rollouts
from tests import support
from tests.in_context.test_histories import parts_of
from tests.scripted import ScriptedEngine


def head(params, episodes):
  """This critic's value before a token is the token's index."""
  return np.tile(np.arange(99.0)[:, None] + [0, 1], (len(episodes), 1, 1))


@pytest.fixture
def make(chatml):
  def make(overrides=""):
    def pull(context, rng):
      return [*chatml.encode(rng.choice("abc")), chatml.end_token]

    parts = parts_of("relic", f"rollout.tasks=3 env.bandit.gap=0.5 {overrides}")
    env, critic = parts.build_environment(), types.SimpleNamespace(head=head)
    resources = LoopResources(env, chatml, None, parts.rollout, critic)
    worker = RolloutWorker(EpisodeSpec(env, chatml, parts.rollout.budgets))
    limits = {"staleness": 0, "last_step": 99, "check_signals": lambda: None}
    plan = parts.plan.build(resources)
    rollouts = Rollouts(worker, lambda: ScriptedEngine(pull), Sampling(), plan, None, **limits)
    return episode_source(parts, rollouts, resources)

  return make


def run(source, count, step=None):
  step = step or Step(0)
  return [
    (step := next_step(step), episodes_of(source(step, {"policy": {}}))) for _ in range(count)
  ]


def played(episodes):
  return [[(t.action.all_tokens(), t.feedback, t.masked) for t in e.turns] for e in episodes]


def test_each_update_trains_the_newest_slice_and_the_last_trains_everything(make):
  history = run(make("relic.shuffle=false"), 5)
  trained = [[not turn.masked for turn in episodes[0].turns] for _, episodes in history]
  assert trained == [[1, 1], [0, 0, 1, 1], [0, 0, 0, 0, 1, 1], [1] * 8, [1, 1]]
  assert [turn.action.version for turn in history[3][1][0].turns] == [0, 0, 1, 1, 2, 2, 3, 3]
  assert [step.metrics["spent/episodes"] for step, _ in history] == [3, 0, 0, 0, 3]
  assert {step.metrics["spent/tokens"] for step, _ in history} == {3 * 2 * 2}
  assert history[0][1][0].task == history[3][1][0].task != history[4][1][0].task
  assert played(history[3][1]) == played(run(make("relic.updates=1"), 1)[0][1])


def test_the_value_at_a_cut_worked_by_hand(make):
  """The turns' values are 0 and 2, and the next context's is 4. The discounts are 1/2 and 1/4."""
  history = run(make("advantage.gamma=0.5 advantage.boundary_gamma=0.25"), 4)
  assert [e[0].final_rewards.get("bootstrap") for _, e in history] == [0.5, 1, 1.5, None]
  episode = history[0][1][0]
  first, second = (sum(turn.feedback.reward_parts.values()) for turn in episode.turns)
  experience = batches.experience([episode], [0], 4, np.arange(4.0)[None])
  targets = turn_gae(experience, 0.5, 1.0, 0.25).value_targets[0, ::2]
  np.testing.assert_allclose(targets, [first + 0.5 * (second + 4 / 8), second + 4 / 8])


def test_shuffling_moves_whole_finished_episodes_and_leaves_the_open_one(make):
  def pieces(turns):
    path = [segment.tokens for segment in turns[6].action.path()]
    return [tuple(path[n : n + 4]) for n in (1, 5, 9)]

  overrides = "rollout.max_turns=9 relic.updates=3 rollout.tasks=8"  # The first cut is mid-episode.
  plain, mixed = (run(make(f"{overrides} relic.shuffle={x}"), 3) for x in ("false", "true"))
  assert played(plain[1][1]) == played(mixed[1][1])  # Only one episode had finished.
  pairs = [
    (pieces(a.turns), pieces(b.turns)) for a, b in zip(plain[2][1], mixed[2][1], strict=True)
  ]
  assert all(collections.Counter(a) == collections.Counter(b) for a, b in pairs)
  assert any(a != b for a, b in pairs)
  assert [e.reward for e in plain[2][1]] == pytest.approx([e.reward for e in mixed[2][1]])


@pytest.mark.parametrize("done", [1, 3, 4])
def test_a_resumed_run_replays_its_open_episodes(make, done, caplog):
  whole = run(make(), 6)
  resumed = run(make(), 6 - done, whole[done - 1][0])
  assert [played(e) for _, e in resumed] == [played(e) for _, e in whole[done:]]
  assert not caplog.text


def test_an_episode_whose_replay_fails_makes_up_its_slices(make, caplog):
  [(_, episodes)] = run(make("env.bandit.arms=4"), 1, run(make(), 2)[-1][0])
  assert "start again" in caplog.text and [len(each.turns) for each in episodes] == [6] * 3


@pytest.mark.parametrize(
  ("overrides", "reason"),
  [
    ("relic.updates=5", "leave the last one empty"),
    ("advantage.name=vl_dac", "gae or turn_gae"),
    ("reward.weights.overlong=1", "at every cut"),
    ("env.block.same_task=false", "relic.shuffle"),
    ("rollout.partial_tasks=4", "cannot be used with rollout.partial_tasks"),
  ],
)
def test_mistakes_are_refused(overrides, reason):
  with pytest.raises(InputError, match=reason):
    parts_of("relic", overrides)


def train(name, overrides, workdir):
  config = support.config_with(name, f"log.progress=false {overrides}")
  summary = agentrl_jax.train(config, workdir)
  return summary, json.loads((workdir / "evaluations.jsonl").read_text().splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bandit_histories", "dark_histories", "relic"])
def test_a_bundled_config_learns_to_use_its_context(name, tmp_path):
  _, row = train(name, "", tmp_path)
  assert row["block/gain"] > 0.1 and row["block/last"] > row["set/wiped/block/last"] + 0.1
