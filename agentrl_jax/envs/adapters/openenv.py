"""This module adapts an environment that runs on an OpenEnv server."""

import contextlib
import dataclasses
import json
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError, ToolUnavailableError
from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.settings import NUMBER, OPTIONS, WORDS, setting
from agentrl_jax.envs.adapters.openenv_client import RefusedActionError, Servers, Session
from agentrl_jax.envs.protocol import Environment, Prompt, chat_prompt, reply_of, without_thoughts
from agentrl_jax.text import nesting
from agentrl_jax.tools import http

_KEY = "env.openenv.url"
_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")  # These servers offer tools.
_HOW_TO_CALL = 'Call one tool in each reply, as {"tool_name": NAME, "arguments": {...}}. Tools:'
_FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class State:
  """This state holds an episode's connection, and its total reward so far."""

  session: Session
  total: float = 0.0


@dataclasses.dataclass
class OpenEnv(Environment[State]):
  """This environment sends the policy's replies as actions to an OpenEnv server.

  A reply is a JSON object with the action's fields, or else the value of its one required field.
  """

  url: str = http.URL.field(meaning="An OpenEnv server's address. Commas separate several copies.")
  reset_options: Mapping[str, Any] = setting({}, OPTIONS, "Arguments for `reset`, besides `seed`.")
  eval_options: Mapping[str, Any] = setting(
    {}, OPTIONS, "Changes to those for held-out tasks, such as another `split`."
  )
  shown: Sequence[str] = setting([], WORDS, "The observation's fields to show. Unset: all of them.")
  winning_return: float = setting(1.0, NUMBER, "The return that counts as success.")
  seconds: float = http.TIMEOUT.field()
  instructions: bool = True

  def __post_init__(self) -> None:
    plugins.optional("websockets", "openenv")
    urls = [url.strip().rstrip("/") for url in self.url.split(",")]
    try:
      schemas = [http.Server(_KEY, url, self.seconds).get("/schema", _schemas) for url in urls]
    except ToolUnavailableError as error:
      raise InputError(f"{_KEY}: {error}") from None
    if any(each != schemas[0] for each in schemas):
      raise InputError(f"{_KEY} lists servers of different environments. List copies of one.")
    (self._schema, fields), self._servers = schemas[0], Servers(urls, self.seconds)
    self._has_tools = self._schema.get("title") in _MCP_ACTIONS
    if (unknown := [name for name in self.shown if name not in fields]) and not self._has_tools:
      raise InputError(f"env.openenv.shown: no field {unknown[0]!r} among {', '.join(fields)}.")
    required = self._schema.get("required", [])
    self._field = required[0] if len(required) == 1 and not self._has_tools else ""

  def reset(self, task: Task) -> tuple[State, Prompt]:
    changes = self.eval_options if task.data.get("split") == "eval" else {}

    def begin(session: Session) -> Prompt:
      rules = self._rules(session) if self.instructions else None
      result = session.ask("reset", {"seed": task.seed, **self.reset_options, **changes})
      return chat_prompt(self._text(result["observation"]) or "Begin.", rules)

    session, prompt = self._servers.open(begin)
    return State(session), prompt

  def step(self, state: State, action: str, rng: random.Random) -> tuple[State, Feedback]:
    try:
      result = state.session.ask("step", self._action(without_thoughts(action)))
    except RefusedActionError as error:
      return state, Feedback(f"Invalid action. {error}", valid=False)
    reward, done = float(result.get("reward") or 0), bool(result.get("done"))
    state = State(state.session, state.total + reward)
    won = state.total >= self.winning_return - 1e-9  # Ten rewards of 0.1 fall just short of 1.
    return state, Feedback(self._text(result["observation"]), reward, done, done and won)

  def close(self, state: State) -> None:
    self._servers.close(state.session)

  def _rules(self, session: Session) -> str:
    if self._has_tools:
      tools = session.ask("step", {"type": "list_tools"})["observation"]["tools"]
      return "\n".join([_HOW_TO_CALL, *map(_json, tools)])
    if self._field and self._schema["properties"].keys() == {self._field} and self._takes_text:
      meaning = self._schema["properties"][self._field].get("description", "")
      return f"Reply with only your {self._field}. {meaning}".strip()
    return f"Reply with only a JSON object that has this schema: {_json(self._schema)}"

  @property
  def _takes_text(self) -> bool:
    field = self._schema["properties"][self._field]
    return field.get("type") == "string" and "enum" not in field

  def _action(self, reply: str) -> dict[str, Any]:
    value: Any = (text := reply_of(reply))
    for candidate in (text, *_FENCE.findall(reply)[-1:], reply):
      with contextlib.suppress(ValueError):
        value = nesting.loads(candidate)
    if isinstance(value, dict) and (not self._field or self._field in value):
      return {**value, "type": "call_tool"} if self._has_tools else value
    if not self._field:
      raise RefusedActionError("Reply with a JSON object.")
    return {self._field: reply.strip() if self._takes_text else value}

  def _text(self, observation: Mapping[str, Any]) -> str:
    """This writes a lone field as its value, and several as lines of their names and values."""
    names = self.shown or [name for name in observation if name != "metadata"]
    values = {name: x for name in names if (x := observation.get(name)) not in (None, "")}
    texts = {name: x if isinstance(x, str) else _json(x) for name, x in values.items()}
    return "\n".join(f"{name}: {text}" if len(names) > 1 else text for name, text in texts.items())


def _json(value: Any) -> str:
  return json.dumps(value, ensure_ascii=False)


def _schemas(reply: Any) -> tuple[dict[str, Any], list[str]]:
  """This returns the action's schema without its `metadata`, and the observations' fields."""
  action, fields = reply["action"], reply["observation"]["properties"]
  action["properties"].pop("metadata", None)
  return action, list(fields | reply.get("reset_observation", {}).get("properties", {}))
