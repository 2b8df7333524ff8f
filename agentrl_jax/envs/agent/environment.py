"""This module makes an environment of an agent, by running the agent between the policy's turns."""

import copy
import dataclasses
import functools
import logging
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl_jax.core.errors import InputError, ToolUnavailableError, describe
from agentrl_jax.core.faults import finite, verdict
from agentrl_jax.core.parts import Slot
from agentrl_jax.core.records import CallStatus, Feedback, Message, Task, ToolCall, replaced
from agentrl_jax.core.settings import NUMBER, PART, TEXT, setting
from agentrl_jax.core.trees import last_observations
from agentrl_jax.data.questions import ROW
from agentrl_jax.endpoint import ChatRequest, Completion, Renderer, Reply, parsing
from agentrl_jax.envs.agent.history import AsServed, History, Placement
from agentrl_jax.envs.agent.programs import Command, Function, LoopBlockedError, Program
from agentrl_jax.envs.agent.session import Exchange, Session
from agentrl_jax.envs.protocol import (
  ContextFormat,
  Environment,
  Prompt,
  SampledAction,
  TurnLimits,
  with_results,
)
from agentrl_jax.text.calls import call_id
from agentrl_jax.text.chat import ChatFormat

_RUN = Slot(
  "",
  PART,
  "Your [agent](agents.md), as a plain or async function (task, base_url, api_key) -> reward.",
  "env.agent.run",
  takes=("task", "base_url", "api_key"),
  parts={"": None},
)
_NOT_THE_POLICYS = ToolUnavailableError, LoopBlockedError  # These never get `error_reward`.
_log = logging.getLogger(__name__)


class AgentTask(dict[str, Any]):
  """This is an agent's own copy of its task's row. It also has the attributes of a `Task`."""

  def __init__(self, task: Task) -> None:
    fields = copy.deepcopy(dict(task.data))
    row = fields.pop(ROW, {})
    super().__init__(fields | row)
    self.id, self.seed = task.id, task.seed

  @property
  def data(self) -> "AgentTask":
    """This is the row itself."""
    return self


@dataclasses.dataclass
class _Pending:
  """This is the request that the policy is answering, with the replies that it has so far."""

  exchange: Exchange
  request: ChatRequest
  placement: Placement
  replies: list[Reply] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class AgentState:
  """This state holds an episode's running agent, its turns so far, and the request that waits."""

  session: Session
  history: History
  pending: _Pending


