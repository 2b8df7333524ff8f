"""This module has a contextual bandit with a fixed table, which the policy learns from rewards."""

import dataclasses
import random
from typing import NamedTuple

from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.settings import FRACTION, Scope, integer, setting
from agentrl_jax.envs.protocol import Prompt, Simulator, chat_prompt, reply_of

KEYS = [consonant + vowel for consonant in "bdfgklmnprstvwyz" for vowel in "aeio"]
LETTERS = "ABCDEFGH"


class LookupState(NamedTuple):
  """This state holds the right letter, and whether it can win the task."""

  letter: str
  solvable: bool


@dataclasses.dataclass(frozen=True)
class Lookup(Simulator[LookupState]):
  """The prompt is a key, and the policy wins if it replies with that key's letter.

  Nothing shows the table, which is the same in every task. An unsolvable task looks like any other,
  but no reply wins it, so its group is always tied. Held-out tasks are all solvable.
  """

  keys: int = setting(16, integer(1, len(KEYS)), "Keys in the table.")
  letters: int = setting(4, integer(2, len(LETTERS)), "Letters to choose from.")
  unsolvable: float = setting(
    0.0, FRACTION, "The share of training tasks that no reply wins.", scope=Scope.RL
  )
  instructions: bool = True

  def reset(self, task: Task) -> tuple[LookupState, Prompt]:
    rng = random.Random(task.seed)
    key = rng.randrange(self.keys)
    solvable = task.data.get("split") == "eval" or rng.random() >= self.unsolvable
    last = LETTERS[self.letters - 1]
    rules = f"Each word has its own letter, from A to {last}. Reply with that letter alone."
    state = LookupState(LETTERS[key % self.letters], solvable)
    return state, chat_prompt(KEYS[key], rules if self.instructions else None)

  def step(
    self, state: LookupState, action: str, rng: random.Random
  ) -> tuple[LookupState, Feedback]:
    reply = reply_of(action)
    won, valid = state.solvable and reply == state.letter, reply in [*LETTERS[: self.letters]]
    return state, Feedback(reward=float(won), done=True, success=won, valid=valid)

  def oracle(self, state: LookupState) -> str:
    return state.letter

  def random_action(self, state: LookupState, rng: random.Random) -> str:
    return rng.choice(LETTERS[: self.letters])

  def optimal_value(self, state: LookupState) -> float:
    return float(state.solvable)
