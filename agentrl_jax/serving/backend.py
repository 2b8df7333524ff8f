"""This module answers chat requests with an inference engine, by continuous batching."""

import collections
import dataclasses
import logging
import secrets
import threading
from concurrent.futures import Future, wait

from agentrl_jax.core.records import Message, Origin, Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.endpoint import (
  ApiError,
  Backend,
  Call,
  ChatRequest,
  Completion,
  Renderer,
  Reply,
  too_long,
)
from agentrl_jax.inference.engine import Engine, Sample, Stop
from agentrl_jax.text.image_formats import context_segment

MAX_WAITING = 1024  # So many replies may wait for a place in the batch.
_STEP_TOKENS = 8  # Requests join, leave and stream after at most this many tokens.
_POLL_SECONDS = 0.02

_log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class _Choice:
  """This is one of the `n` replies that a call asks for."""

  call: Call
  index: int
  replies: list[Reply]  # The call's choices share this list of their latest states.
  context: Segment
  budget: int
  seed: int
  begun: Sample | None = None  # A stream has been sent these tokens.
  is_suspect: bool = False  # It was in a batch on which the engine failed.


@dataclasses.dataclass(eq=False)
class EngineBackend(Backend):
  """This backend queues calls from any thread, and works on them whenever `step` is called.

  `max_tokens` limits a prompt and its reply together. `sampling` and `reply_tokens` apply where a
  request has no setting of its own, and a `reply_tokens` of None is all the room that is left.
  """

  name: str
  engine: Engine
  renderer: Renderer
  max_tokens: int
  sampling: Sampling = dataclasses.field(default_factory=Sampling)
  reply_tokens: int | None = None

  def __post_init__(self) -> None:
    self._waiting = collections.deque[_Choice]()
    self._running: dict[Future[Sample], _Choice] = {}
    self._arrival = threading.Condition()  # It guards `_waiting`.
    self._stepping = threading.Lock()  # It guards `_running` and the engine.
    self._longest_piece = max(map(len, self.renderer.chat.pieces))

  def submit(self, call: Call) -> None:
    request = call.request
    # This bound spares tokenizing megabytes that cannot fit.
    least = sum(len(message.content) for message in request.messages) // self._longest_piece
    if least >= self.max_tokens:
      raise too_long(least, self.max_tokens)
    context = context_segment(self.renderer.prompt(request), Origin.PROMPT)
    if (room := self.max_tokens - len(context.tokens)) <= 0:
      raise too_long(len(context.tokens), self.max_tokens)
    budget = min(request.max_tokens or self.reply_tokens or room, room)
    seed = secrets.randbits(64) if request.seed is None else request.seed
    replies = [Reply(Message("assistant", ""))] * request.n
    with self._arrival:
      if len(self._waiting) + request.n > MAX_WAITING:
        raise ApiError(f"{len(self._waiting)} replies are waiting already. Try again later.", 429)
      for index in range(request.n):
        self._waiting.append(_Choice(call, index, replies, context, budget, seed_at(seed, index)))
      self._arrival.notify()

  def complete(self, call: Call) -> Completion:
    """This works until a call is answered. Several threads' calls share a batch."""
    try:
      self.submit(call)
      while not call.future.done():
        if not self._stepping.acquire(blocking=False):
          wait([call.future], _POLL_SECONDS)  # A wait for the lock could outlast the call.
          continue
        try:
          self._step()
        finally:
          self._stepping.release()
      return call.future.result()
    finally:
      call.future.cancel()  # After an interrupt, the next step drops it.

  def step(self, timeout: float = 0.0) -> None:
    """This samples a few tokens of each reply, or waits up to `timeout` seconds for a call."""
    with self._arrival:
      self._arrival.wait_for(lambda: self._waiting or self._running, timeout)
    with self._stepping:
      self._step()

  def _step(self) -> None:
    try:
      for future in [future for future, each in self._running.items() if each.call.future.done()]:
        self.engine.cancel(future)
        del self._running[future]
      self._admit()
      if self._running:
        self.engine.step(max_tokens=_STEP_TOKENS)
        self._deliver()
    except BaseException as error:
      self._recover(error)

  def _admit(self) -> None:
    """This drops the waiting calls that are over, and fills the batch with the oldest others."""
    with self._arrival:
      self._waiting = collections.deque(x for x in self._waiting if not x.call.future.done())
      while self._waiting and len(self._running) < self.engine.capacity:
        choice, first = self._waiting[0], next(iter(self._running.values()), None)
        if first and (first.is_suspect or choice.is_suspect):
          return
        try:
          self._running[self._generate(choice)] = choice
        except Exception as error:
          choice.call.fail(error)
        self._waiting.popleft()

  def _generate(self, choice: _Choice) -> Future[Sample]:
    request, chat = choice.call.request, self.renderer.chat
    return self.engine.generate(
      choice.context,
      Stop(self.renderer.stop_strings(request), chat.end_tokens, chat.open_thought),
      choice.budget,
      choice.seed,
      self._sampling_for(request),
      begun=choice.begun,
      top_logprobs=request.top_logprobs,
      ad_hoc=True,
    )

  def _sampling_for(self, request: ChatRequest) -> Sampling:
    given = {key: getattr(request, key) for key in vars(self.sampling)}
    return dataclasses.replace(self.sampling, **{k: x for k, x in given.items() if x is not None})

  def _deliver(self) -> None:
    """This reads the new tokens, and passes them on to each call that has news."""
    news: dict[Call, _Choice] = {}
    for future, choice in list(self._running.items()):
      request = choice.call.request
      if future.done():
        self.engine.release((sample := future.result()).action)
        reply = self.renderer.reply(request, sample.action, sample.stopped, sample.top_logprobs)
        del self._running[future]
      elif request.stream:
        choice.begun = self.engine.peek(future)
        reply = self.renderer.unfinished_reply(request, choice.begun.action)
      else:
        continue
      choice.replies[choice.index], news[choice.call] = reply, choice
      if all(reply.finish_reason for reply in choice.replies):
        choice.call.finish(Completion(tuple(choice.replies), len(choice.context.tokens)))
    for call, choice in news.items():
      call.on_progress(tuple(choice.replies))

  def _recover(self, error: BaseException) -> None:
    """This resets the engine after an error, and queues the batch's choices again.

    Each of them then runs alone, so that only the one at fault fails.
    """
    choices = list(self._running.values())
    self._running.clear()
    self.engine.free_cache()
    if isinstance(error, Exception) and len(choices) == 1:
      choices[0].call.fail(error)
    elif isinstance(error, Exception):
      _log.warning(f"A batch failed, so its requests run again one at a time: {error!r:.300}")
    with self._arrival:
      for choice in reversed(choices):
        choice.is_suspect |= isinstance(error, Exception)
        self._waiting.appendleft(choice)
    if not isinstance(error, Exception):
      raise error
