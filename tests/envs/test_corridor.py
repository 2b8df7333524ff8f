import random

import pytest

from agentrl_jax.envs import Task, check_environment
from agentrl_jax.envs.diagnostics.corridor import Corridor
from tests import support


@pytest.mark.parametrize("overrides", ["", "env.corridor.length=1 env.corridor.reward=dense"])
def test_it_conforms(overrides):
  assert len(check_environment(*support.environment("corridor", overrides))) == 5


def play(actions, seed=0, **settings):
  env, rng = Corridor(length=2, names=1, **settings), random.Random(seed)
  (state, prompt), turns = env.reset(Task("")), []
  for action in actions:
    state, feedback = env.step(state, action, rng)
    turns.append(feedback)
  return prompt, turns


@pytest.mark.parametrize(("reward", "paid"), [("sparse", [0, 0, 1]), ("dense", [0.5, 0, 1.5])])
def test_a_wrong_door_leads_back_and_the_last_room_wins(reward, paid):
  prompt, turns = play("ABA", traps=0, reward=reward)
  assert [prompt, *(turn.observation for turn in turns)] == [" ada", " ada", " ada", ""]
  assert [sum(turn.reward_parts.values()) for turn in turns] == paid
  assert [(turn.done, turn.success) for turn in turns] == [(False, False)] * 2 + [(True, True)]


def test_only_a_wrong_door_can_be_a_trap():
  assert play("AA", traps=1)[1][-1].success
  lost = [play("B", seed, traps=0.25)[1][0].done for seed in range(1000)]
  assert sum(lost) == pytest.approx(250, abs=45)


def test_an_invalid_action_loses_at_once():
  [turn] = play("E", traps=0)[1]
  assert (turn.done, turn.valid, turn.success) == (True, False, False)
