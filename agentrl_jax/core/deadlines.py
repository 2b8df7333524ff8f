"""This module puts a time limit on calls into the user's code, from any thread."""

import _signal
import contextlib
import ctypes
import functools
import logging
import math
import queue
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

from agentrl_jax.core.errors import OverdueError, StoppedError, place_of

Result = TypeVar("Result")

_warn_once = functools.lru_cache(64)(logging.getLogger(__name__).warning)
_REPEAT_ALARM_SECONDS = 1.0  # In case the code caught the first alarm.
_MAX_ABANDONED = 256  # Each may hold descriptors, of which a process often has 1,024.
SIGNAL_CHECKS: list[Callable[[], None]] = []  # Each raises if the run has been asked to stop.


class _Abort(BaseException):
  """This is raised inside a call that timed out.

  It is not an `Exception`, which the code that hangs might catch before it tries again.
  """


class CallThread:
  """A call thread runs calls that may never return.

  It is a daemon, so it does not keep the process from exiting. Creating one raises `StoppedError`
  if too many abandoned threads are still alive.
  """

  def __init__(self) -> None:
    if sum(thread.is_alive() for thread in _ABANDONED) >= _MAX_ABANDONED:
      raise StoppedError(
        f"{_MAX_ABANDONED} calls that timed out are still waiting, each on a thread. Give what "
        "they wait for a time limit of its own, and resume."
      )
    self._calls = queue.SimpleQueue[Any]()
    self._thread = threading.Thread(target=_serve, args=(self._calls,), name="call", daemon=True)
    self._thread.start()
    self._end = weakref.finalize(self, self._calls.put, None)

  def submit(self, call: Callable[[], Result], deadline: float = 0) -> futures.Future[Result]:
    """This queues a call, by default under the caller's deadline, and returns its future."""
    self._calls.put((future := futures.Future[Result](), call, deadline or _THREAD.deadline))
    return future

  def stack(self) -> Sequence[traceback.FrameSummary]:
    """This returns the thread's current stack, which shows where a call hangs."""
    return traceback.extract_stack(sys._current_frames()[self._thread.ident or 0])

  def close(self) -> None:
    """This lets the thread end after its calls, as it also does once this object is collected."""
    self._end()

  def abandon(self) -> None:
    """This gives up on the thread, and raises an asynchronous exception in it.

    A loop in Python ends at once, but a blocked thread ends only when its wait does.
    """
    thread = ctypes.c_ulong(self._thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Abort))
    self._end()
    _ABANDONED[:] = [self._thread, *filter(threading.Thread.is_alive, _ABANDONED)]


class _ThreadState(threading.local):
  """This records whether a thread is inside a limited call, and its own `CallThread`."""

  is_limited = False
  deadline = math.inf  # It is on the monotonic clock.
  worker: CallThread | None = None


_THREAD = _ThreadState()
_ABANDONED: list[threading.Thread] = []


def _serve(calls: queue.SimpleQueue[Any]) -> None:
  _THREAD.is_limited = True
  with contextlib.suppress(_Abort):
    for future, call, deadline in iter(calls.get, None):
      _THREAD.deadline = deadline
      try:
        future.set_result(call())
      except _Abort:
        return
      except BaseException as error:
        future.set_exception(error)
      del future, call  # They may hold a whole simulator.


def limited(seconds: float, function: Callable[..., Result]) -> Callable[..., Result]:
  """This wraps a function so that a call raises `OverdueError` after `seconds`.

  0 means no limit. A limited call inside another one shares the outer call's deadline.
  """
  return lambda *args: call_limited(seconds, function, args)


def call_limited(seconds: float, function: Callable[..., Result], args: Sequence[Any]) -> Result:
  """This makes one call as `limited` would."""
  try:
    if not seconds or _THREAD.is_limited:
      return function(*args)
    _THREAD.deadline = time.monotonic() + seconds
    try:
      if threading.get_ident() == threading.main_thread().ident and sys.platform != "win32":
        return _under_alarm(seconds, function, args)
      return _on_call_thread(seconds, functools.partial(function, *args))
    finally:
      _THREAD.deadline = math.inf
  except OverdueError as error:
    _warn_once(f"Gave up on a call: {error}")  # The step's metrics may come much later.
    raise
  except (Exception, KeyboardInterrupt, _Abort):
    raise
  except BaseException as error:  # Such as SystemExit, or asyncio's CancelledError.
    raise RuntimeError(repr(error)).with_traceback(error.__traceback__) from None


def seconds_left() -> float:
  """This returns the time until the limited call around it is given up, or infinity."""
  return _THREAD.deadline - time.monotonic()


def pause(seconds: float) -> None:
  """This sleeps in short spells, so that Ctrl-C or SIGTERM need not wait for it, on any thread."""
  end = time.monotonic() + seconds
  while (left := end - time.monotonic()) > 0:
    for check in tuple(SIGNAL_CHECKS):
      check()
    time.sleep(min(left, 0.2))


def _under_alarm(seconds: float, function: Callable[..., Result], args: Sequence[Any]) -> Result:
  """This limits a call with SIGALRM, which stops even a regex.

  The call stays on the main thread, which some libraries need.
  """
  alarm_stacks: list[traceback.StackSummary] = []

  def on_alarm(number: int, frame: Any) -> None:
    if _THREAD.is_limited:
      alarm_stacks.append(traceback.extract_stack(frame))
      raise _Abort

  # `signal.signal` wraps this, and takes 15 times as long to convert the handlers to enums.
  handler = _signal.signal(signal.SIGALRM, on_alarm)
  timer = signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_ALARM_SECONDS)
  try:
    try:
      _THREAD.is_limited = True
      result = function(*args)
    finally:
      _THREAD.is_limited = False
  except BaseException as error:
    if not alarm_stacks or isinstance(error, KeyboardInterrupt):
      raise
  finally:
    _THREAD.is_limited = False
    signal.setitimer(signal.ITIMER_REAL, *timer)
    _signal.signal(signal.SIGALRM, handler or _signal.SIG_DFL)
  # The code may have caught the alarm, or cancelled it.
  if alarm_stacks or time.monotonic() > _THREAD.deadline:
    raise _overdue(seconds, alarm_stacks[0] if alarm_stacks else ())
  return result


def _on_call_thread(seconds: float, work: Callable[[], Result]) -> Result:
  worker = _THREAD.worker = _THREAD.worker or CallThread()
  if futures.wait([future := worker.submit(work)], seconds).done:
    return future.result()
  _THREAD.worker, frames = None, worker.stack()
  worker.abandon()
  raise _overdue(seconds, frames)


def _overdue(seconds: float, frames: Sequence[traceback.FrameSummary]) -> OverdueError:
  return OverdueError(f"no return within rollout.call_seconds={seconds:g}{place_of(frames)}")
