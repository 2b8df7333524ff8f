"""This module runs verifiers' episodes against the endpoint. Importing it needs verifiers."""

import asyncio
import contextlib
import copy
import json
import os
import sys
import uuid
from http import HTTPStatus
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils import mcp

__all__ = ["ChatHarness"]  # verifiers looks here for a module's harness.

HARNESS = "agentrl_jax_chat"
sys.modules[HARNESS] = sys.modules[__name__]  # It finds a harness only by a name without dots.
_EPISODES_PER_SERVING = 256  # Its servers keep a client for each episode's key, until they stop.


class ChatHarness(vf.Harness[vf.HarnessConfig]):
  """This harness lets the model call the task's tools until it replies without a call.

  verifiers' own, `null`, downloads its requirements, and starts a process for each exchange.
  """

  APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
  EXECUTES_CODE = NEEDS_CONTAINER = False

  async def launch(
    self,
    ctx: Any,
    trace: Any,
    runtime: Any,
    endpoint: str,
    secret: str,
    mcp_urls: dict[str, str],
    data: Any,
  ) -> Any:
    """This plays an episode against verifiers' proxy at `endpoint`, until the model stops."""
    system, prompt = self.resolve_prompt(data)
    opening = [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else prompt or []
    messages = [{"role": "system", "content": system}] * bool(system)
    messages += map(message_to_wire, opening)
    seconds, headers = self.config.tool_timeout, {"Authorization": f"Bearer {secret}"}
    specs = {name: {"url": url, "timeout": seconds} for name, url in mcp_urls.items()}
    async with (
      contextlib.AsyncExitStack() as stack,
      aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session,
    ):
      tools, names, servers = await mcp.connect_mcp({"mcpServers": specs}, stack)
      body = {"model": ctx.model, "messages": messages} | ({"tools": tools} if tools else {})
      while True:
        async with session.post(f"{endpoint}/chat/completions", json=body) as response:
          if response.status == HTTPStatus.BAD_REQUEST:  # The run's limits are reached.
            break
          response.raise_for_status()
          messages.append(reply := (await response.json())["choices"][0]["message"])
        if not reply.get("tool_calls"):
          break
        for call in reply["tool_calls"]:
          name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
          result: Any = f"error: unknown tool {name!r}"
          if name in names:
            result = await mcp.call_mcp(servers, names, name, arguments)
          messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return vf.ProgramResult(exit_code=0, stdout="", stderr="")


class _Serving:
  """This holds an environment's proxy and tool servers, for episodes that overlap in time."""

  def __init__(self, env: Any) -> None:
    self.env, self.started, self.running = copy.copy(env), 0, 0
    self._stack = contextlib.AsyncExitStack()
    self.ready = asyncio.ensure_future(self._stack.enter_async_context(self.env.serving()))

  async def stop(self) -> None:
    """This stops the servers, once they have started or failed to."""
    await asyncio.wait([self.ready])
    await self._stack.aclose()


class Episodes:
  """This plays episodes on one event loop, and leaves no server running between batches of them."""

  def __init__(self, env: Any, role: str) -> None:
    self._env, self._role = env, role
    self._serving: _Serving | None = None

  async def play(self, task: Any, base_url: str, api_key: str) -> dict[str, float]:
    """This runs an episode with the policy at `base_url`, and returns its weighted rewards."""
    serving = self._serving
    if not serving or not serving.running or serving.started == _EPISODES_PER_SERVING:
      serving = self._serving = _Serving(self._env)
    serving.started, serving.running = serving.started + 1, serving.running + 1
    # A client reads its key only from a variable. With API_KEY in its name, no tool inherits it.
    os.environ[variable := f"AGENTRL_API_KEY_{uuid.uuid4().hex}"] = api_key
    try:
      await asyncio.shield(serving.ready)
      client = vf.EvalClientConfig(base_url=base_url, api_key_var=variable)
      episode = await serving.env.run_episode(task, vf.ModelContext("policy", client))
    finally:
      del os.environ[variable]
      serving.running -= 1
      if not serving.running:
        await asyncio.shield(serving.stop())
    return self._rewards(episode)

  def _rewards(self, episode: Any) -> dict[str, float]:
    if not self._env.complete(episode):
      errors = [each.last_error for each in (*episode.traces, episode) if each.last_error]
      raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
    if len(traces := episode.by_agent.get(self._role, [])) != 1:
      raise RuntimeError(f"the role {self._role} must play once, and played {len(traces)} times")
    if unscored := [name for name, reward in traces[0].rewards.items() if reward is None]:
      raise RuntimeError(f"the reward {unscored[0]} was not computed")
    return {name: reward.value for name, reward in traces[0].rewards.items()}
