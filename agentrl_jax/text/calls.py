"""This module defines the syntaxes in which a policy writes tool calls and sees their results."""

import dataclasses
import itertools
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from agentrl_jax.text import nesting

Schema = Mapping[str, Any]  # {"name", "description", "parameters"}, as in OpenAI's API.
_FENCE = re.compile(r"```([\w.-]*+)[ \t]*+\n(.*?)(?:(```)|\Z)", re.DOTALL)  # Label, body, closer.
# A call's fence closes at the start or the end of a line, so backticks in a string do not close it.
_CALL_FENCE = re.compile(
  r"<answer>|(?<!`)(`{3,}+)([\w.-]*+)[ \t]*+\n(.*?)(?:(^[ \t]*+\1|\1[ \t]*+$)|\Z)",
  re.DOTALL | re.MULTILINE,
)
_JSON_START, _SPACE = re.compile(r"\s*+(?=[{\[])"), re.compile(r"\s*")
_MAX_REQUESTS = 100  # A parser stops here, far above what a turn may make.
# In a tool message this separates results, which the chat template then renders one by one.
RESULT_SEPARATOR = "\n\x1e"


@dataclasses.dataclass(frozen=True)
class Request:
  """A request is a tool call as the policy wrote it, parsed but not yet validated."""

  name: str = ""
  arguments: Any = None  # Parsed JSON, not yet checked.
  problem: str = ""  # Set if the call could not be read.


class Syntax(Protocol):
  """A syntax writes and parses tool calls, and formats their results."""

  inline: bool  # If true, results continue the policy's message.
  role: str  # Otherwise they go in a new message with this role.

  def instructions(self, schemas: Sequence[Schema]) -> str:
    """This returns the prompt text that lists the tools and explains how to call them."""

  def stop_strings(self, names: Sequence[str]) -> tuple[str, ...]:
    """This returns the strings that end a turn, given the tools' names. By default none does."""
    return ()

  def parse(self, text: str, schemas: Sequence[Schema]) -> list[Request]:
    """This returns the calls in a turn's text. A malformed call has its `problem` set."""

  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
    """This returns the text of one call, as the policy should write it."""

  def write_reply(self, content: str, calls: Sequence[str]) -> str:
    """This joins a reply's text with the calls that follow it, as `write_call` wrote them."""
    return "\n".join(filter(None, [content, *calls]))

  def write_results(self, results: Sequence[str], after: str = "") -> str:
    """This formats the calls' results for the policy. `after` is the text that they follow."""


class Tags(Syntax):
  """This syntax writes a call as `<search> query </search>`, as Search-R1 does.

  Several arguments are written as a JSON object.
  """

  inline, role = True, "user"
  _RESERVED = ("answer", "result", "think")
  _TAG = re.compile(r"<(/?)([A-Za-z_][\w.-]*)>")

  def instructions(self, schemas: Sequence[Schema]) -> str:
    lines = ["Call a tool by writing its tag. Its output follows in <result> tags."]
    lines += [
      f"<{s['name']}> {_placeholder(s)} </{s['name']}>: {s['description']}" for s in schemas
    ]
    return "\n".join(lines)

  def stop_strings(self, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"</{name}>" for name in names)

  def parse(self, text: str, schemas: Sequence[Schema]) -> list[Request]:
    known = {schema["name"]: schema for schema in schemas}
    requests, unknown = [], []
    opened: dict[str, int] = {}
    position = 0
    while tag := self._TAG.search(text, position):
      (closing, name), position = tag.groups(), tag.end()
      if not closing:
        opened[name] = position
        if name in known and (found := _json_before(text, position, f"</{name}>")):
          position = found[1]  # Tags inside its strings are plain text.
      elif name in known and name in opened:
        start = opened[name]
        requests.append(_read_body(text[start : tag.start()], known[name]))
        opened = {other: at for other, at in opened.items() if at < start}
      elif name in known:
        requests.append(Request(name, problem=f"</{name}> has no opening tag"))
      elif name in opened and name not in self._RESERVED:
        unknown.append(Request(name, {}))
    requests += [Request(n, problem=f"<{n}> is not closed") for n in opened if n in known]
    # Other tags are ordinary text, unless nothing else in the turn is an action.
    return requests or ([] if "answer" in opened else unknown)

  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
    body = _write_body(arguments)
    if "</" in body or f"<{name}>" in body:  # A closing tag would end the turn, so JSON escapes it.
      body = _dumps(arguments).replace("</", "<\\/")
    return f"<{name}> {body} </{name}>"

  def write_results(self, results: Sequence[str], after: str = "") -> str:
    return "".join(f" <result> {result} </result>" for result in results)


