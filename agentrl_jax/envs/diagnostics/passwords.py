"""This module has a task with rare successes, and with a local optimum if one is wanted."""

import dataclasses
import functools
import random
from collections.abc import Sequence

from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.core.settings import FRACTION, NON_NEGATIVE, integer, setting
from agentrl_jax.envs.protocol import LazyTasks, Prompt, Simulator, reply_of

USERS = tuple(consonant + vowel for consonant in "bcdfghjklmnpqrstvwxz" for vowel in "aeiou")


@dataclasses.dataclass(frozen=True)
class Passwords(Simulator[str]):
  """This environment names a user, and gives a reward of 1 for that user's password.

  Passwords never change and nothing hints at them, so the policy must guess each one and remember
  it. The reply "guest" earns `guest_reward` for any user, but is no success. A state is the user.
  """

  users: int = setting(32, integer(1, len(USERS)), "Users. Each is one training task.")
  length: int = setting(1, integer(1), "Digits in a password.")
  base: int = setting(10, integer(2, 10), "Values that a digit can have.")
  guest_reward: float = setting(0.0, FRACTION, "The reward for `guest`. At 0 that is invalid.")
  seconds: float = setting(
    0.0, NON_NEGATIVE, "The time that a password is reported to take, where `guest` takes 1."
  )

  def tasks(self, split: str) -> Sequence[Task]:
    """Training has one task for each user, and evaluation takes the same users in turn."""
    count = self.users if split == "train" else 10**9
    return LazyTasks(functools.partial(_task, split), range(count))

  def reset(self, task: Task) -> tuple[str, Prompt]:
    user = USERS[task.seed % self.users]
    return user, user

  def step(self, state: str, action: str, rng: random.Random) -> tuple[str, Feedback]:
    reply = reply_of(action)
    is_guest, won = reply == "guest" and self.guest_reward > 0, reply == self.oracle(state)
    valid = is_guest or (len(reply) == self.length and {*reply} <= {*"0123456789"[: self.base]})
    reward = {"correct": float(won), "guest": self.guest_reward * is_guest}
    info = {"seconds": 1.0 if is_guest else self.seconds} if self.seconds else {}
    return state, Feedback(reward=reward, done=True, success=won, valid=valid, info=info)

  def oracle(self, state: str) -> str:
    return _password(state, self.length, self.base)

  def random_action(self, state: str, rng: random.Random) -> str:
    """This draws evenly among the valid replies."""
    is_guest = self.guest_reward and not rng.randrange(self.base**self.length + 1)
    return "guest" if is_guest else _digits(rng, self.length, self.base)


def _task(split: str, number: int) -> Task:
  return Task(f"{split}-{number}", number)


def _digits(rng: random.Random, length: int, base: int) -> str:
  return "".join(str(rng.randrange(base)) for _ in range(length))


@functools.lru_cache(maxsize=1024)
def _password(user: str, length: int, base: int) -> str:
  return _digits(rng_at("password", user), length, base)
