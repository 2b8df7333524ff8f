"""Runs calls on worker threads, or at once in the caller's."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any


class _AtOnce(Executor):
  def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(call(*args, **kwargs))
    return future


def executor(threads: int, name: str) -> Executor:
  return ThreadPoolExecutor(threads, name) if threads else _AtOnce()
