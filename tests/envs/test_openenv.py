"""Against OpenEnv's own server on loopback. OPENENV_PYTHON names a Python that has `openenv`."""

import contextlib
import os
import random
import socket
import subprocess
from pathlib import Path

import pytest

import agentrl_jax
from agentrl_jax import InputError
from agentrl_jax.analysis.metrics import episodes_of
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.envs import OpenEnv, Task, check_environment
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from agentrl_jax.tools import ToolUnavailableError
from tests import support
from tests.scripted import ScriptedEngine


@pytest.fixture(scope="module")
def url():
  pytest.importorskip("websockets", reason="needs the openenv extra")
  if not (python := os.environ.get("OPENENV_PYTHON")):
    pytest.skip("needs OpenEnv's server: set OPENENV_PYTHON to a Python that has it")
  command = [python, "-I", Path(__file__).with_name("openenv_server.py")]
  with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
    try:
      yield f"http://127.0.0.1:{int(server.stdout.readline())}"
    finally:
      server.terminate()


def played(env, task, *actions):
  state, seen = support.played(env, task, *actions)
  env.close(state)
  return seen


def prompt_of(env, task):
  state, prompt = env.reset(task)
  env.close(state)
  return [message.content for message in prompt]


def test_it_conforms_and_reads_an_action_in_each_form(url):
  env = OpenEnv(f"{url}/guess", shown=["hint"])
  check_environment(env, 6, 8)
  secret = random.Random(4).randrange(10)
  actions = "-5", '```json\n{"number": 50}\n```', "five", '{"number": 1, "x": 2}'
  seen = played(env, Task("", 4), *actions, f"<think>7</think><answer>{secret}</answer>")
  assert [f.observation for f in seen if f.valid] == ["higher", "lower", "right"]
  assert "number: Input should be a valid integer" in seen[2].observation
  assert "x: Extra inputs" in seen[3].observation
  assert [(f.reward, f.done, f.success) for f in seen] == [(0, 0, 0)] * 4 + [(1, 1, 1)]
  rules, first = prompt_of(env, Task(""))
  assert '"number"' in rules and "metadata" not in rules and first == "Guess, in train."


def test_held_out_tasks_get_their_own_options(url):
  env = OpenEnv(f"{url}/guess", {"split": "dev"}, {"split": "test"}, instructions=False)
  assert [prompt_of(env, env.tasks(split)[0]) for split in ("train", "eval")] == [
    [f"hint: Guess, in dev.\nsecret: {random.Random(0).randrange(10)}"],
    [f"hint: Guess, in test.\nsecret: {random.Random(1).randrange(10) + 10}"],
  ]


def test_text_is_sent_as_it_is_and_success_is_the_whole_return(url):
  env = OpenEnv(f"{url}/echo")
  assert prompt_of(env, Task("")) == ["Reply with only your message.", "Speak."]
  texts = ["42", '{"a": 1}', "x = 1\n#### 2", "[" * 5000]
  seen = played(env, Task(""), *texts, '{"message": "hi"}', r'{"message": "\ud800"}', *"abcd")
  assert [f.observation for f in seen] == [*texts, "hi", "?", *"abcd"]
  assert [f.success for f in seen] == [False] * 9 + [True]


def test_a_server_of_tools_lists_them_and_takes_calls(url):
  env = OpenEnv(f"{url}/tools")
  assert "Adds two numbers." in prompt_of(env, Task(""))[0]
  call = '{"tool_name": "add", "arguments": {"a": 20, "b": 22}}'
  right, text, nameless = played(env, Task(""), call, "add", "{}")
  assert "42" in right.observation and right.valid and not text.valid and not nameless.valid


@pytest.mark.parametrize("workers", [0, 4])
def test_episodes_spread_over_copies_and_too_many_name_the_setting(workers, url, chatml):
  def roll_out(slots):
    engine = ScriptedEngine(lambda *_: chatml.encode("3"), capacity=slots)
    worker = RolloutWorker(EpisodeSpec(env, chatml, Budgets(2, 900, 9, 99)), workers)
    tasks = {(n,): task for n, task in enumerate(env.tasks("train")[:3])}
    return episodes_of(worker.roll_out(engine, tasks, 4, Sampling()))

  env = OpenEnv(f"{url}/guess, {url}/copy/")
  with pytest.raises(InputError, match=r"Set rollout\.slots=4"):
    roll_out(5)
  episodes = roll_out(4)  # The stopped rollout has freed its places.
  assert [e.error for e in episodes] == [""] * 12 and all(e.turns for e in episodes)


def test_failures_are_told_apart(url):
  env, other = OpenEnv(f"{url}/slow", seconds=0.4), OpenEnv(f"{url}/slow")
  state, _ = env.reset(Task(""))
  with contextlib.ExitStack() as stack:
    stack.callback(env.close, state)
    with pytest.raises(ToolUnavailableError, match="other clients"):
      other.reset(Task(""))
    with pytest.raises(RuntimeError, match="raised in step: no negative") as raised:
      env.step(state, "-1", None)
    assert not isinstance(raised.value, ToolUnavailableError)
    with pytest.raises(ToolUnavailableError, match="TimeoutError"):
      env.step(state, "-2", None)


def test_bad_settings_are_refused_at_once(url):
  with socket.socket() as unused:
    unused.bind(("127.0.0.1", 0))
    for settings, message in [
      ({"url": ""}, "must be the server's"),
      ({"url": f"http://127.0.0.1:{unused.getsockname()[1]}"}, "that the server is running"),
      ({"url": f"{url}/guess,{url}/echo"}, "different environments"),
      ({"url": f"{url}/guess", "shown": ["hnit"]}, "no field 'hnit'"),
    ]:
      with pytest.raises(InputError, match=message):
        OpenEnv(**settings)


@pytest.mark.slow
def test_the_config_runs(url, smollm, tmp_path):
  config = agentrl_jax.load_config("openenv")
  config.steps, config.eval.tasks, config.rollout.tasks, config.rollout.group_size = 1, 2, 1, 2
  config.rollout.max_turns, config.rollout.max_turn_tokens, config.rollout.max_tokens = 2, 8, 128
  config.env.openenv.url = f"{url}/echo"
  assert agentrl_jax.train(config, tmp_path)["eval_failed_episodes"] == 0
