"""This module offers the tools of a Model Context Protocol server, through the official SDK."""

import asyncio
import base64
import contextlib
import functools
import json
import logging
import os
import shlex
import threading
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError, ToolUnavailableError
from agentrl_jax.core.images import Image
from agentrl_jax.core.parts import Part
from agentrl_jax.core.settings import TEXT, WORDS, setting
from agentrl_jax.text import schemas
from agentrl_jax.tools.http import TIMEOUT, URL
from agentrl_jax.tools.toolbox import DescribedTool

_log = logging.getLogger(__name__)
_INVALID_PARAMS = -32602  # This JSON-RPC error code means that the policy's arguments were wrong.
_CONNECTION_LOST = None, -32000, -32600  # The SDK has these for a closed pipe or an ended session.


def mcp_tools(
  command: str = "", url: str = "", pass_env: Sequence[str] = (), seconds: float = 60.0
) -> list[DescribedTool]:
  """This returns an MCP server's tools.

  It starts `command` and talks over stdio, or connects to `url`. All episodes share the server. The
  command gets the environment variables that `pass_env` names, and `seconds` limits each wait for a
  reply.
  """
  if bool(command) == bool(url):
    raise InputError("The mcp tool needs one of tools.mcp.command and tools.mcp.url.")
  mcp = plugins.optional("mcp", "mcp")
  server = url
  if command:
    program, *arguments = shlex.split(command)
    variables = {name: os.environ[name] for name in pass_env if name in os.environ}
    server = mcp.StdioServerParameters(command=program, args=arguments, env=variables)
  connection = _Connection(functools.partial(mcp.Client, server), seconds)
  try:
    listed = list(filter(_is_callable, connection.ask(_list_tools)))
  except (ToolUnavailableError, ValueError) as error:
    connection.close()
    raise InputError(f"Cannot reach the MCP server {command or url}: {error}") from None
  if not listed:
    connection.close()
    raise InputError(f"The MCP server {command or url} has no tool that can be called.")
  return [
    DescribedTool(
      {
        "name": tool.name,
        "description": tool.description or tool.title or "",
        "parameters": tool.input_schema,
      },
      functools.partial(_call, connection, tool.name),
    )
    for tool in listed
  ]


class McpPart(Part):
  """This part declares the keys under `tools.mcp`, and builds the list of the server's tools."""

  command: str = setting("", TEXT, "A command that starts an MCP server on stdio.")
  url: str = URL.field(meaning="The address of a streamable HTTP server, in place of a command.")
  pass_env: list[str] = setting([], WORDS, "Names of environment variables that the command gets.")
  seconds: float = TIMEOUT.field()

  def build(self, resources: Any) -> list[DescribedTool]:
    return mcp_tools(**vars(self))


async def _list_tools(client: Any) -> list[Any]:
  """This reads every page. An empty cursor is a cursor too, but some servers end a list with it."""
  tools, cursor, used = dict[str, Any](), None, set[str | None]()
  while cursor not in used:
    used.add(cursor)
    page = await client.list_tools(cursor=cursor)
    tools |= {tool.name: tool for tool in page.tools}
    cursor = page.next_cursor
  return list(tools.values())


def _is_callable(tool: Any) -> bool:
  """This warns of a tool that would fail every call, for which the policy would be blamed."""
  try:
    schemas.validator(json.dumps(tool.input_schema))
    problem = "it runs only as a task" * (getattr(tool.execution, "task_support", "") == "required")
  except InputError as error:
    problem = str(error)
  if problem:
    _log.warning(f"The MCP tool {tool.name} is left out: {problem}")
  return not problem


