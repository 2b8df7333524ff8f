"""This module validates the body of a chat completion request, and turns it into a record."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BeforeValidator, Field

from agentrl_jax.core.images import IMAGE_MARK, MAX_PIXELS, Image, bytes_of_data_url, with_marks
from agentrl_jax.core.records import Message
from agentrl_jax.endpoint.errors import ApiError
from agentrl_jax.text import nesting
from agentrl_jax.text.calls import SYNTAXES, Schema
from agentrl_jax.text.tokenizer import well_formed

MAX_IMAGES = 64
_LEAST_TEMPERATURE = 1e-5  # Below this, sampling is greedy. Dividing by less could overflow.
# These fields do not change a reply, so they are accepted with any value.
_IGNORED = "model user metadata store service_tier safety_identifier prediction".split()
_IGNORED += ["prompt_cache_key", "prompt_cache_retention"]
# These are not implemented, so they are accepted only with the value that has no effect.
_NEUTRAL = {
  "frequency_penalty": 0,
  "presence_penalty": 0,
  "logit_bias": {},
  "response_format": {"type": "text"},
  "modalities": ["text"],
}


@dataclasses.dataclass(frozen=True)
class ChatRequest:
  """A chat request is a validated request for replies to a conversation.

  A setting that the client left out is None, and the backend chooses its value.
  """

  messages: tuple[Message, ...]  # Tools' results are in the order of their calls.
  tools: tuple[Schema, ...] = ()  # These are the tools that `tool_choice` leaves.
  parallel_tool_calls: bool = True
  stop: tuple[str, ...] = ()
  max_tokens: int | None = None
  temperature: float | None = None
  top_p: float | None = None
  top_k: int | None = None
  seed: int | None = None
  n: int = 1
  logprobs: bool = False
  top_logprobs: int = 0
  stream: bool = False
  include_usage: bool = False  # A stream ends with a chunk that counts the tokens.
  continue_final_message: bool = False  # The reply goes on from the assistant's last message.
  model: str = dataclasses.field(default="", repr=False, compare=False)  # It changes no reply.


class _Content(NamedTuple):
  """This is a message's text, with a mark for each of its image files."""

  text: str = ""
  files: tuple[bytes, ...] = ()


def _joined(content: Any) -> _Content:
  """This reads a text or a list of parts. An image must be inline, so that nothing is fetched."""
  texts, files = list[str | None](), []
  for part in content if isinstance(content, list) else [{"text": content}]:
    match part:
      case {"text": str(text)}:
        texts.append(text)
      case {"image_url": {"url": str(url)} | str(url)}:
        texts.append(None)
        files.append(bytes_of_data_url(url))
      case _:
        raise ValueError("it must be a string, or parts that each have a text or an image_url")
  marked = (IMAGE_MARK if x is None else with_marks(x, 0) if files else x for x in texts)
  return _Content("".join(marked), tuple(files))


def _decoded(arguments: Any) -> Any:
  return nesting.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments


def _readable(parameters: dict[str, Any]) -> dict[str, Any]:
  """This refuses a schema on which a call syntax would fail, before any token is sampled."""
  try:
    SYNTAXES["tags"].instructions([{"name": "", "description": "", "parameters": parameters}])
    "".join(parameters.get("required") or [])
  except (AttributeError, LookupError, TypeError):
    raise ValueError("it must be a JSON schema whose properties are objects") from None
  return parameters


class _Object(pydantic.BaseModel, strict=True):
  """This is a JSON object in which a null counts as a missing key."""

  @pydantic.model_validator(mode="before")
  @classmethod
  def _without_nulls(cls, raw: Any) -> Any:
    return {k: x for k, x in raw.items() if x is not None} if isinstance(raw, dict) else raw


class _Function(_Object):
  """This is a function that a client offers, or that `tool_choice` names."""

  name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
  description: str = ""
  parameters: Annotated[dict[str, Any], pydantic.AfterValidator(_readable)] = {
    "type": "object",
    "properties": {},
  }


class _Tool(_Object):
  """This is an entry of `tools`."""

  type: Literal["function"] = "function"
  function: _Function


class _Called(_Object):
  """This is the function of a past call. Its name is whatever the model wrote."""

  name: str
  arguments: Annotated[dict[str, Any], BeforeValidator(_decoded)] = {}


class _Call(_Object):
  """This is an entry of a message's `tool_calls`."""

  id: str = ""
  function: _Called


class _Message(_Object):
  """This is an entry of `messages`. Clients send replies back with further keys of their own."""

  role: Literal["system", "developer", "user", "assistant", "tool"]
  content: Annotated[_Content, pydantic.PlainValidator(_joined)] = _Content()
  reasoning_content: str = ""
  reasoning: str = ""
  tool_calls: list[_Call] = []
  tool_call_id: str = ""
  function_call: None = None
  audio: None = None

  @pydantic.model_validator(mode="after")
  def _check_role(self) -> "_Message":
    if self.role != "assistant" and self.tool_calls:
      raise ValueError("only an assistant's message can have tool_calls")
    if self.role not in ("user", "tool") and self.content.files:
      raise ValueError("only a user's or a tool's message can have images")
    if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
      raise ValueError("it has no content")
    return self


class _StreamOptions(_Object):
  """This is the value of `stream_options`."""

  include_usage: bool = False


