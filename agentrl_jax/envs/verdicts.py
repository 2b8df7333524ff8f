"""This wrapper has the policy judge each tool result, and drops those that it rejects (ReSeek)."""

import dataclasses
import random
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.plugins import name_of
from agentrl_jax.core.records import CallStatus, Feedback, Message, Task, replaced
from agentrl_jax.core.settings import FLAG, setting
from agentrl_jax.envs import checked
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.envs.protocol import Environment, Player, Prompt, TurnLimits
from agentrl_jax.envs.wrappers import Wrapper
from agentrl_jax.text.calls import RESULT_SEPARATOR

_VERDICT, _END = re.compile(r"(?i)<judge>\s*(yes|no)\s*</judge>"), "</judge>"
_RULES = (
  "After each result of a tool, reply only with <judge> yes </judge> if it helps, or with "
  "<judge> no </judge>, which removes it."
)


class _Result(NamedTuple):
  """This is a result that waits for its verdict."""

  messages: tuple[Message, ...]
  useful: bool


class VerdictState(NamedTuple):
  """This state holds the environment's own, any result to judge, and those that were judged."""

  inner: Any
  task: Task
  pending: _Result | None = None
  judged: frozenset[tuple[Message, ...]] = frozenset()


@dataclasses.dataclass(frozen=True)
class Verdicts(Wrapper[VerdictState]):
  """A turn with tool calls is followed by one for a verdict, whose info says if it was right.

  A result is useful if it raised the environment's `progress`, or without that method if it holds
  the `gold` answer. Results come as messages, even where they would continue the policy's reply.
  """

  env: Environment[Any]
  instructions: bool = True
  verdicts: bool = setting(
    False, FLAG, "The policy [judges each tool result](parts.md#reward-terms).", switch=True
  )

  def __post_init__(self) -> None:
    is_alone = not roles_of(self.env) and not self.env.runs_agent(self.env.tasks("train")[0])
    if not is_alone or not any(map(self.env.supports, ("progress", "gold"))):
      raise InputError(
        f"env.verdicts needs one policy in an environment with `progress` or `gold`, which "
        f"{name_of(self.env)} is not. Turn it off."
      )

  @property
  def stop_strings(self) -> tuple[str, ...]:  # type: ignore[override]
    return (*self.env.stop_strings, _END)

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return 2 * self.env.turns_needed - 1

  def _inner(self, state: VerdictState) -> tuple[Environment[Any], Any]:
    return self.env, state.inner

  def reset(self, task: Task) -> tuple[VerdictState, Prompt]:
    inner, (*earlier, last) = checked.reset(self.env, task)
    asking = dataclasses.replace(last, content=last.content + f"\n{_RULES}" * self.instructions)
    return VerdictState(inner, task), (*earlier, asking)

  def step(
    self, state: VerdictState, action: str, rng: random.Random
  ) -> tuple[VerdictState, Feedback]:
    if state.pending:
      return self._judge(state, state.pending, action)
    before = self.env.progress(state.inner) if self.env.supports("progress") else None
    inner, feedback = checked.step(self.env, state.inner, action, rng)
    if feedback.done or feedback.context or feedback.images or not feedback.calls:
      return state._replace(inner=inner), feedback
    if before is None:
      gold = re.compile(rf"(?i)(?<!\w){re.escape(self.env.gold(state.task))}(?!\w)")
      useful = any(gold.search(x.result) for x in feedback.calls if x.status is CallStatus.OK)
    else:
      useful = self.env.progress(inner) > before
    texts = feedback.observation.strip().split(RESULT_SEPARATOR)
    shown = tuple(Message(feedback.role, text) for text in texts)
    state = state._replace(inner=inner, pending=_Result(shown, useful))
    return state, replaced(feedback, inline=False, context=shown, follows=0)

  def _judge(
    self, state: VerdictState, result: _Result, action: str
  ) -> tuple[VerdictState, Feedback]:
    after = state._replace(pending=None, judged=state.judged | {result.messages})
    go_on = "Go on." if self.instructions else "ok"
    if not (verdict := _VERDICT.search(action)):
      return after, Feedback(go_on, valid=False)
    accepted, repeated = verdict[1].lower() == "yes", result.messages in state.judged
    info = {"accepted": accepted, "useful": result.useful, "repeated": repeated}
    info["right_verdict"] = accepted == result.useful
    if accepted:
      return after, Feedback(go_on, info=info)
    text = "You rejected this result." if self.instructions else "rejected"
    removed = tuple(Message(message.role, text) for message in result.messages)
    return after, Feedback(context=removed, follows=1, info=info)

  def fork(self, state: VerdictState) -> VerdictState:
    return state._replace(inner=self.env.fork(state.inner))

  def turn_limits(self, state: VerdictState) -> TurnLimits:
    return TurnLimits((_END,)) if state.pending else super().turn_limits(state)

  def oracle(self, state: VerdictState) -> str:
    return _written(state.pending.useful) if state.pending else super().oracle(state)

  def random_action(self, state: VerdictState, rng: random.Random) -> str:
    return _written(rng.random() < 0.75) if state.pending else super().random_action(state, rng)

  def baselines(self) -> Mapping[str, Player]:
    def accepting(player: Player) -> Player:
      return lambda state, rng: _written(True) if state.pending else player(state.inner, rng)

    return {name: accepting(player) for name, player in self.env.baselines().items()}


def _written(accepted: bool) -> str:
  return f"<judge> {'yes' if accepted else 'no'} {_END}"
