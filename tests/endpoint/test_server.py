"""The HTTP server routes by key, streams, and survives bad clients, with stub backends."""

import concurrent.futures
import http.client
import json
import queue
import types
import urllib.parse

import pytest

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Message
from agentrl_jax.endpoint import ApiError, Completion, Reply, Server, too_long

pytest.importorskip("aiohttp", reason="needs the serve extra")

HELLO = [{"role": "user", "content": "Hi"}]
BODY = json.dumps({"messages": HELLO})
CALL = {"name": "add", "arguments": {"a": "é"}, "id": "abcdefghi"}
WHOLE = Completion((Reply(Message("assistant", "So.", (CALL,), "Hm."), "tool_calls", "", 5),), 7)


@pytest.fixture
def server():
  with Server() as server:
    yield server


def client_of(server, key, **options):
  openai = pytest.importorskip("openai", reason="needs the agents extra")
  return openai.OpenAI(base_url=server.url, api_key=key, timeout=60, **options)


def backend(submit=lambda call: call.finish(WHOLE), name="stub"):
  return types.SimpleNamespace(name=name, submit=submit)


def post(server, key, body=BODY, path="/v1/chat/completions", **headers):
  """This sends a request, and returns its connection."""
  connection = http.client.HTTPConnection(urllib.parse.urlsplit(server.url).netloc, timeout=60)
  connection.request("POST", path, body, {"Authorization": f"Bearer {key}", **headers})
  return connection


def answer(connection):
  response = connection.getresponse()
  return response.status, json.load(response)


def test_openais_client_reads_a_whole_reply_and_the_same_one_as_a_stream(server):
  client = client_of(server, server.add(backend()))
  assert [model.id for model in client.models.list()] == ["stub"]
  whole = client.chat.completions.create(model="any", messages=HELLO)
  options = {"include_usage": True}
  with client.chat.completions.stream(
    model="any", messages=HELLO, stream_options=options
  ) as stream:
    streamed = stream.get_final_completion()
  for reply in (whole, streamed):
    [choice] = reply.choices
    said, [call] = choice.message, choice.message.tool_calls
    assert (said.content, said.reasoning_content, choice.finish_reason) == (
      "So.",
      "Hm.",
      "tool_calls",
    )
    assert (call.id, call.function.name, call.function.arguments) == (
      CALL["id"],
      "add",
      '{"a": "é"}',
    )
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("stub", 7, 12)


def test_a_key_reaches_only_its_own_backend_and_only_until_it_is_revoked(server):
  calls = queue.Queue()
  first, second = server.add(backend(name="first")), server.add(backend(calls.put))
  assert answer(post(server, first))[1]["model"] == "first"
  waiting = post(server, second)
  call = calls.get(timeout=60)
  server.revoke(second)
  call.finish(WHOLE)  # It comes too late, and is dropped.
  for connection in (waiting, post(server, second), post(server, ""), post(server, "é")):
    status, body = answer(connection)
    assert (status, body["error"]["code"]) == (401, "invalid_api_key")
  assert answer(post(server, first))[0] == 200


def test_only_a_full_queue_is_retried_and_the_backend_sees_the_count(server):
  errors, retries = [ApiError("Full.", 429), ZeroDivisionError("secret"), too_long(9, 8)], []

  def submit(call):
    retries.append(call.retry)
    raise errors.pop(0)

  client = client_of(server, server.add(backend(submit)))
  with pytest.raises(Exception, match="failed with ZeroDivisionError") as failed:
    client.chat.completions.create(model="any", messages=HELLO)
  with pytest.raises(Exception, match="maximum context length is 8") as refused:
    client.chat.completions.create(model="any", messages=HELLO, stream=True)
  assert retries == [0, 1, 0] and "secret" not in str(failed.value)
  assert (failed.value.status_code, refused.value.code) == (500, "context_length_exceeded")


@pytest.mark.parametrize("stream", [False, True])
def test_a_backend_learns_that_its_client_has_left(server, stream):
  calls = queue.Queue()
  body = json.dumps({"messages": HELLO, "stream": stream})
  connection, call = post(server, server.add(backend(calls.put)), body), calls.get(timeout=60)
  if stream:
    call.on_progress([Reply(Message("assistant", "So"))])
    with connection.getresponse() as response:
      assert response.readline().startswith(b"data: ")
  connection.close()
  with pytest.raises(concurrent.futures.CancelledError):
    call.future.result(timeout=60)


def test_a_stream_sends_each_piece_once_and_ends_with_a_late_error(server):
  calls = queue.Queue()

  def submit(call):
    calls.put(call)
    call.on_progress([Reply(Message("assistant", "So"))])

  client = client_of(server, server.add(backend(submit)))
  chunks = iter(client.chat.completions.create(model="any", messages=HELLO, stream=True))
  assert [next(chunks).choices[0].delta.content for _ in range(2)] == ["", "So"]
  (call := calls.get()).on_progress([Reply(Message("assistant", "So far"))])
  assert next(chunks).choices[0].delta.content == " far"
  call.fail(InputError("It broke."))
  with pytest.raises(Exception, match="It broke"):
    next(chunks)


def test_bad_requests_get_errors_in_openais_form_and_the_server_goes_on(server, caplog):
  key = server.add(backend())
  for status, body, path in [
    (400, b"", "/v1/chat/completions"),
    (400, b"\xff", "/v1/chat/completions"),
    (400, "[]", "/v1/chat/completions"),
    (400, "[" * 100_000, "/v1/chat/completions"),
    (400, BODY[:-1] + ', "temperature": NaN}', "/v1/chat/completions"),
    (400, BODY[:-1] + ', "\\ud800": 1}', "/v1/chat/completions"),
    (413, BODY + " " * (4 << 20), "/v1/chat/completions"),
    (404, BODY, "/v1/responses"),
    (405, BODY, "/v1/models"),
  ]:
    got, reply = answer(post(server, key, body, path))
    assert (got, [*reply["error"]]) == (status, ["message", "type", "param", "code"])
  assert answer(post(server, key))[0] == 200 and not caplog.records


def test_a_server_without_a_key_refuses_web_pages(server):
  server.add(backend(), key="")
  assert answer(post(server, "anything"))[0] == 200
  assert answer(post(server, "", Origin="https://example.com"))[0] == 403
  assert answer(post(server, "", Host="example.com:8000"))[0] == 403
  assert answer(post(server, server.add(backend()), Host="example.com"))[0] == 200


def test_closing_fails_the_open_calls_and_frees_the_port():
  calls = queue.Queue()
  with Server() as server:
    port = urllib.parse.urlsplit(server.url).port
    with pytest.raises(InputError, match="Cannot listen"):
      Server(port=port)
    waiting = post(server, server.add(backend(calls.put)))
    calls.get(timeout=60)
  assert answer(waiting)[0] == 503
  Server(port=port).close()