class _Body(_Object, extra="forbid"):
  """This is the body of a request, without the fields that have no effect."""

  messages: list[_Message] = Field(min_length=1, max_length=4096)
  tools: list[_Tool] = Field([], max_length=128)
  tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
  parallel_tool_calls: bool = True
  stop: Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
  ] = Field([], max_length=16)
  max_tokens: int | None = Field(None, ge=1)
  max_completion_tokens: int | None = Field(None, ge=1)
  temperature: float | None = Field(None, ge=0, le=2)
  top_p: float | None = Field(None, ge=0, le=1)
  top_k: int | None = Field(None, ge=-1, lt=2**31)
  seed: int | None = None
  n: int = Field(1, ge=1, le=64)
  logprobs: bool = False
  top_logprobs: int = Field(0, ge=0, le=20)
  stream: bool = False
  stream_options: _StreamOptions = _StreamOptions()
  continue_final_message: bool = False
  add_generation_prompt: bool | None = None


def parse_request(raw: Any) -> ChatRequest:
  """This validates a request's parsed JSON. It raises `ApiError` for the first fault.

  A field that is not implemented is refused, unless it cannot change the reply.
  """
  if not isinstance(raw, Mapping):
    raise ApiError("The request must be a JSON object.")
  read = {k: x for k, x in raw.items() if k not in _IGNORED and x != _NEUTRAL.get(k)}
  try:
    body = _Body.model_validate(read)
  except pydantic.ValidationError as error:
    raise _refusal(error.errors()[0]) from None
  if body.top_logprobs and not body.logprobs:
    raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
  *earlier, last = body.messages
  can_continue = earlier and last.role == "assistant" != earlier[-1].role and not last.tool_calls
  if body.continue_final_message and not can_continue:
    raise ApiError("continue_final_message needs a prompt and then one reply without calls.")
  if body.add_generation_prompt is body.continue_final_message:
    raise ApiError("add_generation_prompt must be the opposite of continue_final_message.")
  is_greedy = body.temperature is not None and body.temperature < _LEAST_TEMPERATURE
  return ChatRequest(
    messages=_messages(body.messages),
    tools=_chosen_tools(body),
    parallel_tool_calls=body.parallel_tool_calls,
    stop=tuple(map(well_formed, body.stop)),
    max_tokens=body.max_completion_tokens or body.max_tokens,
    temperature=0.0 if is_greedy else body.temperature,
    top_p=None if body.top_p is None else max(body.top_p, 1e-9),  # The best token always stays.
    top_k=body.top_k and max(body.top_k, 0),  # Other servers turn it off with -1.
    seed=body.seed,
    n=body.n,
    logprobs=body.logprobs,
    top_logprobs=body.top_logprobs,
    stream=body.stream,
    include_usage=body.stream_options.include_usage,
    continue_final_message=body.continue_final_message,
    model=str(raw.get("model") or ""),
  )


def _refusal(fault: Mapping[str, Any]) -> ApiError:
  """This turns one of pydantic's errors into one that names the field as the client wrote it."""
  steps = fault["loc"][:1] if fault["loc"][:1] == ("tool_choice",) else fault["loc"]
  path = "".join(f"[{x}]" if isinstance(x, int) else f".{x:.80}" for x in steps)[1:]
  if fault["type"] == "extra_forbidden":
    return ApiError(f"{path} is not supported. Leave it out.", 400, "unsupported_parameter", path)
  reason = "Input should be a dict" if fault["type"] == "model_type" else fault["msg"]
  return ApiError(f"{path}: {reason.removeprefix('Value error, ')}.", param=path)


def _chosen_tools(body: _Body) -> tuple[Schema, ...]:
  tools, choice = [dict(tool.function) for tool in body.tools], body.tool_choice
  if len({tool["name"] for tool in tools}) < len(tools):
    raise ApiError("Two tools have the same name. Rename one.", param="tools")
  if isinstance(choice, _Tool):
    tools = [tool for tool in tools if tool["name"] == choice.function.name]
  if not tools and choice not in ("auto", "none"):
    raise ApiError("tool_choice asks for a tool that is not in tools.", param="tool_choice")
  return () if choice == "none" else tuple(tools)


def _messages(raw: Sequence[_Message]) -> tuple[Message, ...]:
  """This converts the messages. Templates match results with calls by order, so it sorts them."""
  ordered, room = list[_Message](), MAX_PIXELS
  if sum(len(message.content.files) for message in raw) > MAX_IMAGES:
    raise ApiError(f"A request may have {MAX_IMAGES} images.", param="messages")

  def decoded(file: bytes) -> Image:
    nonlocal room
    try:
      image = Image.decode(file)
    except ValueError as error:
      raise ApiError(f"messages: {error}.", param="messages") from None
    if (room := room - image.height * image.width) < 0:
      raise ApiError(f"A request's images may have {MAX_PIXELS:,} pixels in all.", param="messages")
    return image

  for is_result, run in itertools.groupby(raw, lambda message: message.role == "tool"):
    calls = ordered[-1].tool_calls if ordered and is_result else []
    places = {call.id: n for n, call in enumerate(calls)}
    ordered += sorted(run, key=lambda message: places.get(message.tool_call_id, len(calls)))
  return tuple(
    Message(
      "system" if each.role == "developer" else each.role,
      each.content.text,
      tuple({**dict(call.function), "id": call.id} for call in each.tool_calls),
      each.reasoning_content or each.reasoning,
      images=[decoded(file) for file in each.content.files],
    )
    for each in ordered
  )
