"""This module speaks OpenEnv's protocol, in which one WebSocket connection is one environment."""

import contextlib
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError, ToolUnavailableError
from agentrl_jax.tools import http

Result = TypeVar("Result")

_CLOSING_SECONDS = 5.0


class RefusedActionError(ValueError):
  """This error means that an action does not fit the server's schema."""


class _FullError(Exception):
  """This error means that a server has as many connections as it allows, which is `limit`."""

  def __init__(self, limit: int) -> None:
    self.limit = limit


class Session:
  """A session is a connection to a server, which holds one episode there."""

  def __init__(self, url: str, seconds: float) -> None:
    self._url, self._seconds, self._stack = url, seconds, contextlib.ExitStack()
    self._faults = OSError, plugins.optional("websockets", "openenv").WebSocketException
    self._socket: Any = None

  def connect(self) -> None:
    """This opens the connection. It sends no pings, which a busy server would leave unanswered."""
    client = plugins.optional("websockets.sync.client", "openenv")
    limits = {"open_timeout": self._seconds, "close_timeout": _CLOSING_SECONDS}
    address, size = f"ws{self._url.removeprefix('http')}/ws", http.MAX_RESPONSE_BYTES
    try:
      opening = client.connect(address, max_size=size, ping_interval=None, **limits)
      self._socket = self._stack.enter_context(opening)
    except self._faults as error:
      raise ToolUnavailableError(f"{address} failed: {error!r}") from None

  def ask(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
    """This sends a "reset" or a "step", and returns the `observation`, `reward` and `done`."""
    # The server would drop the connection for a lone surrogate.
    text = json.dumps({"type": kind, "data": data}, ensure_ascii=False).encode(errors="replace")
    try:
      with contextlib.suppress(*self._faults):  # A full server says so first, and then closes.
        self._socket.send(text.decode())
      reply = json.loads(self._socket.recv(self._seconds))
    except (*self._faults, ValueError) as error:
      self._socket.close()
      raise ToolUnavailableError(f"{self._url} failed: {error!r}") from None
    match reply:
      case {"type": "observation", "data": {"observation": dict()} as result}:
        return result
      case {"data": {"code": "CAPACITY_REACHED", "max_sessions": int(limit)}}:
        raise _FullError(limit)
      case {"data": {"code": "VALIDATION_ERROR", "errors": list(errors)}} if kind == "step":
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in errors)
        raise RefusedActionError("; ".join(problems))
      case {"data": {"code": "EXECUTION_ERROR", "message": message}}:
        raise RuntimeError(f"the environment at {self._url} raised in {kind}: {message}")
    raise ToolUnavailableError(f"{self._url} gave an unexpected reply: {reply!s:.400}")

  def close(self) -> None:
    """This ends the episode, and waits for the server to hang up, which frees its place."""
    with self._stack, contextlib.suppress(*self._faults):
      if self._socket:
        self._socket.send('{"type": "close"}')
        self._socket.recv(_CLOSING_SECONDS)


class Servers:
  """This opens sessions on copies of one server, each of which allows a limited number.

  It never waits for a place, since the episodes that hold them may need the same thread to end.
  """

  def __init__(self, urls: Sequence[str], seconds: float) -> None:
    self._urls, self._seconds, self._lock = urls, seconds, threading.Lock()
    self._open: dict[Session, str] = {}  # It has each session's address, from before it connects.
    self._most_open = 0

  def open(self, begin: Callable[[Session], Result]) -> tuple[Session, Result]:
    """This returns a session on the least busy server with room, and what `begin` made of it."""
    limits: dict[str, int] = {}  # A server tells its limit only when it is full.
    while untried := [url for url in self._urls if url not in limits]:
      with self._lock:
        url = min(untried, key=list(self._open.values()).count)
        self._open[session := Session(url, self._seconds)] = url
        self._most_open = max(self._most_open, len(self._open))
      try:
        session.connect()
        return session, begin(session)
      except BaseException as error:
        self.close(session)
        if not isinstance(error, _FullError):
          raise
        limits[url] = error.limit
    if self._most_open > (limit := sum(limits.values())):
      raise InputError(
        f"env.openenv.url has room for {limit} episode(s) at once. Set rollout.slots={limit}, "
        "raise max_concurrent_envs in the server's `create_app`, or list more copies of the server."
      )
    raise ToolUnavailableError(f"other clients are using some of the server's {limit} place(s)")

  def close(self, session: Session) -> None:
    """This ends a session that `open` returned."""
    try:
      session.close()
    finally:
      with self._lock:
        del self._open[session]
