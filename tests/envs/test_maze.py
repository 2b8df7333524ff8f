"""These tests play the fixed maze by hand. Its goal is c2, and b2 and c3 are among its walls."""

import random

import pytest

from agentrl_jax.envs import Task, check_environment
from agentrl_jax.envs.diagnostics.maze import FixedMaze
from tests import support

ENV = FixedMaze()


def play(cell, actions):
  turns = []
  for action in actions.split():
    cell, feedback = ENV.step(cell, action, random.Random(0))
    turns.append(feedback)
  return cell, turns


def test_it_conforms():
  assert len(check_environment(*support.environment("maze", ""))) == 5


def test_only_the_goal_pays_and_ends_the_episode():
  _, turns = play((0, 0), "right left right right down")
  hints = [turn.observation for turn in turns]
  assert hints == [" warmer b1", " colder a1", " warmer b1", " warmer c1", " warmer c2"]
  assert [(t.reward, t.done, t.success) for t in turns] == [(0, False, False)] * 4 + [
    (1, True, True)
  ]


def test_the_hint_and_the_progress_follow_the_way_around_a_wall():
  cell, [turn] = play((3, 2), "right")  # The straight line to the goal gets longer.
  assert turn.observation == " warmer d4"
  assert (ENV.progress((3, 2)), ENV.progress(cell)) == (-4, -3)


@pytest.mark.parametrize("action", ["right", "left"])
def test_a_move_into_a_wall_or_off_the_grid_stays_in_place(action):
  cell, [turn] = play((1, 0), action)
  assert (cell, turn.observation, turn.valid, turn.done) == ((1, 0), " colder a2", True, False)


def test_an_invalid_action_loses_at_once():
  _, [turn] = play((0, 2), "warmer")
  assert (turn.done, turn.valid, turn.success, turn.reward) == (True, False, False, 0)


def test_every_open_cell_but_the_goal_is_a_start():
  starts = {ENV.reset(Task("", seed))[0] for seed in range(500)}
  assert len(starts) == 36 - 7 - 1 and (1, 2) not in starts
