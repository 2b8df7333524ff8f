"""These tests play the witnesses' task by hand."""

import collections
import random

import pytest

from agentrl_jax.envs import Task, check_environment
from agentrl_jax.envs.diagnostics.witnesses import APPROACHES, SUSPECTS, Case, Witnesses
from tests import support

ENV = Witnesses()
CASE = Case("C", (("ada", ("C", "A", "D", "B")), ("ben", ("A", "C", "B", "D"))))


def play(*actions, state=CASE):
  turns = []
  for action in actions:
    state, feedback = ENV.step(state, action, random.Random(0))
    turns.append(feedback)
  return state, turns


def test_it_conforms():
  assert len(check_environment(*support.environment("witnesses", ""))) == 5


@pytest.mark.parametrize("suspect, reward", [("C", 1), ("D", 0)])
def test_only_naming_the_culprit_pays(suspect, reward):
  state, turns = play("ask", "urge", f"<answer> {suspect} </answer>")
  assert [turn.observation for turn in turns] == [" C ben", " D ?", ""]
  assert [(turn.reward, turn.done) for turn in turns] == [(0, False), (0, False), (reward, True)]
  assert (turns[-1].answer, turns[-1].success, ENV.progress(state)) == (suspect, bool(reward), 1)


@pytest.mark.parametrize("actions", [["<answer> C </answer>"], ["ada"], ["ask", "beg", "ask"]])
def test_an_action_out_of_its_place_loses_at_once(actions):
  last = play(*actions)[1][-1]
  assert (last.done, last.valid, last.success, last.answer) == (True, False, False, None)


def test_each_witness_tells_the_truth_after_the_same_one_approach_in_every_task():
  truthful = collections.defaultdict(set)
  for task in (Task("", seed) for seed in range(100)):
    state, name = ENV.reset(task)
    replies = [play(approach, state=state)[0].heard[0] for approach in APPROACHES]
    assert sorted(replies) == list(SUSPECTS)
    truthful[name].add(APPROACHES[replies.index(ENV.gold(task))])
  assert sorted(each for own in truthful.values() for each in own) == sorted(APPROACHES * 2)


def test_random_play_answers_with_the_commonest_reply_and_not_with_the_culprit():
  state = Case("C", (), ("B", "C", "B", "A", "D"))
  answers = {ENV.random_action(state, random.Random(seed)) for seed in range(20)}
  assert answers == {"<answer> B </answer>"}
