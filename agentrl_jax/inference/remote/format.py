"""This module stands in for the tokenizer and the chat template of a model on a server.

The rollout loop builds contexts of tokens, and the server takes messages. Here a token's id is its
own bytes, or a negative mark that starts a message, so the messages can be read back exactly.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import Image
from agentrl_jax.core.records import Message
from agentrl_jax.text.calls import RESULT_SEPARATOR
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.text.tokenizer import Tokenizer, well_formed

# These pieces are about as long as those of a large vocabulary.
_PIECE = re.compile(r" ?[A-Za-z]{1,8}|\d{1,3}| ?[!-/:-@\[-`{-~]{1,2}|\s{1,8}|.", re.DOTALL)
_MAX_TOKEN_BYTES = 64
_ROLES = {-1: "system", -2: "user", -3: "assistant", -4: "tool"}
_MARKS = {role: mark for mark, role in _ROLES.items()}
_FIELDS = -5  # The JSON of a message's calls, reasoning and tools follows this mark.
_INLINE = -6  # This ends a written reply. Any text after it is an inline observation.
END = -7  # This is the end token.


class _Estimator(Tokenizer):
  """This tokenizer has no vocabulary, and only estimates how many tokens a text has."""

  def __init__(self) -> None:
    self.pieces, self.specials = (), {}

  def encode(self, text: str) -> list[int]:
    return [_token(piece.encode()) for piece in _PIECE.findall(well_formed(text))]

  def encode_markup(self, text: str) -> list[int]:
    return self.encode(text)

  def decode(self, tokens: Iterable[int]) -> str:
    pieces = (x.to_bytes((x.bit_length() + 7) // 8)[1:] for x in tokens if x > 0)
    return b"".join(pieces).decode(errors="replace")

  def to_json(self) -> str:
    raise NotImplementedError("A server's model is never exported.")


class RemoteFormat(ChatFormat):
  """This chat format leaves the template to the server, and only records the messages."""

  def __init__(self) -> None:
    self.tokenizer, self.template, self.thinks = _Estimator(), "", False
    self.end_tokens = frozenset([END])

  def encode(self, reply: str) -> list[int]:
    return [_MARKS["assistant"], *self.tokenizer.encode(reply), _INLINE]

  def decode(self, tokens: Iterable[int]) -> str:
    return self.tokenizer.decode(tokens)

  def open_thought(self, context: Sequence[int]) -> str:
    return ""

  def continuation(self, context: Sequence[int], reply: str) -> str:
    return reply

  def prompt(self, messages: Sequence[Message]) -> list[int]:
    tokens, encode = [], self.tokenizer.encode
    for message in messages:
      if message.images:
        raise InputError(
          "The conversation has an image, and only text is sent to a model's server."
        )
      tokens += [_MARKS[message.role], *encode(message.content)]
      if any(fields := (message.tool_calls, message.reasoning, message.tools)):
        tokens += [_FIELDS, *encode(json.dumps(fields, ensure_ascii=False, default=dict))]
    return tokens

  def follow_up(
    self,
    text: str,
    *,
    closed: bool,
    role: str = "user",
    reply: str = "",
    system: Message | None = None,
    images: Sequence[Image] = (),
  ) -> list[int]:
    return self.prompt([Message(role, text, images=images)])

  def follow_ups(
    self, messages: Sequence[Message], closed: bool, reply: str, system: Message | None
  ) -> list[int]:
    return self.prompt(messages)

  def messages(self, tokens: Sequence[int], inline_role: str = "user") -> list[Message]:
    """This reads back a prompt or an observation, with one message for each tool's result.

    An inline observation becomes a message in `inline_role`.
    """
    marks = (n for n, token in enumerate(tokens) if token in _ROLES or token == _INLINE)
    messages = []
    for start, end in itertools.pairwise(sorted({0, *marks, len(tokens)})):
      own, role = tokens[start:end], _ROLES.get(tokens[start], inline_role)
      length = own.index(_FIELDS) if _FIELDS in own else len(own)
      calls, reasoning, tools = json.loads(self.decode(own[length:]) or '[[], "", []]')
      if not (content := self.decode(own[:length])) and own[0] == _INLINE:
        continue
      for text in content.split(RESULT_SEPARATOR) if role == "tool" else [content]:
        messages.append(Message(role, text, tuple(calls), reasoning, tuple(tools)))
    return messages


def spread(text: str, count: int, most: int) -> list[int]:
  """This spreads a text over `count` tokens, or more if it must, and returns up to `most`."""
  data = well_formed(text).encode()
  count = max(count, 1, -(-len(data) // _MAX_TOKEN_BYTES))
  ends = [n * len(data) // count for n in range(min(count, most) + 1)]
  return [_token(data[start:end]) for start, end in itertools.pairwise(ends)]


def _token(piece: bytes) -> int:
  return int.from_bytes(b"\x01" + piece)  # The first byte keeps any zeros that follow it.
