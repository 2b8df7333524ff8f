"""This module turns a request into a model's tokens, and the sampled tokens into a reply."""

import codecs
import dataclasses
import itertools
import re
from collections.abc import Sequence

from agentrl_jax.core.records import Message, Segment, marked_text
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.data.messages import turn_text
from agentrl_jax.endpoint import parsing
from agentrl_jax.endpoint.errors import ApiError
from agentrl_jax.endpoint.replies import Reply, TokenLogprob
from agentrl_jax.endpoint.requests import ChatRequest
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.text.native_calls import Native, syntax_named

TopLogprobs = Sequence[Sequence[tuple[int, float]]]  # For each token, ids with log-probabilities.


class Renderer:
  """A renderer writes conversations in a model's chat format and call syntax, and reads replies.

  Tools and their results look as they do in an environment with the same syntax, so a run is served
  the tokens that it was trained on. Without `instructions`, the prompt does not describe the tools.
  Every reply ends at one of `stop_strings`, which stays in its text.
  """

  def __init__(
    self, chat: ChatFormat, syntax: str, instructions: bool = True, stop_strings: Sequence[str] = ()
  ) -> None:
    self.chat, self.syntax = chat, syntax
    self._calls, self._instructions, self._stops = syntax_named(syntax), instructions, stop_strings
    self._names = {token: name.encode() for name, token in chat.tokenizer.specials.items()}

  def prompt(self, request: ChatRequest) -> list[int]:
    """This returns the tokens of the whole conversation, followed by the assistant's header."""
    if request.continue_final_message:
      before = dataclasses.replace(
        request, messages=request.messages[:-1], continue_final_message=False
      )
      tokens = self.prompt(before)
      text = turn_text(request.messages[-1:], self._calls)
      return tokens + self.chat.encode(self.chat.continuation(tokens, text))
    runs = _runs(self._with_tools(request))
    # A template cannot write results that continue a reply, so it writes only what comes before.
    inline = (n for n, run in enumerate(runs) if self._calls.inline and _has_calls(run))
    first = next(inline, len(runs))
    if first == 0 or (first < len(runs) and runs[-1][0].role == "assistant"):
      raise ApiError("A conversation with tool calls cannot start or end with a reply.")
    tokens = self.chat.prompt([x for run in runs[:first] for x in self._as_text(run)])
    for reply, others in zip(runs[first::2], runs[first + 1 :: 2], strict=True):
      text = turn_text(reply, self._calls)
      tokens += self.chat.encode(self.chat.continuation(tokens, text))
      tokens += self._after_reply(others, text, runs[0][0], closed=False)
    return tokens

  def follow_up(self, request: ChatRequest, start: int, text: str, *, closed: bool) -> list[int]:
    """This returns the tokens of `request.messages[start:]`, to be appended to a sampled reply.

    `text` is that reply's, and `closed` says that it ended with an end token.
    """
    first = self._with_tools(request)[0]
    return self._after_reply(request.messages[start:], text, first, closed=closed)

  def stop_strings(self, request: ChatRequest) -> tuple[str, ...]:
    """This returns the strings at which sampling must stop."""
    own = parsing.call_stops(request, self.syntax)
    return tuple(dict.fromkeys([*own, *self._stops, *request.stop]))

  def reply(
    self, request: ChatRequest, action: Segment, stopped: bool, top_logprobs: TopLogprobs = ()
  ) -> Reply:
    """This reads a finished action. `stopped` is false if it ran out of tokens."""
    text = self._opened(action) + self.chat.decode(action.tokens)
    message, problem = parsing.parse(text, request, self.syntax)
    if message.tool_calls:
      # An id comes from the tokens, so that a seeded run repeats. Mistral's have nine characters.
      digest = seed_at(repr(action.all_tokens()))
      ids = (f"{seed_at(digest, n):016x}"[:9] for n in itertools.count())
      calls = tuple({**call, "id": next(ids)} for call in message.tool_calls)
      message = dataclasses.replace(message, tool_calls=calls)
    logprobs = self._logprobs(action, top_logprobs) if request.logprobs else None
    reply = Reply(message, "length", text, len(action.tokens), logprobs, problem)
    if not stopped:
      return reply
    return dataclasses.replace(reply, finish_reason="tool_calls" if message.tool_calls else "stop")

  def unfinished_reply(self, request: ChatRequest, action: Segment) -> Reply:
    """This reads as much of an unfinished action as later tokens cannot change."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # It holds back half a character.
    pieces = b"".join([self.chat.pieces[token] for token in action.tokens])
    text = self._opened(action) + decoder.decode(pieces)
    return Reply(parsing.parse_prefix(text, request, self.syntax), None, text, len(action.tokens))

  def _opened(self, action: Segment) -> str:
    return self.chat.open_thought(action.parent.tokens) if action.parent else ""

  def _logprobs(self, action: Segment, top: TopLogprobs) -> tuple[TokenLogprob, ...]:
    def entry(token: int, logprob: float, best: Sequence[tuple[int, float]] = ()) -> TokenLogprob:
      piece = self._names.get(token) or self.chat.pieces[token]
      return TokenLogprob(piece, logprob, tuple(itertools.starmap(entry, best)))

    return tuple(map(entry, action.tokens, action.logprobs, top or itertools.repeat(())))

  def _with_tools(self, request: ChatRequest) -> tuple[Message, ...]:
    """This returns the messages, with the tools in a system message that comes first."""
    messages = request.messages
    if not request.tools or not self._instructions:
      return messages
    has_own = messages[0].role == "system"
    own = messages[0].content if has_own else ""
    text = "\n".join(filter(None, [self._calls.instructions(request.tools), own]))
    tools = request.tools if isinstance(self._calls, Native) else ()
    return Message("system", text, tools=tools), *messages[has_own:]

  def _as_text(self, run: Sequence[Message]) -> list[Message]:
    """This writes calls and results in the syntax, except for calls that the template writes."""
    written = []
    for role, group in itertools.groupby(run, lambda message: message.role):
      if role == "tool":
        written.append(self._results(list(group)))
      elif role == "assistant" and not isinstance(self._calls, Native):
        written.append(Message(role, turn_text(list(group), self._calls)))
      else:
        written += map(_with_short_ids, group)
    return written

  def _results(self, results: Sequence[Message], after: str = "") -> Message:
    text = self._calls.write_results(list(map(marked_text, results)), after)
    return Message(self._calls.role, text, images=[x for each in results for x in each.images])

  def _after_reply(
    self, messages: Sequence[Message], text: str, first: Message, *, closed: bool
  ) -> list[int]:
    """This renders what follows a reply, in a conversation that opens with the message `first`."""
    tokens = []
    results = list(itertools.takewhile(lambda x: x.role == "tool", messages))
    if results and self._calls.inline:
      shown, messages = self._results(results, after=text), messages[len(results) :]
      if closed:
        messages = [shown, *messages]
      else:
        tokens = self.chat.inline(shown.content, shown.images)
    if not messages:
      return tokens
    system = first if first.role == "system" else None
    return tokens + self.chat.follow_ups(self._as_text(messages), closed, text, system)


def _runs(messages: Sequence[Message]) -> list[list[Message]]:
  """This splits messages into runs, which alternate between the assistant's and the others'."""
  return [list(run) for _, run in itertools.groupby(messages, lambda x: x.role == "assistant")]


def _has_calls(run: Sequence[Message]) -> bool:
  return any(message.tool_calls for message in run)


def _with_short_ids(message: Message) -> Message:
  """This drops the ids that Mistral's templates would refuse. The chat format then numbers them."""
  calls = (
    call if re.fullmatch("[A-Za-z0-9]{9}", call.get("id") or "") else {**call, "id": None}
    for call in message.tool_calls
  )
  return dataclasses.replace(message, tool_calls=tuple(calls))
