"""This module describes tools to the policy, and turns its calls and their errors into results."""

import dataclasses
import functools
import inspect
import json
import logging
import numbers
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Annotated, Any

import pydantic
from pydantic.fields import FieldInfo

from agentrl_jax.core.deadlines import CallThread
from agentrl_jax.core.errors import InputError, ToolUnavailableError, describe
from agentrl_jax.core.images import IMAGE_MARK, Image, is_image, with_marks
from agentrl_jax.core.plugins import name_of
from agentrl_jax.core.records import CallStatus, ToolCall
from agentrl_jax.text import schemas, shorten
from agentrl_jax.text.calls import Request, Schema

Tool = Callable[..., Any]

MAX_ERROR_CHARACTERS = 200
_PREFIX = "argument_"  # It lets a parameter have a name that pydantic reserves, such as `json`.

_log = logging.getLogger(__name__)
_WARNED: set[tuple[str, type]] = set()
_cleandoc = functools.lru_cache(256)(inspect.cleandoc)


@dataclasses.dataclass(frozen=True)
class DescribedTool:
  """A described tool comes with a JSON schema, in place of annotations and a docstring."""

  schema: Schema
  run: Callable[[Mapping[str, Any]], Any]

  @property
  def __name__(self) -> str:
    return self.schema["name"]

  def __call__(self, /, **arguments: Any) -> Any:
    return self.run(arguments)


class Toolbox:
  """A toolbox holds one episode's tools, and runs the policy's calls to them.

  A tool that keeps state has a `for_episode()` method, whose result has `close()`.
  """

  def __init__(self, tools: Sequence[Tool]) -> None:
    opened = [tool.for_episode() if hasattr(tool, "for_episode") else tool for tool in tools]
    self._stateful: list[Any] = [a for a, b in zip(opened, tools, strict=True) if a is not b]
    self._tools = {name_of(tool): tool for tool in opened}
    if len(self._tools) < len(tools):
      raise InputError(f"Two tools share a name: {[name_of(t) for t in tools]}. Rename one.")
    self._described = {name: _describe(name, tool) for name, tool in self._tools.items()}
    self.schemas = [schema for _, schema in self._described.values()]

  @property
  def has_state(self) -> bool:
    """This says whether any tool keeps state for the episode, which rules out forking it."""
    return bool(self._stateful)

  def close(self) -> None:
    """This closes the tools that keep state."""
    for tool in self._stateful:
      tool.close()

  def run_all(self, requests: Sequence[Request], *, concurrently: bool) -> tuple[ToolCall, ...]:
    """This runs a turn's calls, and returns their results in the order written.

    Even with `concurrently`, calls to tools that keep state run one after another, in that order.
    """
    if not concurrently or len(requests) < 2:
      return tuple(map(self.run, requests))
    shared = dict.fromkeys(map(name_of, self._stateful), CallThread()) if self._stateful else {}
    threads = [shared.get(request.name) or CallThread() for request in requests]
    pairs = zip(threads, requests, strict=True)
    calls = {
      thread.submit(functools.partial(self.run, request)): thread for thread, request in pairs
    }
    try:
      while futures.wait(calls, timeout=1).not_done:  # A deadline can strike between waits.
        pass
    except BaseException:  # The turn's deadline has passed.
      for thread in {thread for call, thread in calls.items() if not call.done()}:
        thread.abandon()
      raise
    return tuple(call.result() for call in calls)

  def run(self, request: Request) -> ToolCall:
    """This runs one call.

    A bad call or a tool's exception becomes an error that the policy reads. Only
    `ToolUnavailableError` is raised, since an outage is not the policy's fault.
    """
    images: Sequence[Image] = ()
    try:
      (status, result), raised = self._outcome(request), False
      result, images = _as_shown(result)
    except ToolUnavailableError:
      raise
    except ValueError as error:  # This is how a tool refuses its input.
      status, result, raised = CallStatus.FAILED, str(error), False
    except (Exception, SystemExit) as error:
      status, result, raised = CallStatus.FAILED, f"{type(error).__name__}: {error}", True
      if (request.name, type(error)) not in _WARNED:
        _WARNED.add((request.name, type(error)))
        _log.warning(
          f"The tool {request.name} raised {describe(error)!r:.300}, perhaps by a bug. The policy "
          "is trained on that. For an outage, raise agentrl_jax.tools.ToolUnavailableError."
        )
    if status is CallStatus.OK:
      result = shorten.tool_result(result, images)
    else:
      result = shorten.to_characters(f"Error: {result}", MAX_ERROR_CHARACTERS)
    arguments = request.arguments if isinstance(request.arguments, dict) else {}
    return ToolCall(request.name, arguments, status, result, raised, images)

  def _outcome(self, request: Request) -> tuple[CallStatus, Any]:
    if request.problem:
      return CallStatus.MALFORMED, request.problem
    if request.name not in self._tools:
      return CallStatus.UNKNOWN_TOOL, f"no tool {request.name}; use {', '.join(self._tools)}"
    if not isinstance(request.arguments, dict):
      return CallStatus.BAD_ARGUMENTS, "the arguments must be a JSON object"
    arguments, problems = _checked_arguments(*self._described[request.name], request.arguments)
    if problems:
      return CallStatus.BAD_ARGUMENTS, "; ".join(problems)
    result = self._tools[request.name](**arguments)
    if isinstance(result, numbers.Real) and result != result:
      return CallStatus.FAILED, "the result is not a number"
    return CallStatus.OK, result


