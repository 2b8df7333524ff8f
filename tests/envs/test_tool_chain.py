import random

import pytest

from agentrl_jax.envs import Task, check_environment
from agentrl_jax.envs.diagnostics.tool_chain import ANSWERS, SYNONYMS, ToolChain
from tests import support


@pytest.mark.parametrize("overrides", ["", "env.tool_chain.calls=1"])
def test_it_conforms(overrides):
  assert len(check_environment(*support.environment("tool_chain", overrides))) == 5


def play(*actions):
  env = ToolChain(calls=3, names=1)
  (state, prompt), turns = env.reset(Task("")), []
  for action in actions:
    state, feedback = env.step(state, action, random.Random(0))
    turns.append(feedback)
  return prompt, turns


def test_three_calls_lead_to_the_name_and_the_answer_costs_none():
  prompt, turns = play("next", "next", "read", "A")
  assert [prompt, *(turn.observation for turn in turns)] == ["more", " more", " last", " ada", ""]
  assert [len(turn.calls) for turn in turns] == [1, 1, 1, 0]
  assert [turn.done for turn in turns] == [False, False, False, True]


def test_the_same_one_answer_wins_after_any_last_call():
  rewards = {tuple(play("next", "next", x, a)[1][-1].reward for a in ANSWERS) for x in SYNONYMS}
  assert [sorted(each) for each in rewards] == [[0, 0, 0, 1]]


@pytest.mark.parametrize("actions", ["open", "A", "next next next", "next next open next"])
def test_an_action_out_of_its_place_loses_at_once_and_saves_no_call(actions):
  *_, last = turns = play(*actions.split())[1]
  assert (last.done, last.valid, last.success, last.reward) == (True, False, False, 0)
  assert sum(len(turn.calls) for turn in turns) == 3
