"""This module runs calls on worker threads, or at once on the caller's thread."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any


class _Finished(Future[Any]):
  """This future has its result from the start, and no lock, which costs more than a short call."""

  def __init__(self, value: Any) -> None:
    self._value = value

  def __repr__(self) -> str:
    return f"_Finished({self._value!r})"

  def done(self) -> bool:
    return True

  def cancel(self) -> bool:
    return False

  def result(self, timeout: float | None = None) -> Any:
    return self._value


class _InlineExecutor(Executor):
  """This executor runs each call inside `submit`, which raises whatever the call raises."""

  def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    return _Finished(call(*args, **kwargs))


def executor(threads: int, name: str) -> Executor:
  """This returns a pool of `threads` threads, or with 0 an executor that runs calls inline.

  An inline call's future is done at once, and cannot be given to `futures.wait`.
  """
  return ThreadPoolExecutor(threads, name) if threads else _InlineExecutor()