def _as_shown(result: Any) -> tuple[str, Sequence[Image]]:
  """This writes a tool's result as text, with a mark for each image that it is or that it lists."""
  if isinstance(result, str):
    return result, ()
  parts = result if isinstance(result, list | tuple) else [result]
  if not (images := [Image.of(part) for part in parts if is_image(part)]):
    return json.dumps(result, ensure_ascii=False, default=str), ()
  texts = (IMAGE_MARK if is_image(x) else with_marks(_as_shown(x)[0], 0) for x in parts)
  return "\n".join(texts), images


def _checked_arguments(
  model: type[pydantic.BaseModel] | None, schema: Schema, given: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
  """This validates a call's arguments, and returns them converted, with a list of any problems."""
  if model is None:
    errors = schemas.validator(json.dumps(schema["parameters"])).iter_errors(given)
    return given, [error.message for error in errors]
  try:
    checked = model.model_validate(given)
  except pydantic.ValidationError as error:
    return {}, [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
  return {field.removeprefix(_PREFIX): value for field, value in vars(checked).items()}, []


def _describe(name: str, tool: Any) -> tuple[type[pydantic.BaseModel] | None, Schema]:
  """This returns the model of a tool's arguments, unless it brings its schema, and the schema."""
  if isinstance(tool, DescribedTool):
    return None, tool.schema
  documented = getattr(tool, "func", tool)
  own = documented.__doc__
  description = _cleandoc(own) if isinstance(own, str) else inspect.getdoc(documented)
  # A method of a per-task object, or such an object, is described once and not once per task.
  if inspect.ismethod(tool):
    return _describe_function(tool.__func__, 1, name, description)
  if inspect.isfunction(call := type(tool).__call__):
    return _describe_function(call, 1, name, description)
  return _describe_function(tool, 0, name, description)


@functools.lru_cache(maxsize=256)
def _describe_function(
  function: Tool, skip: int, name: str, description: str | None
) -> tuple[type[pydantic.BaseModel], Schema]:
  if not description:
    raise InputError(f"The tool {name} has no docstring. Add one: the policy reads it.")
  if inspect.iscoroutinefunction(function):
    raise InputError(f"The tool {name} is async. Wrap it in a plain function that awaits it.")
  bound = getattr(function, "keywords", ())  # The policy cannot set what a partial has bound.
  fields: dict[str, Any] = {}
  for p in list(inspect.signature(function, eval_str=True).parameters.values())[skip:]:
    if p.name in bound:
      continue
    if p.annotation is p.empty or p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
      raise InputError(f"The tool {name} needs named, annotated parameters; {p} is not one.")
    fields[_PREFIX + p.name] = _field(p)
  try:
    settings = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    model = pydantic.create_model(name, __config__=settings, **fields)
    parameters = model.model_json_schema()
  except pydantic.PydanticUserError as error:
    raise InputError(f"The tool {name} has a parameter that JSON cannot express.") from error
  for schema in (parameters, *parameters["properties"].values()):
    schema.pop("title", None)
  return model, {"name": name, "description": description, "parameters": parameters}


def _field(parameter: inspect.Parameter) -> tuple[Any, FieldInfo]:
  """This returns a parameter's type and field, with any `pydantic.Field` that it has merged in.

  The policy calls the parameter by the field's alias, or else by its own name.
  """
  if parameter.default is parameter.empty:
    field = FieldInfo.from_annotation(parameter.annotation)
  else:
    field = FieldInfo.from_annotated_attribute(parameter.annotation, parameter.default)
  alias = field.validation_alias or parameter.name
  return Annotated[field.annotation, field], pydantic.Field(validation_alias=alias)
