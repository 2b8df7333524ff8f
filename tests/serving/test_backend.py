"""The backend batches, streams, drops and recovers calls, with a scripted engine."""

import concurrent.futures
import json
import time
from unittest import mock

import pytest

from agentrl_jax.core.sampling import Sampling
from agentrl_jax.endpoint import ApiError, Call, Renderer, Server, parse_request
from agentrl_jax.serving import backend as backends
from agentrl_jax.serving.backend import EngineBackend
from agentrl_jax.serving.policy import ChatPolicy
from tests.scripted import ScriptedEngine
from tests.text.test_thinking import TOOLS

CALL = '<tool_call>{"name": "echo", "arguments": {"text": "é"}}</tool_call>'


def parrot(chat, capacity=4, **settings):
  """Its policy repeats the last message, with a random digit for each #."""

  def script(context, rng):
    text = chat.decode(context.tokens).rpartition("user\n")[2].removesuffix("\nassistant\n")
    return [*chat.encode(text.replace("#", str(rng.randrange(10)))), chat.end_token]

  engine = ScriptedEngine(script, capacity)
  return EngineBackend("parrot", engine, Renderer(chat, "hermes"), 1000, **settings)


def user(text):
  return [{"role": "user", "content": text}]


def call_of(text, **fields):
  return Call(parse_request({"messages": user(text), **fields}))


def submitted(backend, *calls):
  for call in calls:
    backend.submit(call)
  return calls


def contents(call):
  return [reply.message.content for reply in call.future.result(0).replies]


def drain(backend):
  for _ in range(200):
    backend.step()
  assert backend.engine.pages_in_use == 0


def test_calls_share_the_batch_and_the_rest_wait_their_turn(chatml):
  backend = parrot(chatml)
  calls = submitted(backend, *(call_of(f"{n}" * 16, n=2) for n in range(5)))
  drain(backend)
  assert list(map(contents, calls)) == [[f"{n}" * 16] * 2 for n in range(5)]
  assert backend.engine.decoding_steps == 3 * 17  # Ten replies take three batches of four.


def test_a_seed_repeats_the_choices_and_they_differ_from_each_other(chatml):
  backend = parrot(chatml)
  calls = submitted(backend, *(call_of("#", n=20, seed=seed) for seed in (-1, -1, 2, None, None)))
  drain(backend)
  first, again, *others = map(contents, calls)
  assert first == again and len(set(first)) > 1 and len({*map(tuple, [first, *others])}) == 4


def test_a_requests_settings_replace_the_runs_and_its_limit_is_cut_to_the_room(chatml):
  backend = parrot(chatml, sampling=Sampling(0.5, 7, 0.9), reply_tokens=3)
  short = backend.complete(call_of("12345"))
  backend.complete(call_of("12345", temperature=0, top_k=-1, max_tokens=10**9, stop="x"))
  [reply], (first, second) = short.replies, backend.engine.requests
  assert (reply.message.content, reply.finish_reason, reply.tokens) == ("123", "length", 3)
  assert (first.sampling, second.sampling) == (Sampling(0.5, 7, 0.9), Sampling(0, 0, 0.9))
  assert (second.budget, second.stop.strings) == (1000 - short.prompt_tokens, ("x",))


def test_a_long_prompt_and_a_full_queue_are_refused(chatml, monkeypatch):
  monkeypatch.setattr(backends, "MAX_WAITING", 5)
  backend = parrot(chatml)
  for length in (990, 10**6):
    with pytest.raises(ApiError, match="maximum context length is 1000"):
      backend.submit(call_of("1" * length))
  submitted(backend, call_of("1", n=4))
  with pytest.raises(ApiError) as caught:
    backend.submit(call_of("1", n=2))
  assert caught.value.status == 429


