"""This module parses chat messages as OpenAI, Anthropic, ShareGPT, Hermes and Glaive write them."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Message
from agentrl_jax.data.tables import structured
from agentrl_jax.text import nesting
from agentrl_jax.text.calls import Syntax

_ROLES = ("system", "user", "assistant", "tool")
_CALLERS = ("function_call", "tool_call")  # The content of a message in these roles is a call.
_OTHER_ROLES = {
  "human": "user",
  "developer": "system",
  **dict.fromkeys(("gpt", "chatgpt", "model", *_CALLERS), "assistant"),
  **dict.fromkeys(
    ("ipython", "function", "observation", "function_response", "tool_response"), "tool"
  ),
}
REASONING = ("reasoning_content", "reasoning", "thinking")
_FLAG = re.compile(r"(?i)on|off|true|false|yes|no|none|(en|dis)abled|auto|low|medium|high|[01]?")
_CONTENT = ("content", "value", "text", "parts", "refusal")
_WEIGHT = ("weight", "train", "training", "loss")
_KEYS = {"role", "from", "name", "id", "tool_call_id", "tool_calls", "function_call", "tools"}
_KEYS |= {*REASONING, *_CONTENT, *_WEIGHT}
_PARTS = ("text", "thinking", "tool_use", "tool_result", "image", "image_url", "input_audio")
_RESULT = re.compile(r"\s*<(tool_response|result)>(.*?)</\1>\s*", re.DOTALL)
_GLAIVE_TURN = re.compile(
  r"(?:^|(?<=\n)|(?<=<\|endoftext\|> ))(USER|ASSISTANT|FUNCTION RESPONSE): "
)
_GLAIVE_ARGUMENTS = re.compile(r"(?<=\"arguments\": )'(.*)'(?=\s*\}$)", re.DOTALL)

_log = logging.getLogger(__name__)
_WARNED: set[tuple[str, str]] = set()


@dataclasses.dataclass(frozen=True)
class Entry:
  """An entry is a message of a file, with what the file says about it."""

  message: Message
  trained: bool = True  # It is false for a reply with the weight 0.
  call_id: Any = None  # A tool's result answers the call with this id.


def warn_once(place: str, text: str) -> None:
  """This logs a warning for the first row of a file that it applies to."""
  if (key := (re.split(r", (?:line|row) \d", place)[0], text)) not in _WARNED:
    _WARNED.add(key)
    _log.warning(f"{place}, and perhaps later rows: {text}")


def parse(place: str, raw: Any) -> list[Entry]:
  """This parses a list of messages. Each tool result becomes one, in the order of the calls."""
  if not isinstance(raw, list):
    raise InputError(f'{place}: expected "messages", a list of {{"role", "content"}} objects.')
  entries: list[Entry] = []
  for item in raw:
    try:
      entries += _entries(place, without_nulls(item) if is_padded(place) else item)
    except InputError:
      raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
      raise InputError(
        f"{place}: cannot read the message {str(item)[:80]} ({error!r:.100}). It needs a role, "
        "text content, and a name and JSON arguments for each tool call."
      ) from None
  for index, entry in enumerate(entries):
    ids = [call.get("id") for call in entry.message.tool_calls]
    results = entries[(span := slice(index + 1, index + 1 + len(ids)))]
    if all(each.call_id is not None and each.call_id in ids for each in results):
      entries[span] = sorted(results, key=lambda each: ids.index(each.call_id))
  return entries


def is_padded(place: str) -> bool:
  """This says whether a row is from Arrow or Parquet, which give an object every row's keys."""
  return ", line " not in place


def is_thought(value: Any) -> bool:
  """This tells reasoning from a setting of the same name, such as Llama-Nemotron's "off"."""
  return isinstance(value, str) and not _FLAG.fullmatch(value.strip())


def turn_text(run: Sequence[Message], syntax: Syntax) -> str:
  """This writes one turn's messages as the policy should: its thought, its text, then its calls."""
  thought = "\n".join(message.reasoning.strip() for message in run if message.reasoning)
  content = "\n".join(message.content for message in run if message.content)
  calls = [syntax.write_call(c["name"], c["arguments"]) for m in run for c in m.tool_calls]
  text = syntax.write_reply(content, calls)
  is_new = thought and thought not in content.rpartition("</think>")[0]  # Some files have both.
  return f"<think>\n{thought}\n</think>\n\n{text}" if is_new else text


def of_glaive(chat: str) -> list[dict[str, Any]]:
  """This splits the text of Glaive's `chat` column into ShareGPT messages."""
  _, *pieces = _GLAIVE_TURN.split(chat)
  raw = []
  for role, text in zip(pieces[::2], pieces[1::2], strict=True):
    text, _, call = text.replace("<|endoftext|>", "").strip().partition("<functioncall>")
    raw += [{"from": role, "value": text.strip()}] * bool(text or not call)
    call = _GLAIVE_ARGUMENTS.sub(lambda found: found[1].replace("\\'", "'"), call.strip())
    raw += [{"from": "function_call", "value": call}] * bool(call)
  return raw


