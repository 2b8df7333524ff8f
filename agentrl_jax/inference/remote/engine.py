"""This module implements `Engine` on a chat endpoint, with one request for each turn."""

import contextlib
import queue
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from agentrl_jax.core.errors import InputError, ToolUnavailableError
from agentrl_jax.core.records import Origin, Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference.engine import Engine, Sample, Stop
from agentrl_jax.inference.remote import messages
from agentrl_jax.inference.remote.client import Completion, Json, RemoteModel
from agentrl_jax.inference.remote.format import END, RemoteFormat, spread
from agentrl_jax.text.stops import STOPPED, StopMatcher
from agentrl_jax.text.tokenizer import well_formed

CONCURRENCY = 16  # A server gets so many requests at once.
SECONDS = 600.0  # A request gets this long if `rollout.call_seconds` sets no limit.
_BYTES = [bytes([byte]) for byte in range(256)]
_FIRST_FAILURES = 8  # If this many requests fail before any works, the others are not sent.


class RemoteEngine(Engine):
  """The remote engine gets its samples from a server, for contexts in the format `chat`.

  An action has as many tokens as the server counted, and no log-probabilities, so it can be scored
  and not trained on. The server is told no stop strings, since it would remove the one that it
  found, and find them in thoughts. The engine cuts the reply after the first instead.

  With `inline`, the server goes on with a reply after an inline observation. Many cannot, so
  otherwise they get that as a user's message.
  """

  def __init__(self, model: RemoteModel, capacity: int, *, inline: bool) -> None:
    self._model, self.capacity, self.chat = model, capacity, RemoteFormat()
    self._inline, self._failures, self._has_worked = inline, 0, False
    self.free_cache()

  @property
  def pages_in_use(self) -> int:
    return 0

  def load(self, params: Mapping[str, Any], version: int, *, copy: bool = False) -> None:
    """The server has its own weights."""

  def free_cache(self) -> None:
    self._requests: dict[Future[Sample], tuple[Segment, Stop, int]] = {}
    self._answers = queue.SimpleQueue[tuple[Future[Sample], Completion | Exception]]()
    self._replies: dict[Segment, Json] = {}  # Each action's message, for the turns after it.

  def generate(
    self,
    context: Segment,
    stop: Stop,
    budget: int,
    seed: int,
    sampling: Sampling,
    *,
    replaces: Segment | None = None,
    begun: Sample | None = None,
    top_logprobs: int = 0,
    ad_hoc: bool = False,
  ) -> Future[Sample]:
    root, *later = context.path()
    inline_role = "assistant" if self._inline else "user"
    prompt = self.chat.messages(root.tokens, inline_role)
    history = [messages.as_json(each) for each in prompt if each.content or not each.tools]
    for segment in later:
      if segment.origin is Origin.POLICY:
        history.append(self._replies[segment])
      else:
        history += map(messages.as_json, self.chat.messages(segment.tokens, inline_role))
    history = messages.paired(history)
    history = messages.joined(history) if self._inline else history
    continues = self._inline and history[-1]["role"] == "assistant"
    arguments = history, messages.tools_of(prompt), budget, seed, sampling, continues
    self._requests[request := Future[Sample]()], answers = (context, stop, budget), self._answers

    def ask() -> None:
      try:
        answers.put((request, self._model.complete(*arguments)))
      except Exception as error:
        answers.put((request, error))

    threading.Thread(target=ask, name="remote", daemon=True).start()  # Ctrl-C need not wait for it.
    return request

  def peek(self, request: Future[Sample]) -> Sample:
    return Sample(Segment((), Origin.POLICY, self._requests[request][0]), False)

  def cancel(self, request: Future[Sample]) -> Sample:
    sample = self.peek(request)
    del self._requests[request]
    request.cancel()
    return sample

  def release(self, context: Segment) -> None:
    """The server keeps the cache, so there is nothing to free."""

  def step(self, waiting: int = 0, *, max_tokens: int | None = None) -> None:
    with contextlib.suppress(queue.Empty):
      self._resolve(*self._answers.get(timeout=0.02 if waiting else 1))
      while True:
        self._resolve(*self._answers.get_nowait())

  def _resolve(self, request: Future[Sample], answer: Completion | Exception) -> None:
    if request.cancelled():
      return
    context, stop, budget = self._requests.pop(request)
    if isinstance(answer, Completion):
      self._has_worked = True
      request.set_result(self._sample(context, stop, budget, answer))
      return
    if not isinstance(answer, ToolUnavailableError):
      raise answer
    self._failures += 1
    if self._failures >= _FIRST_FAILURES and not self._has_worked:
      raise InputError(f"The first {self._failures} requests failed. {answer}")
    request.set_result(Sample(Segment((), Origin.POLICY, context), False, error=answer))

  def _sample(self, context: Segment, stop: Stop, budget: int, reply: Completion) -> Sample:
    """This cuts a reply after its first stop string, or at the budget if the server ignored it."""
    before, rest = messages.as_text(reply)
    whole = well_formed(before + rest).encode()
    state, length = StopMatcher(_BYTES, stop.strings, ()).read(0, whole)
    text, dropped = whole[:length].decode(), whole[length:].decode()
    estimate = self.chat.tokenizer.encode
    if reply.tokens:  # The count includes any reasoning that the server does not show.
      share = round(reply.tokens * length / max(len(whole), 1))
      count = max(reply.tokens - len(estimate(dropped)), share)
    else:  # The server is trusted to have kept to the budget.
      count = min(len(estimate(text)), budget)
    is_closed = reply.is_whole and state != STOPPED and count <= budget
    tokens = spread(text, count - is_closed, budget) + [END] * is_closed
    action = Segment(tuple(tokens), Origin.POLICY, context)
    kept, message = self.chat.decode(tokens), reply.message
    if dropped or kept != text:
      message = {name: value for name, value in message.items() if name != "tool_calls"}
      message["content"] = kept[len(before) :]
    self._replies[action] = message
    return Sample(action, count <= budget and kept == text and (reply.is_whole or state == STOPPED))
