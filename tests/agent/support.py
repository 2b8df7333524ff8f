"""This module runs agents against the scripted engine, over HTTP on loopback."""

import contextlib
import dataclasses
import json

import pytest
import urllib3

from agentrl_jax.core.records import Task
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.envs.agent import Agent
from agentrl_jax.envs.wrappers import TimeLimited
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from tests.scripted import ScriptedEngine

pytest.importorskip("aiohttp", reason="needs the serve extra")

BUDGETS = Budgets(max_turns=8, max_tokens=900, max_turn_tokens=100, max_observation_tokens=16)
SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]


class RefusedError(Exception):
  pass


def post(url, key, messages, headers=(), timeout=60, **fields):
  """This is a client without the habits of a library. It returns the whole response."""
  headers = {"Authorization": f"Bearer {key}", **dict(headers)}
  with urllib3.PoolManager(retries=False, timeout=timeout) as pool:
    body = {"messages": messages, **fields}
    response = pool.request("POST", f"{url}/chat/completions", json=body, headers=headers)
  if response.status != 200:
    raise RefusedError(response.status, response.json()["error"]["code"])
  return response.json()


def ask(url, key, messages, **options):
  return post(url, key, messages, **options)["choices"][0]["message"]


@contextlib.contextmanager
def leaving(url, key, messages):
  """This sends a request, and on exit leaves without the answer."""
  connection = urllib3.connection.HTTPConnection(*url.split("/")[2].split(":"))
  body, headers = json.dumps({"messages": messages}), {"Authorization": f"Bearer {key}"}
  connection.request("POST", "/v1/chat/completions", body, headers)
  yield
  connection.close()
  urllib3.request("GET", f"{url}/models", headers=headers)  # The server has seen it leave.


def user(text):
  return {"role": "user", "content": text}


def result(call, value):
  return {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(value)}


def letters(chat):
  """This script's replies are random, and not the tokens that their text would be encoded as."""
  a, b = chat.encode("a") + chat.encode("b")
  assert chat.encode("ab") != [a, b]
  rest = [token for letter in "cdfgjkmpq" for token in chat.encode(letter)]
  return lambda context, rng: [a, b, *rng.choices(rest, k=6), chat.end_token]


def saying(chat, *texts):
  """This script gives each text at one depth of a conversation, and then repeats the last."""

  def script(context, rng):
    text = texts[min(len(context.path()) // 2, len(texts) - 1)]
    return chat.encode(text) + [chat.end_token] * (not text.endswith("</add>"))

  return script


def roll(chat, run=None, script=None, *, data=({},), size=1, engine=None, budgets=(), **options):
  """This returns the episodes of an agent on a task for each of `data`."""
  tasks = [Task(str(index), index, row) for index, row in enumerate(data)]
  seconds = options.pop("seconds", 60)
  env = options.pop("env", None) or Agent({"train": tasks, "eval": tasks}, run, **options)
  spec = EpisodeSpec(TimeLimited(env, seconds), chat, dataclasses.replace(BUDGETS, **dict(budgets)))
  engine = engine or ScriptedEngine(script or letters(chat), capacity=64)
  groups = RolloutWorker(spec).roll_out(engine, {(t.id,): t for t in tasks}, size, Sampling())
  return [episode for group in groups for episode in group.episodes]


def parents(episode):
  """This gives the index of the turn that each turn's context continues, or None."""
  actions = [turn.action for turn in episode.turns]
  before = [action.parent.parent for action in actions]
  return [actions.index(each) if each else None for each in before]
