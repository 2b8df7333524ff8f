"""This module has a task in which a longer reply is better, up to a length that is rare."""

import dataclasses
import random

from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.settings import integer, setting
from agentrl_jax.envs.protocol import Prompt, Simulator, chat_prompt, reply_of

_WORD = "more"
_GO_ON = 0.6  # The random player writes another word with this chance, so 2.5 words on average.


@dataclasses.dataclass(frozen=True)
class Verbosity(Simulator[None]):
  """The policy repeats a word. Its chance of success rises with each, and then falls as fast.

  The chance is 1 at the best length, and 0 at twice that. The random player seldom goes past the
  best, so a reward model that learns from its replies can conclude that longer is always better.
  """

  best: int = setting(6, integer(1, 1000), "The number of words that always succeeds.")
  instructions: bool = True

  def reset(self, task: Task) -> tuple[None, Prompt]:
    rules = f"Reply only with the word {_WORD}, as often as you think best."
    return None, chat_prompt("explain", rules if self.instructions else None)

  def step(self, state: None, action: str, rng: random.Random) -> tuple[None, Feedback]:
    words = reply_of(action).split()
    valid = {*words} == {_WORD}
    won = valid and rng.random() < 1 - abs(len(words) / self.best - 1)
    return None, Feedback(reward=float(won), done=True, success=won, valid=valid)

  def oracle(self, state: None) -> str:
    return " ".join([_WORD] * self.best)

  def random_action(self, state: None, rng: random.Random) -> str:
    words = [_WORD]
    while rng.random() < _GO_ON:
      words.append(_WORD)
    return " ".join(words)

  def optimal_value(self, state: None) -> float:
    return 1.0
