"""Tool-call syntaxes: how calls are written and read, and how their results are shown."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

Schema = Mapping[str, Any]  # {"name", "description", "parameters"}, as in OpenAI's API.


@dataclasses.dataclass(frozen=True)
class Request:
  """A call as the policy wrote it."""

  name: str = ""
  arguments: Any = None  # Parsed JSON, not yet checked.
  problem: str = ""  # Set if the call could not be read.


class Syntax(Protocol):
  inline: bool  # Results continue the policy's message.

  def instructions(self, schemas: Sequence[Schema]) -> str: ...
  def stop_strings(self, names: Sequence[str]) -> tuple[str, ...]: ...
  def parse(self, text: str, schemas: Sequence[Schema]) -> list[Request]: ...
  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str: ...
  def write_results(self, results: Sequence[str]) -> str: ...


class Tags:
  """`<search> query </search>`, as in Search-R1. Several arguments are a JSON object."""

  inline = True
  _RESERVED = ("answer", "result", "think")

  def instructions(self, schemas: Sequence[Schema]) -> str:
    lines = ["Call a tool by writing its tag. Its output follows in <result> tags."]
    for schema in schemas:
      name, body = (
        schema["name"],
        _sole_parameter(schema) or _dumps(schema["parameters"]["properties"]),
      )
      lines.append(f"<{name}> {body} </{name}>: {schema['description']}")
    return "\n".join(lines)

  def stop_strings(self, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"</{name}>" for name in names)

  def parse(self, text: str, schemas: Sequence[Schema]) -> list[Request]:
    known = {schema["name"]: schema for schema in schemas}
    requests, unknown = [], []
    opened: dict[str, int] = {}
    for tag in re.finditer(r"<(/?)([A-Za-z_]\w*)>", text):
      closing, name = tag.groups()
      if not closing:
        opened[name] = tag.end()
      elif name in known and name in opened:
        requests.append(self._read(name, text[opened.pop(name) : tag.start()].strip(), known[name]))
      elif name in known:
        requests.append(Request(name, problem=f"</{name}> has no opening tag"))
      elif name in opened and name not in self._RESERVED:
        unknown.append(Request(name, {}))
    requests += [Request(n, problem=f"<{n}> is not closed") for n in opened if n in known]
    # Other tags are ordinary text, unless nothing else in the turn is an action.
    return requests or ([] if "answer" in opened else unknown)

  def _read(self, name: str, body: str, schema: Schema) -> Request:
    value, problem = _loads(body or "{}")
    key, parameters = _sole_parameter(schema), schema["parameters"]["properties"]
    if key is None or (len(parameters) > 1 and isinstance(value, dict)):
      return Request(name, value, problem)
    is_text = problem or parameters[key].get("type") == "string"
    return Request(name, {key: body if is_text else value})

  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
    body = next(iter(arguments.values())) if len(arguments) == 1 else arguments
    return f"<{name}> {body if isinstance(body, str) else _dumps(body)} </{name}>"

  def write_results(self, results: Sequence[str]) -> str:
    return "".join(f" <result> {result} </result>" for result in results)


class Hermes:
  """JSON in `<tool_call>` tags, with results in a user message, as Qwen models are trained."""

  inline = False

  def instructions(self, schemas: Sequence[Schema]) -> str:
    tools = "\n".join(_dumps({"type": "function", "function": schema}) for schema in schemas)
    example = self.write_call("NAME", {"ARGUMENT": "VALUE"})
    return f"You can use these tools:\n<tools>\n{tools}\n</tools>\nTo call one, write:\n{example}"

  def stop_strings(self, names: Sequence[str]) -> tuple[str, ...]:
    return ()

  def parse(self, text: str, schemas: Sequence[Schema]) -> list[Request]:
    return [self._read(block) for block in text.split("<tool_call>")[1:]]

  def _read(self, block: str) -> Request:
    body, closed, _ = block.partition("</tool_call>")
    call, problem = _loads(body) if closed else (None, "<tool_call> is not closed")
    if problem:
      return Request(problem=problem)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
      return Request(problem='a call is a JSON object with "name" and "arguments"')
    return Request(call["name"], call.get("arguments", {}))

  def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
    return f"<tool_call>\n{_dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

  def write_results(self, results: Sequence[str]) -> str:
    return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)


SYNTAXES: Mapping[str, Syntax] = {"tags": Tags(), "hermes": Hermes()}


def _sole_parameter(schema: Schema) -> str | None:
  """The parameter that a tag's bare text stands for, if only one is needed."""
  needed = schema["parameters"].get("required") or list(schema["parameters"]["properties"])
  return needed[0] if len(needed) == 1 else None


def _dumps(value: Any) -> str:
  return json.dumps(value, ensure_ascii=False)


def _loads(text: str) -> tuple[Any, str]:
  """The value, and what went wrong if anything did."""
  try:
    return json.loads(text), ""
  except (ValueError, RecursionError) as error:
    return None, f"invalid JSON ({error})"
