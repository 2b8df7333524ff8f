"""The locks environment, played by hand."""

import random

import pytest

from agentrl_jax import InputError
from agentrl_jax.envs import Task
from agentrl_jax.envs.diagnostics.locks import ACTIONS, Locks, LocksState

STATE = LocksState(((0, True), (1, False), (6, True), (3, True)))  # ada, ben, gus and dev.


def play(env, actions, seed=0):
  state, rng, seen = STATE, random.Random(seed), []
  for action in actions:
    state, feedback = env.step(state, action, rng)
    seen.append(feedback)
  return state, seen


def test_a_decisive_turn_makes_a_sound_and_only_the_end_pays():
  env = Locks(turns=4, decisive=3, graded=True)
  state, seen = play(env, ["push", "pull", "push", "lift"])
  assert [each.observation for each in seen] == ["click ben", "gus", "thud dev", ""]
  assert [each.reward for each in seen] == [0, 0, 0, 2 / 3]
  assert [each.done for each in seen] == [False, False, False, True]
  assert env.progress(state) == 2


def test_the_chance_of_a_win_is_the_share_of_right_actions():
  env, actions = Locks(turns=4, decisive=3), ["push", "push", "push", "push"]
  ends = [play(env, actions, seed)[1][-1] for seed in range(2000)]
  assert all(end.reward == end.success for end in ends)
  assert sum(end.success for end in ends) / 2000 == pytest.approx(1 / 3, abs=0.03)


@pytest.mark.parametrize("action", ["push", "pull"])
def test_without_clicks_the_sound_says_nothing(action):
  sounds = [play(Locks(clicks=False), [action], seed)[1][0].observation for seed in range(2000)]
  assert sounds.count("click ben") / 2000 == pytest.approx(1 / 4, abs=0.03)


def test_an_invalid_action_loses_at_once():
  _, [feedback] = play(Locks(), ["push pull"])
  assert feedback.done and not (feedback.valid or feedback.success or feedback.reward)


def test_no_fixed_action_beats_chance():
  rights = [Locks().oracle(LocksState(((cue, True),))) for cue in range(16)]
  assert [rights.count(action) for action in ACTIONS] == [4] * 4


def test_a_task_has_so_many_decisive_turns():
  state, _ = Locks(turns=64, decisive=4).reset(Task("", 1))
  assert len(state.locks) == 64 and sum(counts for _, counts in state.locks) == 4
  with pytest.raises(InputError, match="must not exceed"):
    Locks(turns=3, decisive=4)