class Hermes(Syntax):
  """This syntax writes JSON in `<tool_call>` tags, the format that Qwen models are trained on.

  The results go in a user message.
  """

  inline, role = False, "user"

  def instructions(self, schemas: Sequence[Schema]) -> str:
    tools = _listed(schemas)
    example = self.write_call("NAME", {"ARGUMENT": "VALUE"})
    return f"You can use these tools:\n<tools>\n{tools}\n</tools>\nTo call one, write:\n{example}"

  def parse(self, text: str, schemas: Sequence[Schema]) -> list[Request]:
    requests, position = list[Request](), 0
    while len(requests) < _MAX_REQUESTS and (start := text.find("<tool_call>", position)) >= 0:
      position = start + len("<tool_call>")
      if found := _json_before(text, position, "</tool_call>"):  # Its strings may hold the tags.
        request, position = _read_object(found[0], "arguments"), found[1]
      else:
        body, closed, _ = text[position:].partition("<tool_call>")[0].partition("</tool_call>")
        call, problem = _loads(body) if closed else (None, "<tool_call> is not closed")
        request = Request(problem=problem) if problem else _read_object(call, "arguments")
      requests.append(request)
    return requests

  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
    return f"<tool_call>\n{_dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

  def write_results(self, results: Sequence[str], after: str = "") -> str:
    return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)


class Fenced(Syntax):
  """This syntax writes a code fence labelled with the tool's name, as verl-tool and ToRA do."""

  inline, role = True, "user"
  _OUTPUT = "```output"

  def instructions(self, schemas: Sequence[Schema]) -> str:
    lines = ["Call a tool by writing its code block. Its result follows in an output block."]
    lines += [f"```{s['name']}\n{_placeholder(s)}\n```\n{s['description']}" for s in schemas]
    return "\n".join(lines)

  def stop_strings(self, names: Sequence[str]) -> tuple[str, ...]:
    return self._OUTPUT, "</answer>"  # A closing fence begins like an opening one.

  def parse(self, text: str, schemas: Sequence[Schema]) -> list[Request]:
    known = {schema["name"]: schema for schema in schemas}
    before_answer = itertools.takewhile(lambda found: found[0], _CALL_FENCE.findall(text))
    return [
      _read_body(body, known[name]) if closed else Request(name, problem="the block is not closed")
      for _, name, body, closed in before_answer
      if name in known
    ]

  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
    body = _write_body(arguments)
    fence = max(["``", *re.findall("`+", body)]) + "`"
    return f"{fence}{name}\n{body}\n{fence}"

  def write_results(self, results: Sequence[str], after: str = "") -> str:
    blocks = "".join(f"\n{self._OUTPUT}\n{result}\n```" for result in results) + "\n"
    opened = after.rstrip().endswith(self._OUTPUT)
    return blocks.removeprefix(f"\n{self._OUTPUT}") if opened else blocks


class Llama(Syntax):
  """This syntax writes a whole message of one or more JSON calls, as Llama 3.1 does.

  The results go in a tool message.
  """

  inline, role = False, "tool"

  def instructions(self, schemas: Sequence[Schema]) -> str:
    example = self.write_call("NAME", {"ARGUMENT": "VALUE"})
    return f"You can use these tools:\n{_listed(schemas)}\nTo call one, reply with only:\n{example}"

  def parse(self, text: str, schemas: Sequence[Schema]) -> list[Request]:
    text, requests = text.strip().removeprefix("<|python_tag|>").lstrip(), list[Request]()
    while text.startswith("{") and len(requests) < _MAX_REQUESTS:
      try:
        call, end = nesting.decode_at(nesting.STRICT, text, 0)
      except ValueError as error:
        return [*requests, Request(problem=f"invalid JSON ({error})")]
      requests.append(_read_object(call, "parameters"))
      text = text[end:].lstrip(" \n;,")
    return requests

  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
    return _dumps({"name": name, "parameters": arguments})

  def write_results(self, results: Sequence[str], after: str = "") -> str:
    return "\n".join(results)