def as_text(value: Any) -> str:
  """This returns text as it is, and any other value as JSON."""
  return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def calls_of(raw: Any) -> tuple[dict[str, Any], ...]:
  """This parses one call or a list of them. They, or their arguments, may be JSON text."""
  raw, calls = structured(raw.strip()) if isinstance(raw, str) else raw, []
  for outer in raw if isinstance(raw, list) else [raw]:
    call = outer.get("function") or outer
    arguments = _first(call, ("arguments", "parameters", "args", "input")) or {}
    arguments = nesting.loads(arguments) if isinstance(arguments, str) else arguments
    if not call["name"].strip() or not isinstance(arguments, dict):
      raise TypeError("a call needs a name, and its arguments must be an object")
    calls.append({"name": call["name"], "arguments": arguments, "id": outer.get("id")})
  return tuple(calls)


def _entries(place: str, raw: dict[str, Any]) -> list[Entry]:
  given = re.sub("[ -]", "_", (raw.get("from") or raw["role"]).strip().lower())
  if (role := _OTHER_ROLES.get(given, given)) not in _ROLES:
    raise InputError(f"{place}: unknown role {role!r:.40}. Use {', '.join(_ROLES)}.")
  if unread := [key for key, value in raw.items() if value and key not in _KEYS]:
    if not raw.keys() & {*_CONTENT, "tool_calls", "function_call"}:
      raise KeyError("content")
    warn_once(place, f"a message's {', '.join(sorted(unread))!s:.200} is not read.")
  content = _first(raw, _CONTENT)
  if role == "tool":
    return _results(place, content, raw.get("tool_call_id"))
  if (weight := _first(raw, _WEIGHT)) not in ("", 0, 1, "0", "1"):
    raise InputError(f"{place}: a message's weight must be 0 or 1, not {weight!r:.40}.")
  calls = calls_of(raw.get("tool_calls") or raw.get("function_call") or [])
  if any(raw.get(key) and isinstance(raw[key], list | dict) for key in REASONING):
    warn_once(place, "a message's reasoning is not text, so it is not read.")
  reasoning, results = next(filter(is_thought, map(raw.get, REASONING)), None) or "", []
  if given in _CALLERS:
    thought, closer, call = as_text(content).rpartition("</think>")
    content, calls = thought + closer, calls + calls_of(call)
  elif isinstance(content, list):
    parts, content = content, ""
    for part in parts:
      match part:
        case {"type": "thinking"}:
          reasoning += part["thinking"]
        case {"thought": True}:  # Gemini
          reasoning += part["text"]
        case {"type": "tool_use"}:
          calls += calls_of(part)
        case {"type": "tool_result"}:
          results += _results(place, _first(part, _CONTENT), part.get("tool_use_id"))
        case _:
          content += _text_of(place, part)
  elif role == "assistant":
    content = as_text(content)
  if not isinstance(content, str):
    raise TypeError("the content must be text")
  tools = structured(raw.get("tools")) or []
  if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
    warn_once(place, "a message's tools are not JSON schemas, so they are not read.")
    tools = []
  entry = Entry(Message(role, content, calls, reasoning, tuple(tools)), weight not in (0, "0"))
  return results + [entry] * bool(content or not results)


def _results(place: str, content: Any, call_id: Any) -> list[Entry]:
  """This returns a tool message's results, without the tags that a syntax will put around them."""
  is_list = isinstance(content, list) and content
  if is_list and all(isinstance(part, dict) and part.get("type") in _PARTS for part in content):
    content = "".join(_text_of(place, part) for part in content)
  texts = [text := as_text(content)]
  if text.lstrip().startswith(("<tool_response>", "<result>")) and not _RESULT.sub("", text):
    texts = [result.strip() for _, result in _RESULT.findall(text)]
  return [Entry(Message("tool", text), call_id=call_id) for text in texts]


def _text_of(place: str, part: Any) -> str:
  if isinstance(part, str):
    return part
  if part.get("text") is None:
    kind = part.get("type") or next(iter(part), None)
    is_image = "image" in str(kind)
    raise InputError(
      f"{place}: a message has a part of the type {kind!r:.40}, and only text can be "
      "trained on. Remove the part or the row." + " An image needs a policy that sees." * is_image
    )
  return part["text"]


def _first(raw: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
  return next((raw[key] for key in keys if raw.get(key) not in (None, "")), "")


def without_nulls(value: Any, keep: Sequence[str] = ()) -> Any:
  """This drops the keys whose value is null, at any depth, except for those in `keep`."""
  if isinstance(value, dict):
    return {k: without_nulls(x, keep) for k, x in value.items() if x is not None or k in keep}
  return [without_nulls(x, keep) for x in value] if isinstance(value, list) else value
