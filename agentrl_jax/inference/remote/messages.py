"""This module translates between a rollout's text and the messages of the chat completions API.

The environment reads and answers the server's own tool calls in the Hermes syntax.
"""

import itertools
import json
from collections.abc import Iterable, Sequence

from agentrl_jax.core.records import Message
from agentrl_jax.inference.remote.client import Completion, Json
from agentrl_jax.text.calls import SYNTAXES, call_id
from agentrl_jax.text.native_calls import NATIVE, TEMPLATE_FREE
from agentrl_jax.text.thoughts import CLOSE, OPEN, after_header

_HERMES = SYNTAXES["hermes"]


def call_syntax(name: str) -> str:
  """This resolves `env.syntax`. One that depends on a chat template is left to the server."""
  return name if name in TEMPLATE_FREE else f"{NATIVE}hermes"


def as_text(reply: Completion) -> tuple[str, str]:
  """This returns what a local model would have written before the content, and from there on."""
  rest = _HERMES.write_reply(reply.content, _written(reply.calls))
  if reply.reasoning:
    return f"{OPEN}\n{reply.reasoning.strip()}\n{CLOSE}\n\n", rest
  # The server's template may have opened a thought, which the content then only closes.
  return OPEN if after_header(rest, OPEN, closed=False) == rest else "", rest


def as_json(message: Message) -> Json:
  """This writes a message as the API takes it, except for the id of a tool's result."""
  written: Json = {"role": message.role, "content": message.content}
  if message.tool_calls:
    written["tool_calls"] = [
      {
        "id": call.get("id") or call_id(n),
        "type": "function",
        "function": {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}))},
      }
      for n, call in enumerate(message.tool_calls)
    ]
  return written


def tools_of(messages: Iterable[Message]) -> list[Json]:
  """This returns the tools that the messages offer, as the API takes them."""
  schemas = (schema for message in messages for schema in message.tools)
  return [dict(x) if "function" in x else {"type": "function", "function": x} for x in schemas]


def joined(messages: Sequence[Json]) -> list[Json]:
  """This makes one message of a reply, its inline observation and the reply that goes on."""
  written: list[Json] = []
  for message in messages:
    if written and written[-1]["role"] == message["role"] == "assistant":
      written[-1] = written[-1] | {"content": written[-1]["content"] + message["content"]}
    else:
      written.append(message)
  return written


def paired(messages: Sequence[Json]) -> list[Json]:
  """This gives each result its call's id, and writes as text any that do not pair up.

  Servers refuse a call without a result, a result without a call, and arguments that are not JSON.
  """
  written: list[Json] = []
  for n, message in enumerate(messages):
    if message["role"] == "tool":
      continue
    following = itertools.takewhile(lambda each: each["role"] == "tool", messages[n + 1 :])
    results, calls = [each["content"] for each in following], message.get("tool_calls", ())
    functions = (call["function"] for call in calls)
    texts = _written((each["name"], each.get("arguments") or "{}") for each in functions)
    parsed = (x for x in _HERMES.parse("".join(texts), ()) if isinstance(x.arguments, dict))
    if len(results) == len(calls) == len(list(parsed)):
      pairs = zip(calls, results, strict=True)
      written.append(message)
      written += [{"role": "tool", "tool_call_id": x.get("id"), "content": y} for x, y in pairs]
      continue
    content = _HERMES.write_reply(message["content"], texts)
    written.append({"role": message["role"], "content": content})
    written += [{"role": "user", "content": _HERMES.write_results(results)}] * bool(results)
  return written


def _written(calls: Iterable[tuple[str, str]]) -> list[str]:
  """This leaves the arguments' text as it is, so that the environment judges a malformed one."""
  objects = (f'{{"name": {json.dumps(name)}, "arguments": {text}}}' for name, text in calls)
  return [f"<tool_call>\n{each}\n</tool_call>" for each in objects]