def test_a_client_that_leaves_frees_its_place_whether_it_runs_or_waits(chatml):
  backend = parrot(chatml, capacity=1)
  running, waiting, last = submitted(backend, call_of("1" * 99), call_of("2" * 99), call_of("3"))
  backend.step()
  running.future.cancel(), waiting.future.cancel()
  backend.step()
  assert contents(last) == ["3"] and backend.engine.pages_in_use == 0
  assert len(backend.engine.requests) == 2


def test_an_engine_error_fails_only_the_request_that_causes_it(chatml):
  backend, shown = parrot(chatml), []
  engine, step = backend.engine, backend.engine.step

  def failing(**options):
    if any(request.budget == 13 for request, _ in engine.pending.values()):
      raise FloatingPointError
    step(**options)

  stream, plain = call_of("0123456789" * 3, stream=True), call_of("1" * 30)
  stream.on_progress = lambda replies: shown.append(replies[0].tokens)
  submitted(backend, stream, plain)
  backend.step()
  bad, later = submitted(backend, call_of("2", max_tokens=13), call_of("3"))
  with mock.patch.object(engine, "step", failing):
    drain(backend)
  assert isinstance(bad.future.exception(0), FloatingPointError)
  assert [*map(contents, (stream, plain, later))] == [["0123456789" * 3], ["1" * 30], ["3"]]
  assert shown == [8, 16, 24, 31]  # The stream went on from where it was.


def test_a_policy_survives_an_interrupt_and_takes_its_own_messages_back(chatml):
  policy = ChatPolicy(backend := parrot(chatml))
  interrupted = mock.patch.object(backend.engine, "step", side_effect=KeyboardInterrupt)
  with interrupted, pytest.raises(KeyboardInterrupt):
    policy.chat(user("lost"))
  said = policy.chat(user(CALL), TOOLS)
  [call] = said.tool_calls
  assert (call["name"], call["arguments"], len(backend.engine.requests)) == (
    "echo",
    {"text": "é"},
    2,
  )
  result = {"role": "tool", "tool_call_id": call["id"], "content": "é!"}
  assert (
    policy.chat([*user("?"), said, result], TOOLS).content
    == "<tool_response>\né!\n</tool_response>"
  )
  assert '"arguments": {"text": "é"}' in chatml.decode(backend.engine.requests[-1].context.tokens)


def test_threads_share_a_policy(chatml):
  policy, texts = ChatPolicy(parrot(chatml)), [f"{n} " * n for n in range(1, 40)]
  with concurrent.futures.ThreadPoolExecutor(16) as pool:
    assert [said.content for said in pool.map(policy.chat, map(user, texts))] == texts


def test_openais_client_streams_whole_characters_and_calls_and_no_stop_string(chatml):
  openai = pytest.importorskip("openai", reason="needs the agents extra")
  pytest.importorskip("aiohttp", reason="needs the serve extra")
  backend, text = parrot(chatml), "😀é" * 9

  def ask(client):
    options = {"model": "x", "tools": TOOLS, "stop": "THE END", "n": 2, "stream": True}
    asked = (f"<think>{text}</think>{text}\n{CALL}", f"{text}THE END")
    return [list(client.chat.completions.create(messages=user(x), **options)) for x in asked]

  with Server() as server, concurrent.futures.ThreadPoolExecutor() as pool:
    client = openai.OpenAI(base_url=server.url, api_key=server.add(backend), timeout=60)
    streams = pool.submit(ask, client)
    while not streams.done():
      backend.step(timeout=0.01)
      time.sleep(0.01)  # A stream skips the states that it had no time to send.
  for chunks, ending in zip(streams.result(), ("tool_calls", "stop"), strict=True):
    for index in range(2):
      choices = [each for chunk in chunks for each in chunk.choices if each.index == index]
      assert "".join(each.delta.content or "" for each in choices) == text
      assert [each.finish_reason for each in choices if each.finish_reason] == [ending]
      calls = [call.function for each in choices for call in each.delta.tool_calls or ()]
      assert [json.loads(call.arguments) for call in calls] == [{"text": "é"}] * (ending != "stop")
