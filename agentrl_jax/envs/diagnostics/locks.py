"""This module has a long task with one noisy outcome, on which credit for each step matters."""

import dataclasses
import random
from typing import NamedTuple

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.settings import FLAG, Scope, integer, setting
from agentrl_jax.envs.protocol import Prompt, Simulator, chat_prompt, reply_of
from agentrl_jax.tools.knowledge_graph import NAMES

ACTIONS = "push", "pull", "turn", "lift"


class LocksState(NamedTuple):
  """This state holds the locks that are still to come, and how many have been opened."""

  locks: tuple[tuple[int, bool], ...]  # Each has a cue, and says whether it is decisive.
  opened: int = 0  # Only decisive locks count.


@dataclasses.dataclass(frozen=True)
class Locks(Simulator[LocksState]):
  """Each turn shows a cue, for which one of four actions is right, the same one in every task.

  The only reward is a win at the end, whose chance is the share of decisive turns that were right.
  The next observation says "click" after a right action and "thud" after a wrong one, but nothing
  tells the policy or a PRM what those words mean. An invalid action loses at once.
  """

  turns: int = setting(16, integer(1, 1000), "Turns in an episode.")
  decisive: int = setting(0, integer(0), "Turns that count and make a sound. 0 is all of them.")
  cues: int = setting(16, integer(1, len(NAMES)), "Cue words, each with its own right action.")
  clicks: bool = setting(True, FLAG, "The sound follows the action. Otherwise it is random.")
  graded: bool = setting(
    False, FLAG, "The reward is the chance of a win, and not the win itself.", scope=Scope.RL
  )
  instructions: bool = True

  stop_strings = ACTIONS

  def __post_init__(self) -> None:
    if self.decisive > self.turns:
      raise InputError("env.locks.decisive must not exceed env.locks.turns.")

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return self.turns

  def reset(self, task: Task) -> tuple[LocksState, Prompt]:
    rng = random.Random(task.seed)
    counted = set(rng.sample(range(self.turns), self.decisive or self.turns))
    locks = tuple((rng.randrange(self.cues), turn in counted) for turn in range(self.turns))
    rules = f"Open the lock of each person named. Reply with one of: {', '.join(ACTIONS)}."
    return LocksState(locks), chat_prompt(NAMES[locks[0][0]], rules if self.instructions else None)

  def step(self, state: LocksState, action: str, rng: random.Random) -> tuple[LocksState, Feedback]:
    if (action := reply_of(action).lower()) not in ACTIONS:
      return state._replace(locks=()), Feedback(done=True, valid=False)
    is_right, is_decisive = action == self.oracle(state), state.locks[0][1]
    state = LocksState(state.locks[1:], state.opened + (is_right and is_decisive))
    if not state.locks:
      chance = state.opened / (self.decisive or self.turns)
      won = rng.random() < chance
      return state, Feedback(reward=chance if self.graded else float(won), done=True, success=won)
    clicks = is_right if self.clicks else rng.random() < 1 / len(ACTIONS)
    words = ["click" if clicks else "thud"] * is_decisive + [NAMES[state.locks[0][0]]]
    return state, Feedback(" ".join(words), inline=True)

  def progress(self, state: LocksState) -> float:
    return state.opened

  def oracle(self, state: LocksState) -> str:
    return _RIGHT[state.locks[0][0]]

  def random_action(self, state: LocksState, rng: random.Random) -> str:
    return rng.choice(ACTIONS)

  def optimal_value(self, state: LocksState) -> float:
    left = sum(is_decisive for _, is_decisive in state.locks)
    return (state.opened + left) / (self.decisive or self.turns) if state.locks else 0.0


# Each action is right for a quarter of the cues, so that no fixed action beats chance.
_RIGHT = ACTIONS * -(-len(NAMES) // len(ACTIONS))