@dataclasses.dataclass(eq=False)
class Agent(Environment[AgentState]):
  """This environment runs a user's agent, whose every call to the model is a turn of the policy.

  `reset` starts the agent and waits for its first request. `step` answers a request, and waits for
  the next one or for the reward.
  """

  splits: Mapping[str, Sequence[Task]] = dataclasses.field(repr=False)
  run: Callable[[Any, str, str], Any] | None = _RUN.argument(default=None)  # noqa: RUF009
  command: str = setting(
    "", TEXT, "Your agent as a shell command, which reads a task and prints its reward last."
  )
  directory: str = setting(".", TEXT, "The folder in which that command runs.")
  winning_reward: float = setting(
    1.0, NUMBER, "A reward of this or more is a success, unless the agent says otherwise."
  )
  error_reward: float | None = setting(
    None, NUMBER, "The reward if the agent raises or hangs after a reply. Unset: the episode fails."
  )
  syntax: str = "tags"
  instructions: bool = True

  reads_thoughts = True

  def __post_init__(self) -> None:
    self._warned: set[str] = set()

  def tasks(self, split: str) -> Sequence[Task]:
    return self.splits[split]

  def runs_agent(self, task: Task) -> bool:
    return True

  def context_format(self, task: Task, chat: ChatFormat) -> ContextFormat:
    return AsServed(Renderer(chat, self.syntax, self.instructions))

  def gold(self, task: Task) -> str:
    return task.data["answers"][0]

  def supports(self, method: str) -> bool:
    if method == "gold":
      return all(task.data.get("answers") for tasks in self.splits.values() for task in tasks)
    return super().supports(method)

  def reset(self, task: Task) -> tuple[AgentState, Prompt]:
    session, history = Session(functools.partial(self._start, AgentTask(task))), History()
    try:
      if not (pending := _next_pending(session, history)):
        raise RuntimeError(
          f"the agent returned {_result(session)!r:.80} without a call to the model. Give its "
          "client the episode's address and key, and use /chat/completions"
        )
    except BaseException:
      session.close()
      raise
    return AgentState(session, history, pending), pending.placement.messages

  def _start(self, task: AgentTask, url: str, key: str) -> Program:
    if self.run:
      return Function(functools.partial(self.run, task, url, key))
    return Command(self.command, self.directory, task, url, key)

  def turn_limits(self, state: AgentState) -> TurnLimits:
    request = state.pending.request
    stops = *parsing.call_stops(request, self.syntax), *request.stop
    return TurnLimits(tuple(dict.fromkeys(stops)), request.max_tokens or 0, any_order=True)

  def step(self, state: AgentState, action: str, rng: random.Random) -> tuple[AgentState, Feedback]:
    session, history, pending = state.session, state.history, state.pending
    reply, prompt_tokens = self._read(action, pending.request)
    history.add(pending.placement, reply.message)
    pending.replies.append(reply)
    feedback = Feedback(reward={}, calls=_calls(reply, pending.request))
    if len(pending.replies) < pending.request.n:
      return state, _leading_to(feedback, pending.placement, history, is_new=False)
    session.answer(pending.exchange, Completion(tuple(pending.replies), prompt_tokens))
    try:
      if following := _next_pending(session, history):
        state.pending = following
        if following.request.model != pending.request.model:
          self._warn_once(
            "The policy answers all of an agent's calls and is trained on them, so a judge or a "
            "simulated user needs another address. This agent names two models:",
            f"{pending.request.model!r:.80} and {following.request.model!r:.80}",
          )
        return state, _leading_to(feedback, following.placement, history, is_new=True)
      return state, replaced(self._outcome(_result(session)), calls=feedback.calls)
    except _NOT_THE_POLICYS:
      raise
    except Exception as error:
      was_cut = any(each.finish_reason == "length" for each in pending.replies)
      if self.error_reward is None and not was_cut:
        self._warn_once(
          "An episode whose agent fails is left out of training. If a reply can cause that, the "
          "policy is never punished for it, so set env.agent.error_reward. The first failure was",
          describe(error),
        )
        raise
      return state, replaced(self._scored(error), calls=feedback.calls, valid=False)

  def score_truncated(self, state: AgentState) -> Feedback:
    try:
      state.session.refuse_until_done()
      return self._outcome(_result(state.session))
    except _NOT_THE_POLICYS:
      raise
    except Exception as error:
      return self._scored(error)

  def close(self, state: AgentState) -> None:
    state.session.close()

  def _read(self, action: str, request: ChatRequest) -> tuple[Reply, int]:
    """This returns an action as a reply, and the number of tokens that it followed."""
    if isinstance(action, SampledAction):
      renderer, segment = Renderer(action.chat, self.syntax, self.instructions), action.segment
      before = sum(len(each.tokens) for each in segment.path()[:-1])
      return renderer.reply(request, segment, action.stopped), before
    message, problem = parsing.parse(action, request, self.syntax)  # A person may have typed it.
    calls = tuple({**call, "id": call_id(n)} for n, call in enumerate(message.tool_calls))
    message = dataclasses.replace(message, tool_calls=calls)
    return Reply(message, "tool_calls" if calls else "stop", action, problem=problem), 0

  def _outcome(self, result: Any) -> Feedback:
    """This reads what the agent returned: a number, or a dict of the reward's parts."""
    parts = dict(result) if isinstance(result, Mapping) else {"env": result}
    success, answer = parts.pop("success", None), parts.pop("answer", None)
    if success is not None:
      success = verdict(success, 'the agent\'s "success"')
    if not parts and success is None:
      raise ValueError(f"the agent returned {result!r:.80}, which has no reward")
    parts = finite(parts or {"env": success})
    if (total := math.fsum(parts.values())) < 0 and self.error_reward is None:
      self._warn_once(
        "An agent that raises because it ran out of turns or tokens gets a reward of 0, which the "
        "policy may learn to prefer. Set env.agent.error_reward below the agent's own, such as",
        f"{total:g}",
      )
    won = total >= self.winning_reward - 1e-9 if success is None else success
    return Feedback(reward=parts, done=True, success=won, answer=answer)

  def _scored(self, error: Exception) -> Feedback:
    """This ends an episode whose agent failed because of the policy."""
    reward, text = self.error_reward or 0.0, describe(error)
    self._warn_once(f"An agent that fails gets a reward of {reward:g}. The first failure was", text)
    return Feedback(text, {"error": reward}, done=True)

  def _warn_once(self, message: str, example: str) -> None:
    if message not in self._warned:
      self._warned.add(message)
      _log.warning(f"{message} {example}")


def _next_pending(session: Session, history: History) -> _Pending | None:
  found = session.next_request()
  return _Pending(*found, history.place(found[1])) if found else None


def _result(session: Session) -> Any:
  """This returns the ended agent's result. Nothing that it raised may stop the whole run."""
  if session.has_stopped_waiting:
    raise ToolUnavailableError(
      "the agent's client stopped waiting for a reply, so its result does not judge the policy. "
      "Raise its timeout, since a reply may wait for compilation and for other episodes"
    )
  error = session.program.result.exception()
  if error and (isinstance(error, InputError) or not isinstance(error, Exception)):
    raise RuntimeError(repr(error)).with_traceback(error.__traceback__)
  return session.program.result.result()


def _calls(reply: Reply, request: ChatRequest) -> tuple[ToolCall, ...]:
  """The agent runs the tools, so a call counts as successful if it names one of them."""
  if reply.problem:
    return (ToolCall("", {}, CallStatus.MALFORMED, reply.problem),)
  known = dict.fromkeys((tool["name"] for tool in request.tools), CallStatus.OK)
  return tuple(
    ToolCall(call["name"], call["arguments"], known.get(call["name"], CallStatus.UNKNOWN_TOOL), "")
    for call in reply.message.tool_calls
  )


def _leading_to(
  feedback: Feedback, placement: Placement, history: History, *, is_new: bool
) -> Feedback:
  """This gives a turn's feedback the next context, and what a new request shows after a reply."""
  parent, messages = placement.parent, placement.messages
  follows = None if parent is None else len(history.replies) - 1 - parent
  shown: Sequence[Message] = messages if is_new else ()
  if parent is None:
    shown = last_observations(shown)
  calls = feedback.calls if follows else with_results(feedback.calls, shown)
  observation = "\n".join(message.content for message in shown)
  return replaced(feedback, observation=observation, calls=calls, context=messages, follows=follows)