class QwenXml(Hermes):
  """This syntax writes each argument in `<parameter>` tags, as Qwen3-Coder and Qwen3.5 do.

  A value is bare text, so only the tool's schema says whether `1` is a number.
  """

  _START = re.compile(r"<tool_call>\s*+(?:<function=([^<>\n]*+)>)?|<function=([^<>\n]*+)>")
  # A value ends only at a closing tag that the call's next part follows.
  _PARAMETER = re.compile(
    r"\s*+<parameter=([^<>\n]*+)>\n?(.*?)\n?</parameter>(?=\s*+(?:<parameter=|</function>))", re.S
  )
  _END = re.compile(r"\s*+</function>")

  def parse(self, text: str, schemas: Sequence[Schema]) -> list[Request]:
    known = {schema["name"]: schema["parameters"].get("properties", {}) for schema in schemas}
    requests, position = list[Request](), 0
    while len(requests) < _MAX_REQUESTS and (start := self._START.search(text, position)):
      name, position, arguments = (start[1] or start[2] or "").strip(), start.end(), {}
      while found := self._PARAMETER.match(text, position):
        arguments[found[1]] = _typed(found[2], known.get(name, {}).get(found[1], {}))
        position = found.end()
      is_whole = name and self._END.match(text, position)
      problem = "a call is <function=NAME>, closed <parameter=NAME> tags, and </function>"
      requests.append(Request(name, arguments) if is_whole else Request(name, problem=problem))
    return requests

  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
    values = {k: _dumps(x) if isinstance(x, dict | list) else x for k, x in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


class Mistral(Llama):
  """This syntax writes `[TOOL_CALLS]` and a JSON list of calls, as Mistral Nemo does."""

  _START = re.compile(r"\[TOOL_CALLS\]\s*+(?:([\w.-]++)(?:\[CALL_ID\]\w*+)?\[ARGS\]\s*+)?")

  def parse(self, text: str, schemas: Sequence[Schema]) -> list[Request]:
    requests, position = list[Request](), 0
    while len(requests) < _MAX_REQUESTS and (start := self._START.search(text, position)):
      try:
        value, position = nesting.decode_at(nesting.STRICT, text, start.end())
      except ValueError as error:
        return [*requests, Request(start[1] or "", problem=f"invalid JSON ({error})")]
      calls = value if isinstance(value, list) and value else [value]
      listed = [_read_object(call, "arguments") for call in calls]
      requests += [Request(start[1], value)] if start[1] else listed
    return requests

  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
    return "[TOOL_CALLS]" + _dumps([{"name": name, "arguments": arguments, "id": call_id(0)}])

  def write_reply(self, content: str, calls: Sequence[str]) -> str:
    listed = [json.loads(call.removeprefix("[TOOL_CALLS]"))[0] for call in calls]
    numbered = [call | {"id": call_id(index)} for index, call in enumerate(listed)]
    return content + f"[TOOL_CALLS]{_dumps(numbered)}" * bool(calls)


class MistralArgs(Mistral):
  """This syntax writes `[TOOL_CALLS]name[ARGS]{...}` for each call, as later Mistral models do."""

  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
    return f"[TOOL_CALLS]{name}[ARGS]{_dumps(arguments)}"

  def write_reply(self, content: str, calls: Sequence[str]) -> str:
    return content + "".join(calls)


SYNTAXES: Mapping[str, Syntax] = {
  "tags": Tags(),
  "hermes": Hermes(),
  "fenced": Fenced(),
  "llama": Llama(),
  "qwen3_xml": QwenXml(),
  "mistral": Mistral(),
  "mistral_args": MistralArgs(),
}


def unfenced(text: str, language: str = "") -> str:
  """This returns the content of the last closed code fence, or the whole text if there is none.

  A fence whose label starts with `language` comes before any other, which may show its output.
  """
  fences = [(label.lower(), body) for label, body, closed in _FENCE.findall(text) if closed]
  bodies = [body for label, body in sorted(fences, key=lambda f: f[0].startswith(language))]
  return bodies[-1] if bodies else text


def call_id(index: int) -> str:
  """This returns an id for a turn's call. Mistral's templates insist on nine letters or digits."""
  return f"call{index:05d}"


def _json_before(text: str, start: int, closer: str) -> tuple[Any, int] | None:
  """This returns the JSON object or list at `start` and its end, if `closer` comes next."""
  if not (space := _JSON_START.match(text, start)):
    return None
  try:
    value, end = nesting.decode_at(nesting.STRICT, text, space.end())
  except ValueError:
    return None
  return (value, end) if text.startswith(closer, next(_SPACE.finditer(text, end)).end()) else None


def _typed(text: str, parameter: Schema) -> Any:
  """This reads a bare value by its schema. Templates write booleans and null as Python does."""
  types = [x for kind in _types(parameter) for x in (kind if isinstance(kind, list) else [kind])]
  literal = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
  value, problem = _loads(literal)
  is_null = value is None and "null" in types
  return text if problem or ("string" in types and not is_null) else value


def _listed(schemas: Sequence[Schema]) -> str:
  return "\n".join(_dumps({"type": "function", "function": schema}) for schema in schemas)


def _read_object(call: Any, key: str) -> Request:
  if not isinstance(call, dict) or not isinstance(call.get("name"), str):
    return Request(problem=f'a call is a JSON object with "name" and "{key}"')
  if key not in call and (others := sorted(call.keys() - {"name", "id", "type"})):
    return Request(call["name"], problem=f'the arguments go in "{key}", not "{others[0]:.40}"')
  return Request(call["name"], call.get(key, {}))


def _read_body(body: str, schema: Schema) -> Request:
  """This parses a call's body: bare text if the tool needs one argument, or else a JSON object."""
  body = (textwrap.dedent(body) if "\n" in body else body).strip()
  parameters, key = schema["parameters"].get("properties", {}), _sole_parameter(schema)
  takes_text = key is not None and "string" in _types(parameters.get(key, {}))
  if takes_text and body and body[0] != "{":
    return Request(schema["name"], {key: body})
  value, problem = _loads(body or "{}")
  is_named = isinstance(value, dict) and (len(parameters) > 1 or list(value) == [key])
  if key is None or is_named:
    return Request(schema["name"], value, problem)
  return Request(schema["name"], {key: body if problem or takes_text else value})


def _types(parameter: Schema) -> list[Any]:
  return [option.get("type") for option in parameter.get("anyOf", [parameter])]


def _write_body(arguments: Mapping[str, Any]) -> str:
  body = next(iter(arguments.values())) if len(arguments) == 1 else arguments
  return body if isinstance(body, str) else _dumps(body)


def _placeholder(schema: Schema) -> str:
  """This returns the text that stands for a tool's arguments in the instructions.

  A parameter that is more than a plain string or number is shown by its schema.
  """
  parameters, plain = schema["parameters"].get("properties", {}), ("string", "integer", "number")
  shown = {
    name: _types(p)[0] if _types(p)[0] in plain and "enum" not in p else _dumps(p)
    for name, p in parameters.items()
  }
  if len(shown) == 1 and set(shown.values()) <= set(plain):
    return next(iter(shown))
  definitions = schema["parameters"].get("$defs")
  fields = ", ".join(f'"{name}": <{kind}>' for name, kind in shown.items())
  return f"{{{fields}}}" + f" where $defs is {_dumps(definitions)}" * bool(definitions)


def _sole_parameter(schema: Schema) -> str | None:
  """This returns the parameter that a call's bare text fills, if the tool needs exactly one."""
  needed = schema["parameters"].get("required") or list(schema["parameters"].get("properties", ()))
  return needed[0] if len(needed) == 1 else None


def _dumps(value: Any) -> str:
  return json.dumps(value, ensure_ascii=False)


def _loads(text: str) -> tuple[Any, str]:
  """This parses JSON, and returns the value and an error message that is empty on success."""
  try:
    return nesting.loads(text), ""
  except ValueError as error:
    return None, f"invalid JSON ({error})"
