"""This module has a task in which each right step adds evidence for the final answer."""

import dataclasses
import random
from typing import NamedTuple

from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.envs.protocol import Prompt, Simulator, reply_of
from agentrl_jax.tools.knowledge_graph import NAMES

APPROACHES = "ask", "beg", "pay", "urge"
SUSPECTS = "A", "B", "C", "D"
# Each approach is right for two witnesses, so that no fixed approach beats chance.
RIGHT_APPROACH = dict(zip(NAMES, APPROACHES * 2, strict=False))
_QUESTIONS = 5


class Case(NamedTuple):
  """This state holds the culprit, the witnesses who are still to come, and what was heard."""

  culprit: str
  waiting: tuple[tuple[str, tuple[str, ...]], ...]  # Each has a name, and a reply by approach.
  heard: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Witnesses(Simulator[Case]):
  """The agent questions five witnesses in turn, and earns 1 if it then names the culprit.

  A witness names the culprit after one of four approaches, the same one in every task, and another
  suspect after each of the others. So a reply does not show whether it is true, and the commonest
  reply is right more often the better the approaches were. An invalid action loses at once.
  """

  stop_strings = (*APPROACHES, "</answer>")
  turns_needed = _QUESTIONS + 1

  def reset(self, task: Task) -> tuple[Case, Prompt]:
    rng = random.Random(task.seed)
    culprit, waiting = rng.choice(SUSPECTS), []
    for name in rng.choices(list(RIGHT_APPROACH), k=_QUESTIONS):
      replies = rng.sample([each for each in SUSPECTS if each != culprit], len(SUSPECTS) - 1)
      replies.insert(APPROACHES.index(RIGHT_APPROACH[name]), culprit)
      waiting.append((name, tuple(replies)))
    return Case(culprit, tuple(waiting)), waiting[0][0]

  def step(self, state: Case, action: str, rng: random.Random) -> tuple[Case, Feedback]:
    reply = reply_of(action)
    if state.waiting and reply in APPROACHES:
      named = state.waiting[0][1][APPROACHES.index(reply)]
      state = Case(state.culprit, state.waiting[1:], (*state.heard, named))
      cue = state.waiting[0][0] if state.waiting else "?"
      return state, Feedback(f" {named} {cue}", inline=True)
    if state.waiting or reply not in SUSPECTS:
      return state, Feedback(done=True, valid=False)
    won = reply == state.culprit
    return state, Feedback(reward=float(won), done=True, success=won, answer=reply)

  def gold(self, task: Task) -> str:
    return self.reset(task)[0].culprit

  def progress(self, state: Case) -> float:
    return state.heard.count(state.culprit)

  def oracle(self, state: Case) -> str:
    return RIGHT_APPROACH[state.waiting[0][0]] if state.waiting else _answer(state.culprit)

  def random_action(self, state: Case, rng: random.Random) -> str:
    """This approaches each witness at random, and answers with the commonest reply."""
    if state.waiting:
      return rng.choice(APPROACHES)
    return _answer(max(rng.sample(SUSPECTS, len(SUSPECTS)), key=state.heard.count))


def _answer(suspect: str) -> str:
  return f"<answer> {suspect} </answer>"
