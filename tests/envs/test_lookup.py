"""These test `lookup`, and `filler`, which is built on it."""

import collections
import dataclasses
import random
import statistics

import pytest

from agentrl_jax.analysis import metrics
from agentrl_jax.core.records import Feedback, StopReason
from agentrl_jax.envs import Filler, Lookup
from tests import support

TASKS = Lookup().tasks("train")[:2000]


def key_of(env, task):
  return env.reset(task)[1][-1].content


def test_both_splits_have_one_table_in_which_no_letter_beats_chance():
  env = Lookup(keys=6, letters=3)
  for split in ("train", "eval"):
    tasks = env.tasks(split)[:100]
    table = {(key_of(env, task), env.oracle(env.reset(task)[0])) for task in tasks}
    assert table == set(zip("ba be bi bo da de".split(), "ABCABC", strict=True))


@pytest.mark.parametrize(
  ("action", "won", "valid"),
  [
    ("A", True, True),
    ("<answer>A</answer>", True, True),
    ("B", False, True),
    ("E", False, False),
    ("AB", False, False),
    ("", False, False),
  ],
)
def test_only_the_keys_own_letter_wins(action, won, valid):
  [feedback] = support.played(Lookup(keys=1), TASKS[0], action)[1]
  assert feedback == Feedback(reward=float(won), done=True, success=won, valid=valid)


def test_an_unsolvable_task_looks_like_any_other_and_is_never_held_out():
  env = Lookup(unsolvable=0.75)

  def winners(task):
    return sum(support.played(env, task, letter)[1][0].success for letter in "ABCD")

  counts = collections.Counter(map(winners, TASKS))
  assert set(counts) == {0, 1} and counts[0] == pytest.approx(1500, abs=60)
  assert set(map(winners, env.tasks("eval")[:50])) == {1}
  assert all(env.reset(task)[1] == Lookup().reset(task)[1] for task in TASKS[:50])


def test_the_outcome_is_shown_before_the_filler_which_cannot_change_it():
  env, rng = Filler(chance=0.25, instructions=False), random.Random(0)
  start, _ = env.reset(TASKS[0])
  wrong = next(letter for letter in "AB" if letter != env.oracle(start))
  for letter, wins in ((env.oracle(start), 100), (wrong, 0)):
    answered = [env.step(start, letter, rng) for _ in range(400)]
    assert sum(seen.observation == "won" for _, seen in answered) == pytest.approx(wins, rel=0.25)
    for state, seen in answered[:20]:
      won = {"won": True, "lost": False}[seen.observation]
      assert not seen.reward and not seen.done and env.optimal_value(state) == won
      for text in ("", "um", "um " * 99, env.oracle(start)):
        assert env.step(state, text, rng)[1] == Feedback(reward=float(won), done=True, success=won)


@pytest.mark.parametrize("won", [False, True])
def test_the_cold_start_shows_the_same_lengths_after_either_outcome(won):
  env, rng = Filler(), random.Random(0)
  state = env.reset(TASKS[0])[0]._replace(won=won)
  lengths = [len(env.random_action(state, rng).split()) for _ in range(2000)]
  assert statistics.fmean(lengths) == pytest.approx(1 / (1 - 0.6), abs=0.15)


def test_lengths_are_reported_by_outcome_and_without_failed_episodes():
  def episode(length, won, stop=StopReason.DONE):
    plain = support.episode([0], [1] * length)
    turn = dataclasses.replace(plain.turns[0], feedback=Feedback(success=won))
    return dataclasses.replace(plain, turns=(turn,), stop=stop)

  episodes = [episode(2, True), episode(5, False), episode(8, False, StopReason.MAX_TOKENS)]
  row = metrics.episode_metrics([*episodes, episode(99, False, StopReason.ERROR)])
  assert (row["policy_tokens"], row["policy_tokens/won"], row["policy_tokens/lost"]) == (5, 2, 6.5)
