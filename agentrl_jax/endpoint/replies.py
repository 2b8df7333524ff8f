"""This module defines a backend's replies, and writes them as OpenAI's objects and chunks."""

import dataclasses
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from agentrl_jax.core.images import IMAGE_MARK, data_url
from agentrl_jax.core.records import Message, marked_text

Json = dict[str, Any]


class TokenLogprob(NamedTuple):
  """This is a token with its log-probability, and perhaps the likeliest tokens in its place."""

  piece: bytes  # A special token has its name here.
  logprob: float
  top: tuple["TokenLogprob", ...] = ()


@dataclasses.dataclass(frozen=True)
class Reply:
  """A reply is one sampled message.

  An unfinished one has no calls, and its content and reasoning are prefixes of the final ones.
  """

  message: Message
  finish_reason: Literal["stop", "length", "tool_calls"] | None = None  # None is unfinished.
  text: str = ""  # This is all that was sampled, with any thought that the template opened.
  tokens: int = 0  # So many were sampled.
  logprobs: tuple[TokenLogprob, ...] | None = None  # If they were asked for, each token has one.
  problem: str = ""  # If a call was malformed, this says how. Its text is then in the content.


@dataclasses.dataclass(frozen=True)
class Completion:
  """A completion answers a request, with one finished reply for each of its `n` choices."""

  replies: tuple[Reply, ...]
  prompt_tokens: int


def message_object(message: Message) -> Json:
  """This returns a message in OpenAI's form."""
  calls = _calls(message)
  plain = {"role": message.role, "content": message.content or (None if calls else "")}
  if message.images:
    first, *later = ({"type": "text", "text": x} for x in marked_text(message).split(IMAGE_MARK))
    images = ({"type": "image_url", "image_url": {"url": data_url(x)}} for x in message.images)
    parts = [first, *(part for pair in zip(images, later, strict=True) for part in pair)]
    return {"role": message.role, "content": parts}
  return plain | _present(reasoning_content=message.reasoning, tool_calls=calls)


def completion_object(completion: Completion, model: str) -> Json:
  """This returns the body of the response to a request that does not stream."""
  choices = [
    {"index": index, "message": message_object(reply.message), **_ending(reply)}
    for index, reply in enumerate(completion.replies)
  ]
  return _header("chat.completion", model) | {"choices": choices, "usage": _usage(completion)}


class ChunkWriter:
  """A chunk writer turns successive states of a request's replies into the chunks of a stream."""

  def __init__(self, model: str) -> None:
    self._header = _header("chat.completion.chunk", model)
    self._sent: dict[int, Reply] = {}  # This is the latest state of each choice.

  def chunks(self, replies: Sequence[Reply]) -> Iterator[Json]:
    """This yields what is new. Calls and log-probabilities come whole, when a reply ends."""
    for index, reply in enumerate(replies):
      if index not in self._sent:
        yield self._chunk(index, {"role": "assistant", "content": ""})
      last, self._sent[index] = self._sent.get(index, Reply(Message("assistant", ""))), reply
      if last.finish_reason:
        continue
      old, new = last.message, reply.message
      news = _present(
        reasoning_content=new.reasoning[len(old.reasoning) :],
        content=new.content[len(old.content) :],
        tool_calls=[{"index": n, **call} for n, call in enumerate(_calls(new))],
      )
      yield from (self._chunk(index, {key: value}) for key, value in news.items())
      if reply.finish_reason:
        yield self._chunk(index, {}, **_ending(reply))

  def usage(self, completion: Completion) -> Json:
    """This returns the last chunk, which counts the tokens and has no choices."""
    return self._header | {"choices": [], "usage": _usage(completion)}

  def _chunk(self, index: int, delta: Json, **ending: Any) -> Json:
    choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
    return self._header | {"choices": [choice | ending]}


def _header(kind: str, model: str) -> Json:
  identity = f"chatcmpl-{secrets.token_hex(12)}"
  return {"id": identity, "object": kind, "created": int(time.time()), "model": model}


def _present(**fields: Any) -> Json:
  return {key: value for key, value in fields.items() if value}


def _calls(message: Message) -> list[Json]:
  return [
    {
      "id": call.get("id"),
      "type": "function",
      "function": {
        "name": call["name"],
        "arguments": json.dumps(call.get("arguments", {}), ensure_ascii=False),
      },
    }
    for call in message.tool_calls
  ]


def _ending(reply: Reply) -> Json:
  def entry(token: TokenLogprob) -> Json:
    text = token.piece.decode(errors="replace")
    return {"token": text, "logprob": token.logprob, "bytes": list(token.piece)}

  content = [entry(x) | {"top_logprobs": list(map(entry, x.top))} for x in reply.logprobs or ()]
  logprobs = None if reply.logprobs is None else {"content": content}
  return {"logprobs": logprobs, "finish_reason": reply.finish_reason}


def _usage(completion: Completion) -> Json:
  prompt, sampled = completion.prompt_tokens, sum(reply.tokens for reply in completion.replies)
  return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
