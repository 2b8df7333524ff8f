"""This module matches a call syntax with a model's chat template."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Message
from agentrl_jax.text.calls import RESULT_SEPARATOR, SYNTAXES, Request, Schema, Syntax
from agentrl_jax.text.chat import ChatFormat

TEMPLATE_FREE = ("tags", "hermes", "fenced")  # These need only the roles of user and assistant.
NATIVE = "native "  # In front of a syntax's name, this leaves tools and results to the template.
_TOOL = {
  "name": "probe",
  "description": "Probes.",
  "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}},
}
# Each pattern finds a call of that tool, or the instructions for one, in a template's output.
_PATTERNS = {
  "qwen3_xml": r"<function=probe>\s*<parameter=x>",
  "mistral_args": r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]",
  "mistral": r"\[TOOL_CALLS\] ?\[\{",
  "hermes": r'<tool_call>\s*\{+"name"',
  "llama": r'\{"name": "probe", "parameters": \{"x"',
}


@dataclasses.dataclass(frozen=True)
class Native(Syntax):
  """This is a model's own syntax. Its chat template lists the tools and formats their results."""

  calls: Syntax
  inline, role = False, "tool"

  def instructions(self, schemas: Sequence[Schema]) -> str:
    return ""

  def parse(self, text: str, schemas: Sequence[Schema]) -> list[Request]:
    return self.calls.parse(text, schemas)

  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
    return self.calls.write_call(name, arguments)

  def write_reply(self, content: str, calls: Sequence[str]) -> str:
    return self.calls.write_reply(content, calls)

  def write_results(self, results: Sequence[str], after: str = "") -> str:
    return RESULT_SEPARATOR.join(result.replace(RESULT_SEPARATOR, "\n ") for result in results)


def syntax_named(name: str) -> Syntax:
  """This returns the syntax with a name from `SYNTAXES` or from `resolve_syntax`."""
  if (syntax := SYNTAXES.get(name.removeprefix(NATIVE))) is None:
    raise InputError(
      f"The call syntax {name!r} must be one of {', '.join(SYNTAXES)}. It can be `auto` only once "
      "a config has built the environment, since that depends on model.source."
    )
  return Native(syntax) if name.startswith(NATIVE) else syntax


def resolve_syntax(name: str, chat: ChatFormat | None) -> str:
  """This returns the name of the syntax that `name` stands for with a pretrained model's template.

  `chat` is None for a policy from scratch. It raises `InputError` if the template cannot render
  the syntax.
  """
  own = _own_syntax(chat) if chat else None
  if own and (name == "auto" or (name == own and name not in ("hermes", "llama"))):
    return NATIVE + own
  fix = f"Its own is {own}, so set env.syntax=auto." if own else "Set env.syntax=tags or hermes."
  if name == "auto":
    raise InputError(
      "env.syntax=auto needs a chat template that lists tools and has a call syntax known here, "
      f"and that of model.source does not. {fix}"
    )
  if name.startswith("mistral") or (name == "llama" and chat and not _shows_results(chat)):
    raise InputError(f"The chat template of model.source cannot render env.syntax={name}. {fix}")
  return name


def _own_syntax(chat: ChatFormat) -> str | None:
  call = Message("assistant", "", ({"name": "probe", "arguments": {"x": "y"}},))
  prompt = Message("system", "Rules.", tools=(_TOOL,)), Message("user", "?")
  try:
    text = chat.render([*prompt, call, Message("tool", "0")])
  except InputError:
    return None
  found = (name for name, pattern in _PATTERNS.items() if re.search(pattern, text))
  return next(found, None) if "Probes." in text and _shows_results(chat) else None


def _shows_results(chat: ChatFormat) -> bool:
  try:
    return "probed" in chat.decode(chat.follow_up("probed", closed=True, role="tool"))
  except InputError:
    return False
