"""A request is read as the common clients write it, and any other is refused by its field."""

import pytest

from agentrl_jax.core.records import Message
from agentrl_jax.endpoint import ApiError, ChatRequest, parse_request

USER = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": name, "strict": True}} for name in "fg"]


def parsed(**fields):
  return parse_request({"messages": [USER], **fields})


def called(arguments, identity="1"):
  return {"id": identity, "type": "function", "function": {"name": "f", "arguments": arguments}}


def test_fields_without_an_effect_are_accepted():
  neutral = {
    "frequency_penalty": 0.0,
    "response_format": {"type": "text"},
    "reasoning_effort": None,
  }
  request = parsed(model="gpt-4o", user="u", store=False, tools=None, **neutral)
  assert request == ChatRequest((Message("user", "Hi"),))


def test_messages_are_read_with_their_parts_calls_and_results_in_order():
  calls = [called('{"x": null}', "a"), called("", "b")]
  system, said, *results = parsed(
    messages=[
      {"role": "developer", "content": [{"type": "text", "text": x} for x in "ab"]},
      {"role": "assistant", "content": None, "tool_calls": calls, "reasoning": "R", "audio": None},
      *({"role": "tool", "tool_call_id": x, "content": x, "name": "f"} for x in "ba"),
    ]
  ).messages
  assert (system, said.reasoning) == (Message("system", "ab"), "R")
  assert [each["arguments"] for each in said.tool_calls] == [{"x": None}, {}]
  assert results == [Message("tool", "a"), Message("tool", "b")]


def test_tool_choice_selects_the_tools_that_are_offered():
  for choice, names in [("auto", "fg"), ("required", "fg"), ("none", ""), (TOOLS[1], "g")]:
    assert [each["name"] for each in parsed(tools=TOOLS, tool_choice=choice).tools] == [*names]


def test_extreme_sampling_settings_keep_their_meaning():
  request = parsed(temperature=1e-40, top_p=0, top_k=-1, max_tokens=9, max_completion_tokens=3)
  assert (request.temperature, request.top_k, request.max_tokens) == (0, 0, 3)
  assert 1e-30 < request.top_p < 1e-6


@pytest.mark.parametrize(
  ("fields", "param"),
  [
    ({"messages": []}, "messages"),
    ({"messages": ["Hi"]}, "messages[0]"),
    ({"messages": [{"role": "user", "contnet": "Hi"}]}, "messages[0]"),
    ({"messages": [USER, {"role": "robot", "content": ""}]}, "messages[1].role"),
    ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages[0].content"),
    (
      {"messages": [{"role": "assistant", "tool_calls": [called("{")]}]},
      "messages[0].tool_calls[0].function.arguments",
    ),
    (
      {"tools": [{"function": {"name": "f", "parameters": {"properties": {"x": 1}}}}]},
      "tools[0].function.parameters",
    ),
    ({"tools": TOOLS * 2}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": 5}, "tool_choice"),
    ({"frequency_penalty": 0.5}, "frequency_penalty"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
    ({"temprature": 1}, "temprature"),
    ({"temperature": "1"}, "temperature"),
    ({"n": 65}, "n"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"stop": ""}, "stop[0]"),
    ({"top_logprobs": 2}, "top_logprobs"),
  ],
)
def test_a_bad_or_unsupported_field_is_refused_by_name(fields, param):
  with pytest.raises(ApiError) as caught:
    parsed(**fields)
  assert (caught.value.status, caught.value.param) == (400, param)
