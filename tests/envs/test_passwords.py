import collections
import random

import pytest

from agentrl_jax.envs import check_environment
from agentrl_jax.envs.diagnostics.passwords import Passwords
from tests import support


@pytest.mark.parametrize("overrides", ["", "env.passwords.guest_reward=0.5 env.passwords.length=3"])
def test_it_conforms(overrides):
  assert len(check_environment(*support.environment("passwords", overrides))) == 5


def outcome(env, reply):
  feedback = env.step("ba", reply, random.Random(0))[1]
  assert feedback.done
  return sum(feedback.reward_parts.values()), feedback.success, feedback.valid


def test_one_of_the_nine_passwords_wins_and_a_guest_gets_less():
  env = Passwords(length=2, base=3, guest_reward=0.4)
  outcomes = collections.Counter(outcome(env, a + b) for a in "012" for b in "012")
  assert outcomes == {(1, True, True): 1, (0, False, True): 8}
  assert outcome(env, env.oracle("ba")) == (1, True, True)
  assert outcome(env, "guest") == (0.4, False, True)
  assert outcome(Passwords(), "guest") == (0, False, False)
  assert {outcome(env, reply) for reply in ("", "0", "03", "000", "0 0")} == {(0, False, False)}


def test_each_user_is_one_training_task_and_evaluation_takes_them_in_turn():
  env = Passwords(users=3)
  assert [env.reset(task)[1] for task in env.tasks("train")] == ["ba", "be", "bi"]
  assert [env.reset(task)[1] for task in env.tasks("eval")[:5]] == ["ba", "be", "bi", "ba", "be"]


@pytest.mark.parametrize(("reward", "replies"), [(0.0, ["0", "1"]), (0.5, ["0", "1", "guest"])])
def test_random_play_is_even_among_the_valid_replies(reward, replies):
  env, rng = Passwords(length=1, base=2, guest_reward=reward), random.Random(0)
  counts = collections.Counter(env.random_action("ba", rng) for _ in range(3000))
  assert counts == pytest.approx(dict.fromkeys(replies, 3000 / len(replies)), abs=100)