def _call(connection: "_Connection", name: str, arguments: Mapping[str, Any]) -> Any:
  """This returns a result's text, or else the list of its texts and images."""
  result = connection.ask(lambda client: client.call_tool(name, dict(arguments)))
  lines = list(filter(None, map(_block_content, result.content)))
  has_text = any(block.type == "text" and block.text for block in result.content)
  if result.structured_content is not None and not has_text:  # A text block would repeat it.
    lines.append(json.dumps(result.structured_content, ensure_ascii=False))
  texts = [line for line in lines if isinstance(line, str)]
  if result.is_error:
    raise ValueError("\n".join(texts) or "the tool failed")
  return "\n".join(texts) if len(texts) == len(lines) else lines


def _block_content(block: Any) -> str | Image:
  """This returns a content block's image, or else its text, as for an image in another format."""
  resource = getattr(block, "resource", block)
  if (getattr(resource, "mime_type", None) or "").startswith("image/"):
    with contextlib.suppress(AttributeError, ValueError):
      return Image.decode(base64.b64decode(block.data if resource is block else resource.blob))
  return _block_text(block)


def _block_text(block: Any) -> str:
  """This returns a content block's text, or a placeholder if it has none that a model can read."""
  if block.type == "resource_link":
    return f"[{block.name}: {block.uri}] {block.description or ''}".rstrip()
  if block.type != "resource":
    return getattr(block, "text", f"[{block.type}]")
  if hasattr(resource := block.resource, "text"):
    return resource.text
  if (resource.mime_type or "").startswith(("text/", "application/json")):
    return base64.b64decode(resource.blob).decode(errors="replace")
  return f"[resource: {resource.uri}]"


class _Connection:
  """A connection runs the SDK's asynchronous client on its own thread, and reconnects if lost."""

  def __init__(self, connect: Callable[[], Any], seconds: float) -> None:
    self._connect, self._seconds, self._lock = connect, seconds, threading.Lock()
    self._link: Future[tuple[Any, asyncio.AbstractEventLoop]] | None = None
    self.close: Callable[[], Any] = lambda: None

  def ask(self, request: Callable[[Any], Coroutine[Any, Any, Any]]) -> Any:
    """This runs a request on the client's thread, and waits for its result.

    It raises `ValueError` if the arguments were invalid, and `ToolUnavailableError` for any other
    failure.
    """
    with self._lock:
      link = self._link = self._link or self._open()
    try:
      client, loop = link.result(self._seconds)
      timed = asyncio.wait_for(request(client), self._seconds)
      return asyncio.run_coroutine_threadsafe(timed, loop).result(self._seconds + 1)
    except Exception as error:
      while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
      if (code := getattr(error, "code", None)) == _INVALID_PARAMS:
        raise ValueError(error) from None
      with self._lock:  # One slow or failed call must not cut off the others.
        if self._link is link and not isinstance(error, TimeoutError) and code in _CONNECTION_LOST:
          self._link = None
          self.close()
      raise ToolUnavailableError(f"{type(error).__name__}: {error}") from None

  def _open(self) -> Future[tuple[Any, asyncio.AbstractEventLoop]]:
    link, loop = Future[tuple[Any, asyncio.AbstractEventLoop]](), asyncio.new_event_loop()
    task = loop.create_task(_stay_connected(self._connect, link))
    thread = threading.Thread(target=_run, args=(loop, task), name="mcp", daemon=True)
    thread.start()
    self.close = weakref.finalize(self, _stop, loop, task, thread)
    return link


async def _stay_connected(connect: Callable[[], Any], link: Future[Any]) -> None:
  try:
    async with connect() as client:
      link.set_result((client, asyncio.get_running_loop()))
      await asyncio.Event().wait()
  except Exception as error:
    if not link.done():
      link.set_exception(error)


def _run(loop: asyncio.AbstractEventLoop, task: asyncio.Task[None]) -> None:
  with asyncio.Runner(loop_factory=lambda: loop) as runner:
    runner.run(asyncio.wait([task]))


def _stop(
  loop: asyncio.AbstractEventLoop, task: asyncio.Task[None], thread: threading.Thread
) -> None:
  with contextlib.suppress(RuntimeError):  # The loop has already closed.
    loop.call_soon_threadsafe(task.cancel)
    thread.join(10)
