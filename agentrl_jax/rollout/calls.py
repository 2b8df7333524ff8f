"""This module makes a rollout's calls into the environment, and decides when to wait for them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from agentrl_jax.core.faults import TimeoutCounter
from agentrl_jax.rollout import threads
from agentrl_jax.rollout.runner import EpisodeRunner


class EnvironmentCalls(contextlib.AbstractContextManager["EnvironmentCalls"]):
  """This holds the calls that have been made and not collected. On exit it waits for them.

  A call to an agent only waits, so each gets a thread, up to `capacity`. Other calls share
  `workers` threads, or with 0 are made at once. With `wait`, counts decide which calls are
  collected together, and timing never does.
  """

  def __init__(self, workers: int, capacity: int, *, wait: bool) -> None:
    self._pool, self._wait = threads.executor(workers, "environment"), wait
    self._agent_pool = threads.executor(capacity, "agent")
    self._calls: dict[futures.Future[None], EpisodeRunner] = {}
    self._decoded_past: set[futures.Future[None]] = set()  # They were open at the last collection.
    self._timeouts = TimeoutCounter()

  def __len__(self) -> int:
    return len(self._calls)

  def __exit__(self, *exception: object) -> None:
    for pool in (self._pool, self._agent_pool):
      pool.shutdown(cancel_futures=True)

  def submit(self, runner: EpisodeRunner, method: Callable[..., None], *args: Any) -> None:
    """This starts one of a runner's methods."""
    pool = self._agent_pool if runner.runs_agent else self._pool
    work = functools.partial(method, *args)
    self._calls[pool.submit(self._timeouts.watch, work, lambda: runner.episode)] = runner

  def collect(
    self, decoding: int, on_wait: Callable[[], None], *, defer: bool
  ) -> list[EpisodeRunner]:
    """This returns the runners whose calls have returned, in the order in which they were made.

    The engine has `decoding` requests. With `defer`, it goes on with those while agents work. It
    waits for agents only once they are half of the episodes, and then not for the newest.
    """
    due = list(self._calls)
    if defer and decoding and self._wait:
      ready = self._decoded_past if len(due) >= decoding else ()
      due = [call for call in due if not self._calls[call].runs_agent or call in ready]
    while not self._can_go_on(due, decoding):
      on_wait()
    runners = []
    for call in [call for call in due if call.done()]:
      call.result()
      runners.append(self._calls.pop(call))
    self._decoded_past = set(self._calls)
    return runners

  def _can_go_on(self, calls: Sequence[futures.Future[None]], decoding: int) -> bool:
    """This waits up to a second for the calls, and says whether the loop can go on."""
    if not (running := [call for call in calls if not call.done()]):
      return True
    if self._wait:
      return not futures.wait(running, 1).not_done
    if decoding or len(running) < len(calls):
      return True
    return bool(futures.wait(running, 1, futures.FIRST_COMPLETED).done)
