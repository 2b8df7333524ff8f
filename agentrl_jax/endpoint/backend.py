"""This module defines the interface between the HTTP server and whatever samples the replies."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Protocol

from agentrl_jax.endpoint.replies import Completion, Reply
from agentrl_jax.endpoint.requests import ChatRequest


@dataclasses.dataclass(eq=False)
class Call:
  """A call is a request that waits for its answer. Any thread may answer it.

  If `future` is done before the backend has answered, the client has left or its key was revoked.
  A later answer is then dropped.
  """

  request: ChatRequest
  retry: int = 0  # The client says that it has sent this request so many times before.
  # A backend may call this with each choice's reply so far, and a stream then sends what is new.
  on_progress: Callable[[Sequence[Reply]], None] = lambda replies: None
  future: Future[Completion] = dataclasses.field(default_factory=Future)

  def finish(self, completion: Completion) -> None:
    """This answers the call."""
    with contextlib.suppress(InvalidStateError):
      self.future.set_result(completion)

  def fail(self, error: Exception) -> None:
    """This refuses the call. The client gets the message of an `InputError`, or else status 500."""
    with contextlib.suppress(InvalidStateError):
      self.future.set_exception(error)


class Backend(Protocol):
  """A backend answers the calls that are made with one API key."""

  name: str  # Clients see this as the model's id.

  def submit(self, call: Call) -> None:
    """This accepts a call, and returns without waiting for its replies.

    It runs on one of the server's worker threads. An exception fails the call.
    """
