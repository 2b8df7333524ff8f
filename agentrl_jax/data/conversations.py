"""Chat-format demonstrations: rows with OpenAI-style `messages`."""

import dataclasses
import itertools
import json
from typing import Any

from agentrl_jax.data.rows import read_rows
from agentrl_jax.errors import InputError
from agentrl_jax.records import Feedback, Message
from agentrl_jax.text.calls import Syntax

_ROLES = ("system", "user", "assistant", "tool")


@dataclasses.dataclass(frozen=True)
class Conversation:
  place: str
  prompt: tuple[Message, ...]
  exchanges: tuple[tuple[str, Feedback], ...]  # Each reply, and what came back.


def read_conversations(source: str, syntax: Syntax) -> list[Conversation]:
  """Tool calls and their results are written in `syntax`."""
  return [_conversation(place, row.get("messages"), syntax) for place, row in read_rows(source)]


def _conversation(place: str, raw: Any, syntax: Syntax) -> Conversation:
  if not isinstance(raw, list):
    raise InputError(f'{place}: expected "messages", a list of {{"role", "content"}} objects.')
  messages = [_message(place, item, syntax) for item in raw]
  # Runs of messages that alternate between the others and the assistant.
  runs = [list(run) for _, run in itertools.groupby(messages, lambda m: m.role == "assistant")]
  if len(runs) < 2 or runs[0][0].role == "assistant":
    raise InputError(f"{place}: a conversation needs a prompt and then an assistant message.")
  nothing: list[Message] = []
  exchanges = [
    ("\n".join(reply.content for reply in replies), _feedback(others, syntax))
    for replies, others in itertools.zip_longest(runs[1::2], runs[2::2], fillvalue=nothing)
  ]
  last_reply, _ = exchanges.pop()
  return Conversation(place, tuple(runs[0]), (*exchanges, (last_reply, Feedback(done=True))))


def _feedback(messages: list[Message], syntax: Syntax) -> Feedback:
  results = [message.content for message in messages if message.role == "tool"]
  said = [message.content for message in messages if message.role != "tool"]
  shown = [syntax.write_results(results)] if results else []
  return Feedback("\n".join(shown + said), inline=syntax.inline and not said)


def _message(place: str, raw: Any, syntax: Syntax) -> Message:
  try:
    role, content = raw["role"].strip().lower(), raw.get("content") or ""
    if isinstance(content, list):
      content = "".join(part["text"] for part in content)
    calls = [_call(call.get("function", call), syntax) for call in raw.get("tool_calls") or ()]
    text = "\n".join(filter(None, [content, *calls]))
  except (AttributeError, KeyError, TypeError, ValueError) as error:
    raise InputError(
      f"{place}: cannot read the message {str(raw)[:80]} ({error!r}). It needs a role, text "
      "content, and a name and JSON arguments for each tool call."
    ) from None
  if role not in _ROLES:
    raise InputError(f"{place}: unknown role {role!r}. Use {', '.join(_ROLES)}.")
  return Message(role, text)


def _call(call: dict[str, Any], syntax: Syntax) -> str:
  arguments = call.get("arguments") or {}
  return syntax.write_call(
    call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments
  )
