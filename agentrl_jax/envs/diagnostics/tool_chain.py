"""This module has a task in which a prefix of tool calls comes before the only real choice."""

import dataclasses
import random
from typing import NamedTuple

from agentrl_jax.core.records import CallStatus, Feedback, Task, ToolCall
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.core.settings import integer, setting
from agentrl_jax.envs.protocol import Prompt, Simulator, reply_of
from agentrl_jax.tools.knowledge_graph import NAMES

SYNONYMS = ("open", "read", "show", "view")
ANSWERS = ("A", "B", "C", "D")


class ChainState(NamedTuple):
  """This state holds the name that the last call returns, and the calls that are still to come."""

  name: str
  calls_left: int


@dataclasses.dataclass(frozen=True)
class ToolChain(Simulator[ChainState]):
  """In this environment a chain of calls leads to a name, whose fixed answer earns 1.

  The policy calls "next" after "more", and any of `SYNONYMS` after "last". So the calls decide
  nothing, and only the last has entropy, which marks the best place to fork. An invalid action
  ends the episode and forfeits the calls left, so even a collapsed policy spends a study's budget.
  """

  calls: int = setting(3, integer(1), "Tool calls before the answer.")
  names: int = setting(16, integer(1, len(NAMES)), "Names, each with its own answer.")
  stop_strings = ("next", *SYNONYMS, *ANSWERS)

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return self.calls + 1

  def reset(self, task: Task) -> tuple[ChainState, Prompt]:
    state = ChainState(random.Random(task.seed).choice(NAMES[: self.names]), self.calls)
    return state, _shown(state)

  def step(self, state: ChainState, action: str, rng: random.Random) -> tuple[ChainState, Feedback]:
    reply = reply_of(action)
    valid = reply in _actions(state)
    if not valid or not state.calls_left:
      won = valid and reply == self.oracle(state)
      lost = (ToolCall("", {}, CallStatus.MALFORMED, ""),) * state.calls_left
      return state, Feedback(reward=float(won), done=True, success=won, valid=valid, calls=lost)
    state = ChainState(state.name, state.calls_left - 1)
    call = ToolCall(reply, {}, CallStatus.OK, _shown(state))
    return state, Feedback(f" {call.result}", calls=(call,), inline=True)

  def oracle(self, state: ChainState) -> str:
    return _actions(state)[0] if state.calls_left else rng_at("answer", state.name).choice(ANSWERS)

  def random_action(self, state: ChainState, rng: random.Random) -> str:
    return rng.choice(_actions(state))


def _shown(state: ChainState) -> str:
  return (state.name, "last", "more")[min(state.calls_left, 2)]


def _actions(state: ChainState) -> tuple[str, ...]:
  return (ANSWERS, SYNONYMS, ("next",))[min(state.calls_left, 2)]
