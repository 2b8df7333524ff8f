"""This module runs the HTTP server on a background thread, and holds its API keys."""

import asyncio
import contextlib
import secrets
import socket
import threading
from concurrent.futures import Future

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError
from agentrl_jax.endpoint.backend import Backend
from agentrl_jax.endpoint.errors import ApiError, bad_key
from agentrl_jax.endpoint.keys import Keys

_BACKLOG = 4096  # All of a training step's agents connect at once.


class Server(contextlib.AbstractContextManager["Server"]):
  """A server answers `/v1/chat/completions` and `/v1/models`, on a thread of its own.

  Each API key has its own backend, and any thread may add and revoke keys. Clients that connect
  before the first key is added wait for it. Port 0 takes a free port.
  """

  def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
    routes = plugins.optional("agentrl_jax.endpoint.routes", "serve")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
      listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
      raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another.") from None
    self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
    self._keys, self._opened, self._closed = Keys(), threading.Event(), Future[None]()

    def run() -> None:
      self._opened.wait()
      asyncio.run(routes.serve(listener, _BACKLOG, self._keys, self._closed))

    self._thread = threading.Thread(target=run, name="http", daemon=True)
    self._thread.start()

  def add(self, backend: Backend, key: str | None = None) -> str:
    """This serves a backend under a key, by default a new random one, and returns that key.

    The empty key lets in any client but a web page, so it is only for a server on loopback.
    """
    self._keys.add(key := f"sk-{secrets.token_hex(16)}" if key is None else key, backend)
    self._opened.set()
    return key

  def revoke(self, key: str) -> None:
    """This withdraws a key, and fails the calls that are open under it."""
    self._keys.revoke(key, bad_key())

  def close(self) -> None:
    """This fails the open calls, stops listening and ends the thread."""
    self._keys.revoke_all(ApiError("The server is shutting down.", 503))
    if not self._closed.done():
      self._closed.set_result(None)
    self._opened.set()
    self._thread.join()

  def __exit__(self, *exception: object) -> None:
    self.close()
