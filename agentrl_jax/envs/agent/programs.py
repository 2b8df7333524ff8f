"""This module runs one episode of a user's agent, as a function or as a command."""

import asyncio
import contextlib
import functools
import inspect
import json
import math
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent import futures
from typing import Any, Protocol

from agentrl_jax.core import deadlines
from agentrl_jax.core.errors import OverdueError, place_of
from agentrl_jax.text import nesting

_GRACE_SECONDS = 1  # A function has this long to end by itself, once its key is revoked.
_KEPT_BYTES = 1 << 16  # Only this much of the end of a command's output is kept.
_SHOWN_CHARACTERS = 400
_POLL_SECONDS = 0.1
_MAX_THREADS = 4096
_LOCK = threading.Lock()


class LoopBlockedError(OverdueError):
  """This error means that an async agent timed out while any one of them blocked their loop."""


class Program(Protocol):
  """A program is an agent that has been started."""

  result: futures.Future[Any]  # It gets what the agent returns or raises.

  def overdue(self, message: str) -> OverdueError:
    """This returns the error of a time-out, and adds to its message where the agent is."""

  def stop(self) -> None:
    """This ends the agent if it is still running, and releases what it holds."""


class Function(Program):
  """This runs a function on a thread of its own, and awaits an async one on a shared event loop.

  The loop is shared because clients and locks that outlive an episode are bound to one.
  """

  def __init__(self, function: Callable[[], Any]) -> None:
    self._thread, self._is_stopped = deadlines.CallThread(), False
    self._awaited: tuple[Awaitable[Any], futures.Future[Any]] | None = None
    self.result = self._thread.submit(functools.partial(self._run, function), math.inf)

  def _run(self, function: Callable[[], Any]) -> Any:
    if not inspect.isawaitable(result := function()):
      return result
    with _LOCK:
      loop, _ = _event_loop()
    self._awaited = result, (task := asyncio.run_coroutine_threadsafe(_without_exit(result), loop))
    if self._is_stopped:
      task.cancel()
    return task.result()

  def overdue(self, message: str) -> OverdueError:
    if not self._awaited:
      return OverdueError(message + place_of(self._thread.stack()))
    loop, thread = _event_loop()
    if not futures.wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)], 0.1).done:
      frames = traceback.extract_stack(sys._current_frames()[thread.ident or 0])
      blocked = f", and the event loop of all async agents is blocked{place_of(frames)}"
      return LoopBlockedError(message + blocked)
    frame = getattr(self._awaited[0], "cr_frame", None)
    return OverdueError(message + place_of(traceback.extract_stack(frame, 1) if frame else ()))

  def stop(self) -> None:
    self._is_stopped = True
    if self._awaited:
      self._awaited[1].cancel()
    try:
      futures.wait([self.result], min(_GRACE_SECONDS, deadlines.seconds_left() / 4))
    finally:  # At its deadline, an exception is raised in the caller too.
      if self.result.done():
        self._thread.close()
      else:
        self._thread.abandon()


@functools.cache
def _event_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
  loop = asyncio.new_event_loop()
  # With the default few threads, agents that block in them would wait for one another.
  loop.set_default_executor(futures.ThreadPoolExecutor(_MAX_THREADS, "agent"))
  (thread := threading.Thread(target=loop.run_forever, name="agents", daemon=True)).start()
  return loop, thread


async def _without_exit(awaitable: Awaitable[Any]) -> Any:
  """These two exceptions would end the event loop, and with it every other agent."""
  try:
    return await awaitable
  except (SystemExit, KeyboardInterrupt) as error:
    raise RuntimeError(repr(error)) from error


class Command(Program):
  """This runs a shell command in a process group of its own.

  The command reads its task as JSON from its input. Its last line of output is its result.
  """

  def __init__(
    self, command: str, directory: str, task: Mapping[str, Any], url: str, key: str
  ) -> None:
    # Some clients prefer the older name, which must not be left pointing elsewhere.
    variables = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": key}
    self._output, self._errors = bytearray(), bytearray()
    with tempfile.TemporaryFile() as given:
      given.write(json.dumps(task, default=str).encode() + b"\n")
      given.seek(0)
      self._process: Any = subprocess.Popen(
        command,
        shell=True,
        stdin=given,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=directory,
        env=os.environ | variables,
        start_new_session=True,
      )
    self.result = futures.Future[Any]()
    self._thread = threading.Thread(target=self._watch, name="agent", daemon=True)
    self._thread.start()

  def _watch(self) -> None:
    try:
      with self._process:
        self._read_until_exit()
      self.result.set_result(self._last_line())
    except Exception as error:
      self.result.set_exception(error)

  def _read_until_exit(self) -> None:
    """A process that the command left behind may hold the pipes, so their end is not awaited."""
    with selectors.PollSelector() as pipes:

      def read(seconds: float) -> None:
        for pipe, _ in pipes.select(seconds):
          pipe.data.extend(chunk := os.read(pipe.fd, 1 << 20))
          del pipe.data[:-_KEPT_BYTES]
          if not chunk:
            pipes.unregister(pipe.fd)

      pipes.register(self._process.stdout, selectors.EVENT_READ, self._output)
      pipes.register(self._process.stderr, selectors.EVENT_READ, self._errors)
      while pipes.get_map() and self._process.poll() is None:
        read(_POLL_SECONDS)
      self._process.wait()
      self._kill()
      read(0)

  def _last_line(self) -> Any:
    if status := self._process.returncode:
      raise RuntimeError(f"the command exited with status {status}{self._last_errors()}")
    line = self._output.decode(errors="replace").strip().rpartition("\n")[2]
    with contextlib.suppress(ValueError):
      return nesting.loads(line)
    with contextlib.suppress(ValueError):  # Such as Python's True, or .5.
      return nesting.python_literal(line)
    return line

  def overdue(self, message: str) -> OverdueError:
    return OverdueError(message + self._last_errors())

  def _last_errors(self) -> str:
    errors = self._errors.decode(errors="replace").strip()
    return f", after writing {errors[-_SHOWN_CHARACTERS:]!r}" * bool(errors)

  def stop(self) -> None:
    if not self.result.done():
      self._kill()
    self._thread.join()

  def _kill(self) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # The group may be empty.
      os.killpg(self._process.pid, signal.SIGKILL)
