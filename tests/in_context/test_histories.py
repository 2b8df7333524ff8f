"""These tests cover learning histories, their filter and the metrics by episode, with no model."""

import collections
import dataclasses
import random
import statistics

import pytest

from agentrl_jax import InputError, Step
from agentrl_jax.analysis.blocks import block_metrics
from agentrl_jax.analysis.metrics import episodes_of
from agentrl_jax.envs import Feedback
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.rollout.histories import Recorder, resampled, usefulness
from agentrl_jax.rollout.tabular import QLearning, Ucb1
from agentrl_jax.training.in_context import episode_source
from tests import support

ROOMY = "rollout.max_tokens=999 rollout.max_turn_tokens=9"  # The test tokenizer has few pieces.


def parts_of(name, overrides=""):
  config = support.config_with(name, f"{ROOMY} {overrides}")
  return support.parts_of(config)


@pytest.fixture
def source(chatml):
  def source(overrides="", name="bandit_histories"):
    parts = parts_of(name, overrides)
    resources = LoopResources(parts.build_environment(), chatml, None, parts.rollout, None)
    return episode_source(parts, None, resources)

  return source


def test_ucb1_worked_by_hand():
  """Its bounds are 1 + sqrt(2 ln t / (t - 1)) and sqrt(2 ln t), which cross between 5 and 6."""
  learner, rng, pulled = Ucb1("ab", scale=2), random.Random(0), ""
  for _ in range(7):
    pulled += learner.act(None, rng)
    learner.learn([(None, pulled[-1], 0.5 * (pulled[-1] == "a"))], ended=False)
  assert sorted(pulled[:2]) == ["a", "b"] and pulled[2:] == "aaaab"


def test_q_learning_worked_by_hand():
  learner, episode = QLearning("lr"), [("s", "r", 0.0), ("t", "l", 1.0)]
  learner.learn(episode[:1], ended=False)
  learner.learn(episode, ended=True)
  assert learner.values == {"s": {"l": 0, "r": 0.5 * 0.9 * 0.5}, "t": {"l": 0.5, "r": 0}}
  learner.learn(episode, ended=True)
  assert learner.values["s"]["r"] == pytest.approx(0.225 + 0.5 * (0.9 * 0.75 - 0.225))
  rng = random.Random(0)
  assert sum(learner.act("s", rng) == "l" for _ in range(2000)) == pytest.approx(100, abs=30)


def test_lhf_worked_by_hand():
  assert usefulness([0, 1, 2, 2], best=2, stability=1) == (1.25 + 2) / 4 + 1
  assert usefulness([2, 0, 1, 0], best=2, stability=0.5) == (0.75 + 2) / 4 + 0.5 * (1 - 1.5 / 2)
  rng = random.Random(0)
  counts = collections.Counter(n for _ in range(1000) for n in resampled([1, 2, 4], rng))
  assert counts.total() == 3000 and counts[0] == 0 and counts[2] == pytest.approx(2250, abs=80)
  assert resampled([1, 1, 1], rng) == [0, 1, 2]


def test_a_block_has_every_kth_episode_of_a_history_with_the_payouts_that_it_had(source):
  made = source("histories.stride=3 histories.episodes=9 histories.per_task=1 env.bandit.gap=0")
  starts = set()
  for group in made(Step(), {}):
    [history] = made._record(group.task, 0).recorded
    windows = [[(x.actions, x.reward) for x in history[start::3]] for start in range(3)]
    for block in group.episodes:
      pairs = zip(block.turns[0::2], block.turns[1::2], strict=True)
      paid = [block_metrics([block])[f"block/episode_{n}"] for n in (1, 2, 3)]
      shown = [((a.text, b.text), pytest.approx(x)) for (a, b), x in zip(pairs, paid, strict=True)]
      starts.add(windows.index(shown))
  assert starts == {0, 1, 2}


@pytest.mark.parametrize(
  ("name", "overrides", "least", "most"),
  [
    ("bandit_histories", "", 0.5, 0.8),
    ("bandit_histories", "histories.learner=oracle", 0, 0),
    ("bandit_histories", "histories.random_rate=1", -0.15, 0.15),
    ("dark_histories", "", 0.5, 2),
  ],
)
def test_only_a_learner_improves(source, name, overrides, least, most):
  groups = source(f"{overrides} rollout.tasks=32 histories.per_task=2", name)(Step(), {})
  assert least <= block_metrics(episodes_of(groups))["block/gain"] <= most


def test_the_filter_drops_most_random_histories(source):
  shares = []
  for method in ("algorithm_distillation", "lhf"):
    source(f"method={method} histories.random_rate=0.3 rollout.tasks=64")(step := Step(), {})
    shares.append(step.metrics["histories/random"])
  assert shares[0] == pytest.approx(0.3, abs=0.1) and shares[1] < shares[0] / 2


def test_a_step_does_not_depend_on_the_histories_that_earlier_ones_kept(source):
  def tokens(made, number):
    return [e.turns[-1].action.all_tokens() for e in episodes_of(made(Step(number), {}))]

  used, new = (source("curriculum.pool=8 histories.episodes=5 method=lhf") for _ in range(2))
  assert tokens(used, 1) != tokens(used, 2) == tokens(new, 2)


def test_an_environment_that_cannot_be_replayed_is_refused():
  env = parts_of("bandit_histories").build_environment()
  task = env.tasks("train")[0]
  [episode] = Recorder(env, 6).record(task, "ucb1", 1, random.Random(0))
  with pytest.raises(InputError, match="gave another episode"):
    Recorder(env, 6).block(task, [episode._replace(actions=episode.actions[:1])])


@pytest.mark.parametrize(
  ("overrides", "reason"),
  [
    ("env.block.episodes=1", "env.block.episodes to 2 or more"),
    ("env.block.same_task=false", "same_task on"),
    ("histories.stride=2 histories.episodes=4", "to be 5 or more"),
    ("env.name=frozen_lake", "`actions`"),
    ("rollout.max_tokens=60", "does not fit"),
    ("rollout.max_turn_tokens=1", "does not fit"),
    ("method=grpo", "loss.objective=likelihood"),
    ("method=lhf histories.per_task=1", "per_task to 2 or more"),
    ("rollout.staleness=1", "cannot be used with rollout.staleness"),
    ("curriculum.priority=failure", "cannot be used with curriculum.priority"),
  ],
)
def test_mistakes_are_refused(source, overrides, reason):
  with pytest.raises(InputError, match=reason):
    source(overrides)(Step(), {})


def block(*turns):
  """Each turn is a reward, with "|" if an episode ends there and "." if the block does."""
  episode = support.episode([1], *[[2]] * (2 * len(turns) - 1))
  feedbacks = (Feedback("", x, done=end == ".", boundary=bool(end)) for x, end in turns)
  pairs = zip(episode.turns, feedbacks, strict=True)
  return dataclasses.replace(episode, turns=[dataclasses.replace(t, feedback=f) for t, f in pairs])


def test_returns_by_episode_worked_by_hand():
  whole, cut = block((0.25, ""), (0.25, "|"), (1.5, ".")), block((1.0, "|"))
  assert block_metrics([whole, cut]) == {
    **{"block/episode_1": (first := statistics.fmean([1, 2])), "block/episode_2": 3 / 2},
    **{"block/first": first, "block/last": 1.5, "block/gain": 0},
  }
  assert block_metrics([whole])["block/gain"] == 3 - 1
  assert block_metrics([cut]) == block_metrics([block((1.0, "."))]) == {}
