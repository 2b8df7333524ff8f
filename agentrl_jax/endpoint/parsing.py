"""This module splits the text of a reply into its reasoning, its content and its tool calls."""

from collections.abc import Sequence

from agentrl_jax.core.records import Message
from agentrl_jax.endpoint.requests import ChatRequest
from agentrl_jax.text.native_calls import NATIVE, syntax_named
from agentrl_jax.text.thoughts import CLOSE, OPEN, without_thoughts

# In each syntax, a call starts with one of these. NAME stands for a tool's name.
_OPENERS = {
  "tags": ("<NAME>",),
  "hermes": ("<tool_call>",),
  "fenced": ("```NAME", "````NAME", "`````NAME"),
  "llama": (),  # A call is the whole message.
  "qwen3_xml": ("<tool_call>", "<function="),
  "mistral": ("[TOOL_CALLS]",),
  "mistral_args": ("[TOOL_CALLS]",),
}


def parse(text: str, request: ChatRequest, syntax: str) -> tuple[Message, str]:
  """This returns a whole reply as a message, and what is wrong with its calls, if anything.

  The content ends before the first stop string or call. If any call is malformed, the reply has no
  calls, and their text stays in the content.
  """
  reasoning, content = _split_thought(text)
  content = content[: _first(content, request.stop)]
  start = _first(content, _openers(content, request, syntax))
  is_plain = start == len(content)
  found = [] if is_plain else syntax_named(syntax).parse(without_thoughts(content), request.tools)
  problems = (
    call.problem or "the arguments must be an object"
    for call in found
    if call.problem or not isinstance(call.arguments, dict)
  )
  if (problem := next(problems, "")) or not found:
    return Message("assistant", content, reasoning=reasoning.strip()), problem
  calls = tuple({"name": call.name, "arguments": call.arguments} for call in found)
  calls = calls if request.parallel_tool_calls else calls[:1]
  return Message("assistant", content[:start].rstrip(), calls, reasoning.strip()), ""


def parse_prefix(text: str, request: ChatRequest, syntax: str) -> Message:
  """This returns the part of an unfinished reply that `parse` will keep, whatever follows."""
  if OPEN.startswith(text.lstrip()):
    return Message("assistant", "")
  reasoning, content = _split_thought(text)
  content = _before_any(content, [*request.stop, *_openers(content, request, syntax)])
  content = content.rstrip() if request.tools else content
  return Message("assistant", content, reasoning=_before_any(reasoning, [CLOSE]).strip())


def call_stops(request: ChatRequest, syntax: str) -> tuple[str, ...]:
  """This returns the strings at which a syntax ends a reply to a request with tools."""
  names = [tool["name"] for tool in request.tools]
  return syntax_named(syntax).stop_strings([*names, "answer"]) if names else ()


def _split_thought(text: str) -> tuple[str, str]:
  """This returns the thought that opens a text, if one does, and the rest."""
  if not text.lstrip().startswith(OPEN):
    return "", text
  thought, _, rest = text.lstrip().removeprefix(OPEN).partition(CLOSE)
  return thought, rest.lstrip()


def _openers(content: str, request: ChatRequest, syntax: str) -> list[str]:
  """This lists the strings that would start a call in this content. Without tools none does."""
  if not (patterns := _OPENERS[syntax.removeprefix(NATIVE)]):
    return ["{"] if request.tools and content.lstrip().startswith("{") else []
  return list({each.replace("NAME", tool["name"]) for each in patterns for tool in request.tools})


def _first(text: str, marks: Sequence[str]) -> int:
  """This returns where the first mark starts, or the text's length if it has none."""
  return min((at for mark in marks if (at := text.find(mark)) >= 0), default=len(text))


def _before_any(text: str, marks: Sequence[str]) -> str:
  """This cuts a text before its first mark, or before an ending that could grow into one."""
  begun = (len(text) - n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n]))
  return text[: min([_first(text, marks), *begun])]
