"""This module handles the HTTP requests, with aiohttp. It needs the extra `serve`."""

import asyncio
import contextlib
import functools
import json
import logging
import re
import socket
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from aiohttp import web

from agentrl_jax.core.errors import InputError
from agentrl_jax.endpoint.backend import Backend, Call
from agentrl_jax.endpoint.errors import ApiError
from agentrl_jax.endpoint.keys import Account, Keys, is_loopback
from agentrl_jax.endpoint.replies import ChunkWriter, Json, Reply, completion_object
from agentrl_jax.endpoint.requests import ChatRequest, parse_request
from agentrl_jax.text import nesting

MAX_BODY_BYTES = 4 << 20
_BODY_SECONDS = 60
_ROUTES = "POST /v1/chat/completions and GET /v1/models"

_log = logging.getLogger(__name__)


async def serve(listener: socket.socket, backlog: int, keys: Keys, closed: Future[None]) -> None:
  """This answers the socket's requests until `closed` is done."""
  app = web.Application(middlewares=[_reporting_errors], client_max_size=MAX_BODY_BYTES)
  app.router.add_post("/v1/chat/completions", functools.partial(_complete, keys))
  app.router.add_get("/v1/models", functools.partial(_list_models, keys))
  # A handler is cancelled when its client leaves, which is how a backend learns of that.
  runner = web.AppRunner(
    app, handler_cancellation=True, access_log=None, shutdown_timeout=1, auto_decompress=False
  )
  await runner.setup()
  await web.SockSite(runner, listener, backlog=backlog).start()
  await asyncio.wrap_future(closed)
  await runner.cleanup()


@web.middleware
async def _reporting_errors(request: web.Request, handler: Any) -> web.StreamResponse:
  try:
    return await handler(request)
  except Exception as cause:
    error = _as_api_error(cause)
  # OpenAI's clients retry some errors by default, and only a full queue is worth that.
  headers = {"x-should-retry": "true" if error.status == 429 else "false"}
  return web.json_response(error.body, status=error.status, headers=headers)


def _as_api_error(error: Exception) -> ApiError:
  if isinstance(error, InputError):
    return error if isinstance(error, ApiError) else ApiError(str(error))
  if isinstance(error, web.HTTPRequestEntityTooLarge):
    return ApiError(f"The request has more than {MAX_BODY_BYTES >> 20} MiB. Shorten it.", 413)
  if isinstance(error, web.HTTPException):
    return ApiError(f"{error.reason}. This server answers only {_ROUTES}.", error.status)
  _log.error("A request failed.", exc_info=error)
  return ApiError(f"The server failed with {type(error).__name__}. Its log has more.", 500)


def _account(keys: Keys, request: web.Request) -> Account:
  account = keys.find(request.headers.get("Authorization", "").partition(" ")[2].strip())
  # A web page can post to this machine, or rebind its own name to it. These headers give it away.
  host = re.sub(r":\d+$", "", request.host).strip("[]")
  if account.is_public and ("Origin" in request.headers or not is_loopback(host)):
    raise ApiError("A browser or a proxy can only use a server that has an API key.", 403)
  return account


async def _list_models(keys: Keys, request: web.Request) -> web.Response:
  name = _account(keys, request).backend.name
  model = {"id": name, "object": "model", "created": 0, "owned_by": "agentrl_jax"}
  return web.json_response({"object": "list", "data": [model]})


async def _complete(keys: Keys, request: web.Request) -> web.StreamResponse:
  account = _account(keys, request)
  retry = request.headers.get("x-stainless-retry-count", "")
  call = Call(await _read(request), int(retry) if re.fullmatch("[0-9]{1,9}", retry) else 0)
  progress = _Progress(call)
  with keys.opened(account, call):
    await asyncio.to_thread(_submit, account.backend, call)
    await progress.changed()  # A stream starts only now, so an early error keeps its status.
    if call.future.done():
      completion = call.future.result()
      if not call.request.stream:
        return web.json_response(completion_object(completion, account.backend.name))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with contextlib.suppress(ConnectionError):
      await response.prepare(request)
      await _stream(response, call, progress, ChunkWriter(account.backend.name))
    return response


async def _read(request: web.Request) -> ChatRequest:
  try:
    body = await asyncio.wait_for(request.read(), _BODY_SECONDS)
    raw = nesting.loads(body.decode())
  except TimeoutError:
    raise ApiError(f"The request's body did not arrive in {_BODY_SECONDS} s.", 408) from None
  except (ValueError, web.RequestPayloadError, ConnectionError) as error:
    raise ApiError(f"The request's body is not valid JSON: {error!s:.200}.") from None
  return parse_request(raw)


def _submit(backend: Backend, call: Call) -> None:
  try:
    backend.submit(call)
  except Exception as error:
    call.fail(error)


class _Progress:
  """This wakes a handler when its call ends or, for a stream, moves on.

  It keeps only the latest replies, so nothing piles up for a client that reads slowly.
  """

  def __init__(self, call: Call) -> None:
    self.replies: Sequence[Reply] = ()
    self._loop, self._event = asyncio.get_running_loop(), asyncio.Event()
    call.future.add_done_callback(lambda _: self._wake())
    if call.request.stream:
      call.on_progress = self._update

  async def changed(self) -> None:
    """This waits until there is news."""
    await self._event.wait()
    self._event.clear()

  def _update(self, replies: Sequence[Reply]) -> None:
    self.replies = replies
    self._wake()

  def _wake(self) -> None:
    with contextlib.suppress(RuntimeError):  # The server may have closed its loop.
      self._loop.call_soon_threadsafe(self._event.set)


async def _stream(
  response: web.StreamResponse, call: Call, progress: _Progress, writer: ChunkWriter
) -> None:
  async def send(chunks: Iterable[Json]) -> None:
    if events := "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks):
      await response.write(events.encode())

  while not call.future.done():
    await send(writer.chunks(progress.replies))
    await progress.changed()
  try:
    completion = call.future.result()
  except Exception as error:  # The status has been sent, so the error goes in the stream.
    await send([_as_api_error(error).body])
  else:
    usage = [writer.usage(completion)] if call.request.include_usage else []
    await send([*writer.chunks(completion.replies), *usage])
  await response.write_eof(b"data: [DONE]\n\n")
