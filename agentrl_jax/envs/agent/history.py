"""This module finds the earlier turn that a request continues, and renders an agent's messages."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Message
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.endpoint import ChatRequest, Renderer
from agentrl_jax.envs.protocol import ContextFormat
from agentrl_jax.text.thoughts import without_thoughts


class Placement(NamedTuple):
  """A placement says where a request belongs in an episode's tree."""

  parent: int | None  # It continues the turn with this index, or else opens a new context.
  messages: tuple[Message, ...]  # These follow that turn, or make up the new context.
  digest: int  # It stands for the whole request's tools and messages.


class History:
  """A history remembers each turn by a hash of the conversation that ends in its reply."""

  def __init__(self) -> None:
    self.replies: list[Message] = []
    self._turns = collections.defaultdict[int, list[int]](list)
    self._continued: set[int] = set()

  def add(self, placement: Placement, reply: Message) -> None:
    """This records the next turn, which is the reply to a request."""
    self._turns[_extended(placement.digest, reply)].append(len(self.replies))
    self.replies.append(reply)

  def place(self, request: ChatRequest) -> Placement:
    """This finds the longest part of a request that is an earlier request with its reply."""
    messages, start = request.messages, seed_at(_canonical(request.tools))
    digests = list(itertools.accumulate(messages, _extended, initial=start))
    for count in reversed(range(1, len(messages))):
      if turns := self._turns.get(digests[count]):
        parent = self._likeliest(turns, messages[count - 1])
        self._continued.add(parent)
        return Placement(parent, messages[count:], digests[-1])
    return Placement(None, _with_tools(request), digests[-1])

  def _likeliest(self, turns: Sequence[int], sent: Message) -> int:
    """Replies that read the same can differ in their thoughts, or in how their text is split."""

    def rank(turn: int) -> tuple[bool, bool, bool, int]:
      reply = self.replies[turn]
      ids = [[call["id"] for call in each.tool_calls] for each in (reply, sent)]
      same_thought = reply.reasoning == sent.reasoning.strip()
      return ids[0] == ids[1], same_thought, turn not in self._continued, turn

    return max(turns, key=rank)


def _extended(digest: int, message: Message) -> int:
  """This hashes one more message. Clients drop a reply's thoughts, strip it and renumber calls."""
  if message.role != "assistant":
    return seed_at(digest, message.role, message.content, *(x.sha256 for x in message.images))
  calls = [[call["name"], call["arguments"]] for call in message.tool_calls]
  return seed_at(digest, "assistant", without_thoughts(message.content).strip(), _canonical(calls))


def _canonical(value: Any) -> str:
  """This writes JSON so that neither the order of keys nor 1.0 for 1 makes a difference."""

  def number(text: str) -> float:
    return int(x) if (x := float(text)).is_integer() else x

  return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def _with_tools(request: ChatRequest) -> tuple[Message, ...]:
  """This returns the messages with the tools in the first, as an environment's prompt has them."""
  first, *rest = request.messages
  if not request.tools:
    return request.messages
  if first.role != "system":
    return Message("system", "", tools=request.tools), first, *rest
  return dataclasses.replace(first, tools=request.tools), *rest


def _as_request(messages: Sequence[Message]) -> ChatRequest:
  """This undoes `_with_tools`."""
  first, *rest = messages
  own = [dataclasses.replace(first, tools=())] * bool(first.content or not first.tools)
  return ChatRequest((*own, *rest), first.tools)


@dataclasses.dataclass(frozen=True)
class AsServed(ContextFormat):
  """This format gives an agent's messages the tokens that they get from `agentrl serve`."""

  renderer: Renderer

  def prompt(self, messages: Sequence[Message]) -> list[int]:
    return _failing_one_episode(lambda: self.renderer.prompt(_as_request(messages)))

  def follow_ups(
    self, messages: Sequence[Message], closed: bool, reply: str, system: Message | None
  ) -> list[int]:
    request = _as_request([*filter(None, [system]), Message("assistant", ""), *messages])
    start = len(request.messages) - len(messages)
    return _failing_one_episode(
      lambda: self.renderer.follow_up(request, start, reply, closed=closed)
    )


def _failing_one_episode(render: Callable[[], list[int]]) -> list[int]:
  """A template may refuse one conversation. As an `InputError`, that would stop the run."""
  try:
    return render()
  except InputError as error:
    raise ValueError(str(error)) from error
