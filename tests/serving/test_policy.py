"""A saved policy replies as a plain forward pass does, from Python and from the command line."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import agentrl_jax
from agentrl_jax import cli
from agentrl_jax.endpoint import Call, parse_request
from agentrl_jax.serving.loading import load_backend
from agentrl_jax.text.terminal import printable
from tests import support
from tests.text import templates

RUN = Path(__file__).parents[1] / "fixtures/format_1/run"
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
  support.write_llama(folder := tmp_path_factory.mktemp("llama"), max_position_embeddings=128)
  return folder


def test_replies_and_their_log_probabilities_are_those_of_a_plain_forward_pass(llama):
  backend, params = load_backend(str(llama), slots=2), support.random_params(support.decoder())
  chat, asked = backend.renderer.chat, {"messages": HELLO, "max_tokens": 12, "temperature": 0}
  request = parse_request(asked | {"logprobs": True, "top_logprobs": 3})
  backend.submit(Call(parse_request(asked | {"temperature": 1.3, "top_p": 0.5})))  # It runs too.
  [reply], tokens = backend.complete(Call(request)).replies, backend.renderer.prompt(request)
  forward = jax.jit(support.plain_forward)
  for entry in reply.logprobs:
    logits = forward(params, np.pad(tokens, (0, 64 - len(tokens))))[0][len(tokens) - 1]
    expected = np.sort(jax.nn.log_softmax(logits))[::-1]
    np.testing.assert_allclose(
      [x.logprob for x in (entry, *entry.top)], expected[[0, 0, 1, 2]], 1e-4
    )
    tokens.append(int(logits.argmax()))
  assert (reply.tokens, reply.message.content) == (12, chat.decode(tokens[-12:]))
  assert (backend.max_tokens, backend.renderer.syntax) == (128, "hermes")
  assert backend.engine.pages_in_use == 0


def test_a_model_has_its_own_syntax_unless_another_is_asked_for(llama, tmp_path):
  shutil.copy(llama / "model.safetensors", tmp_path)
  templates.write_tokenizer(tmp_path, templates.FAMILIES["qwen3_coder"][0])
  assert load_backend(str(tmp_path)).renderer.syntax == "native qwen3_xml"
  assert load_backend(str(tmp_path), syntax="fenced").renderer.syntax == "fenced"
  for settings, message in [
    ({"syntax": "mistral"}, "cannot render syntax=mistral"),
    ({"syntax": "xml"}, "must be auto or one of tags"),
    ({"dtype": "int8"}, "float32 or bfloat16"),
    ({"context_tokens": 0}, "2 tokens or more"),
  ]:
    with pytest.raises(agentrl_jax.InputError, match=message):
      agentrl_jax.load_policy(tmp_path, **settings)


def test_a_run_is_served_in_the_form_in_which_it_was_trained(tmp_path):
  request = parse_request({"messages": HELLO, "tools": [{"function": {"name": "f"}}]})
  backend = load_backend(str(RUN))
  renderer, plain = backend.renderer, parse_request({"messages": HELLO})
  assert (renderer.syntax, backend.reply_tokens) == ("tags", 8)
  assert renderer.prompt(request) == renderer.prompt(plain)
  assert renderer.stop_strings(plain) == ("</search>", "</answer>")

  file = shutil.copytree(RUN, tmp_path / "run") / "config.json"  # A class can have its own form.
  own = {"call_format": {"syntax": "hermes", "instructions": True}}
  file.write_text(json.dumps(json.loads(file.read_text()) | own))
  renderer = load_backend(f"{file.parent}@0").renderer
  assert "<tool_call>" in renderer.chat.decode(renderer.prompt(request))


def test_another_interface_needs_a_key(monkeypatch, capsys):
  monkeypatch.delenv("AGENTRL_API_KEY", raising=False)
  monkeypatch.setattr("agentrl_jax.endpoint.Server", None)  # Nothing may listen.
  assert cli.main(["serve", str(RUN), "--host=0.0.0.0"]) == 2
  assert "needs a key" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.ci
def test_chat_keeps_the_conversation_and_drops_a_message_that_is_too_long(
  llama, monkeypatch, capsys
):
  def typed(prompt):
    if not lines:
      raise EOFError
    return lines.pop(0)

  lines, policy = ["Hi", "1" * 200, "Why?"], agentrl_jax.load_policy(llama)
  monkeypatch.setattr("builtins.input", typed)
  assert cli.main(["chat", str(llama), "--max-tokens=6"]) == 0
  first = policy.chat(HELLO, max_tokens=6)
  second = policy.chat([*HELLO, first, {"role": "user", "content": "Why?"}], max_tokens=6)
  printed = capsys.readouterr().out
  assert re.findall(r"agent \| (.*)", printed) == [printable(x.content) for x in (first, second)]
  assert "maximum context length is 128" in printed


@pytest.mark.slow
@pytest.mark.ci
def test_a_lora_run_replies_as_its_export_does_and_not_as_its_base(llama, tmp_path):
  overrides = f"model.source={llama} lora.rank=2 env.instructions=false cold_start.steps=8 steps=0"
  agentrl_jax.train(support.smoke(f"{overrides} rollout.max_tokens=512 eval.tasks=2"), tmp_path)
  assert cli.main(["export", str(tmp_path)]) == 0
  run, export, base = (
    agentrl_jax.load_policy(source, context_tokens=128).chat(HELLO, max_tokens=8)
    for source in (tmp_path, tmp_path / "export", llama)
  )
  assert run == export != base


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_openais_client_until_a_signal(llama, ending):
  openai = pytest.importorskip("openai", reason="needs the agents extra")
  pytest.importorskip("aiohttp", reason="needs the serve extra")
  program = "import sys; from agentrl_jax.cli import main; sys.exit(main())"
  variables = os.environ | {"AGENTRL_API_KEY": "key", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
  command = [sys.executable, "-c", program, "serve", str(llama), "--port=0"]
  pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
  with subprocess.Popen(command, env=variables, **pipes) as server:
    try:
      url = re.search(r"http://127\.0\.0\.1:\d+/v1", server.stdout.readline())[0]
      with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=url, api_key="wrong").models.list()
      create = openai.OpenAI(base_url=url, api_key="key").chat.completions.create
      asked = {"model": "any", "messages": HELLO, "max_tokens": 12, "temperature": 0}
      whole = agentrl_jax.load_policy(llama).chat(HELLO, max_tokens=12).content
      assert create(**asked).choices[0].message.content == whole
      stop = re.search(r"(?<=.)[!-~]", whole)[0]
      [choice] = create(**asked, stop=stop).choices
      assert (choice.message.content, choice.finish_reason) == (whole.partition(stop)[0], "stop")
      server.send_signal(ending)
      assert server.communicate(timeout=120) == ("", "\nStopping.\n") and server.returncode == 0
    finally:
      server.kill()
