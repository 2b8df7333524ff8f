"""This module defers Ctrl-C and SIGTERM to the next point at which the run can be saved."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from agentrl_jax.core import deadlines

_NOTICE = (
  "\nSaving, once the current update or call to the environment has ended. Press Ctrl-C again to "
  "stop without saving."
)


class Interrupted(KeyboardInterrupt):
  """This exception names a deferred signal. It reaches the user once the run has been saved."""

  @property
  def exit_code(self) -> int:
    """This is the status with which a shell reports that signal."""
    return 128 + signal.Signals[str(self)]


@contextlib.contextmanager
def deferred_signals(notice: str = _NOTICE) -> Iterator[Callable[[], None]]:
  """This context records signals, and yields a function that raises `Interrupted` after one.

  It prints `notice` when one arrives. A second Ctrl-C raises `KeyboardInterrupt` at once.
  """
  received: list[int] = []

  def record(number: int, frame: object) -> None:
    if number == signal.SIGINT and number in received:
      raise KeyboardInterrupt
    received.append(number)
    with contextlib.suppress(RuntimeError, OSError):  # Mid-write, or the terminal is gone.
      print(notice, file=sys.stderr)

  def check() -> None:
    if received:
      raise Interrupted(signal.Signals(received[0]).name)

  with contextlib.ExitStack() as stack:
    if threading.current_thread() is threading.main_thread():
      for number in (signal.SIGINT, signal.SIGTERM):
        stack.callback(signal.signal, number, signal.signal(number, record) or signal.SIG_DFL)
    deadlines.SIGNAL_CHECKS.append(check)
    stack.callback(deadlines.SIGNAL_CHECKS.remove, check)
    yield check
