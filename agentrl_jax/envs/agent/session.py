"""This module queues the requests of one episode's agent, and recognizes those that are retried."""

import collections
import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable

from agentrl_jax.core import deadlines
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.endpoint import ApiError, Backend, Call, ChatRequest, Completion, Server
from agentrl_jax.envs.agent.programs import Program
from agentrl_jax.tools.http import proxy_for

_MAX_REFUSALS = 64  # An agent that goes on calling after so many is stopped.
_OPEN_FILES = 10_240  # This is the most that macOS allows.
_POLL_SECONDS = 0.2
_LOCK = threading.Lock()
_log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Exchange:
  """An exchange is one request of the agent, however often it was sent, with its answer."""

  digest: int  # Equal requests have the same one.
  calls: list[Call]  # These wait for the answer.
  retry: int  # The latest call had this count of retries.
  is_alone: bool  # No other request of the agent's was open when this one came.
  completion: Completion | None = None
  is_unheard: bool = False  # The client had left when the answer came.

  @property
  def is_abandoned(self) -> bool:
    """This is true if the client left before it got an answer."""
    return self.is_unheard if self.completion else all(call.future.done() for call in self.calls)


class Session(Backend):
  """A session starts an agent with a key of its own, and hands on its requests one at a time.

  `start` takes the server's address and the key. The owner must call `close`.
  """

  name = "policy"

  def __init__(self, start: Callable[[str, str], Program]) -> None:
    self._changed = threading.Condition()
    self._exchanges: list[Exchange] = []
    self._queue = collections.deque[Exchange]()
    self._refusals: int | None = None  # It is counted once no more is sampled.
    with _LOCK:
      self._server = _shared_server()
    self._key = self._server.add(self)
    try:
      self.program = start(self._server.url, self._key)
    except BaseException:
      self._server.revoke(self._key)
      raise
    self.program.result.add_done_callback(self._wake)

  @property
  def has_stopped_waiting(self) -> bool:
    """This is true if the agent gave up on a reply for good, and not because it had another."""
    with self._changed:
      return any(each.is_unheard and each.is_alone for each in self._exchanges)

  def submit(self, call: Call) -> None:
    if call.request.continue_final_message:
      raise ApiError("continue_final_message is not supported in an episode. Leave it out.")
    digest = seed_at(repr(call.request))
    with self._changed:
      exchange = self._retried(digest, call.retry)
      if exchange and exchange.completion:
        exchange.retry, exchange.is_unheard = call.retry, False
        call.finish(exchange.completion)
      elif self._refusals is not None:
        self._refusals += 1
        call.fail(_refusal())
      elif exchange:
        exchange.retry = call.retry
        exchange.calls.append(call)
      else:
        is_alone = all(each.completion or each.is_abandoned for each in self._exchanges)
        self._exchanges.append(exchange := Exchange(digest, [call], call.retry, is_alone))
        self._queue.append(exchange)
      self._changed.notify_all()

  def _retried(self, digest: int, retry: int) -> Exchange | None:
    """This finds an equal request whose client left, or that a client says it is sending again."""
    equal = [each for each in reversed(self._exchanges) if each.digest == digest]
    found = [each for each in equal if each.is_abandoned] or [x for x in equal if x.retry < retry]
    return found[0] if found else None

  def next_request(self) -> tuple[Exchange, ChatRequest] | None:
    """This waits for the agent's next request, and returns None if the agent ends first."""
    with self._changed:
      while not self.program.result.done():
        while self._queue:
          if not (exchange := self._queue.popleft()).is_abandoned:
            return exchange, exchange.calls[0].request
          self._exchanges.remove(exchange)
        self._wait()
    return None

  def answer(self, exchange: Exchange, completion: Completion) -> None:
    """This sends the answer to a request, and keeps it for any retry."""
    with self._changed:
      exchange.is_unheard, exchange.completion = exchange.is_abandoned, completion
      while exchange.calls:
        exchange.calls.pop().finish(completion)

  def refuse_until_done(self) -> None:
    """This refuses all open and later requests, and waits for the agent to end."""
    with self._changed:
      self._refusals = 0
      for call in [call for exchange in self._exchanges for call in exchange.calls]:
        call.fail(_refusal())
      while not self.program.result.done():
        if self._refusals > _MAX_REFUSALS:
          raise RuntimeError(f"the agent went on calling after {_MAX_REFUSALS} refusals")
        self._wait()

  def close(self) -> None:
    """This revokes the key, and ends the agent if it is still running."""
    self._server.revoke(self._key)
    self.program.stop()

  def _wait(self) -> None:
    """This gives up just before the caller's time limit, since only it can say where to look."""
    for check in tuple(deadlines.SIGNAL_CHECKS):
      check()
    if deadlines.seconds_left() < 2 * _POLL_SECONDS:
      what = "the agent neither called the model nor ended within rollout.call_seconds"
      raise self.program.overdue(what)
    self._changed.wait(_POLL_SECONDS)

  def _wake(self, result: object) -> None:
    with self._changed:
      self._changed.notify_all()


def _refusal() -> ApiError:
  message = "This episode has used up the turns or tokens that the run allows. Return its reward."
  return ApiError(message, code="episode_limit")


@functools.cache
def _shared_server() -> Server:
  """All episodes share one server. Each holds a few descriptors, so their limit is raised."""
  import resource

  soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
  if 0 <= soft < _OPEN_FILES:
    with contextlib.suppress(ValueError, OSError):
      most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
      resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
  if proxy_for((server := Server()).url):
    _log.warning(
      "An agent's client may send its calls to the proxy in http_proxy, which cannot reach the "
      "policy. Add 127.0.0.1 to no_proxy."
    )
  return server
