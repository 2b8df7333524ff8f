"""This module has an environment in which the length of a reply has no effect on its reward."""

import dataclasses
import random
from typing import NamedTuple

from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.settings import POSITIVE_FRACTION, setting
from agentrl_jax.envs.diagnostics.lookup import Lookup, LookupState
from agentrl_jax.envs.protocol import Prompt, Simulator

_WORDS = {True: "yay", False: "um"}  # So a cold start teaches the policy to read the outcome.
_GO_ON = 0.6  # A scripted player writes another word with this chance, so 2.5 words on average.


class FillerState(NamedTuple):
  """This state holds the question, and the outcome once the policy has answered."""

  question: LookupState
  won: bool | None = None


@dataclasses.dataclass(frozen=True)
class Filler(Simulator[FillerState]):
  """The policy answers as in `lookup`, is told if it has won, and then writes whatever it likes.

  The second turn changes nothing, even if it runs out of tokens. So if its length comes to depend
  on the outcome, the cause is in the loss.
  """

  chance: float = setting(0.7, POSITIVE_FRACTION, "The chance that the right letter wins.")
  instructions: bool = True
  turns_needed = 2

  @property
  def _lookup(self) -> Lookup:
    return Lookup(instructions=self.instructions)

  def reset(self, task: Task) -> tuple[FillerState, Prompt]:
    question, prompt = self._lookup.reset(task)
    return FillerState(question), prompt

  def step(
    self, state: FillerState, action: str, rng: random.Random
  ) -> tuple[FillerState, Feedback]:
    if state.won is not None:
      return state, Feedback(reward=float(state.won), done=True, success=state.won)
    graded = self._lookup.step(state.question, action, rng)[1]
    won = graded.success and rng.random() < self.chance
    seen = "won" if won else "lost"
    seen = f"You have {seen}. Say anything you like." if self.instructions else seen
    return state._replace(won=won), Feedback(seen, valid=graded.valid)

  def oracle(self, state: FillerState) -> str:
    return state.question.letter if state.won is None else _WORDS[state.won]

  def random_action(self, state: FillerState, rng: random.Random) -> str:
    if state.won is None:
      return self._lookup.random_action(state.question, rng)
    words = [_WORDS[state.won]]
    while rng.random() < _GO_ON:
      words.append(words[0])
    return " ".join(words)

  def optimal_value(self, state: FillerState) -> float:
    return self.chance if state.won is None else float(state.won)
