"""This module lets several hosts share engines whose mesh spans them all.

Each host runs its own episodes, and its own copy of the engine. In a round, the hosts exchange the
calls that they have made since the last one. Every host applies all of those in host order and
steps its copy, so all launch the same programs on the same inputs, and read the same tokens.
"""

import contextlib
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from agentrl_jax.core.records import Origin, Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.distributed import encoding
from agentrl_jax.distributed.hosts import FailedElsewhereError
from agentrl_jax.inference.engine import Engine, Sample, Stop

_Key = tuple[int, int]  # A request is known by its host, and by its number there.


class _Generate(NamedTuple):
  """This is a call of `generate`, as data. It names earlier requests by their numbers."""

  number: int
  continues: int | None  # The context follows this request's action, or else starts a sequence.
  context: Sequence[Segment]  # These stand in for the segments that are new, and have no parents.
  stop: Stop  # It has no `open_thought`, but here is what that returned for this context.
  thought: str
  budget: int
  seed: int
  sampling: Sampling
  replaces: int | None
  begun: Sample | None
  top_logprobs: int
  ad_hoc: bool


class _Drop(NamedTuple):
  """This cancels a request or releases its sequence. Without a number, it frees all of a host's."""

  number: int | None


class _Message(NamedTuple):
  """This is what one host says in a round."""

  calls: Sequence[Sequence[_Generate | _Drop]]  # Each engine has a list.
  digests: Sequence[int]  # Each engine has a checksum of all the samples that it has finished.
  wants: int | None  # This engine should be stepped. It is None once the host has no more to do.
  waiting: int
  max_tokens: int | None
  failed: bool


class Lockstep:
  """A lockstep runs the rounds. `exchange` must give every host all hosts' messages, in order."""

  def __init__(self, exchange: Callable[[bytes], list[bytes]], host: int, hosts: int) -> None:
    self._exchange, self.host, self.hosts = exchange, host, hosts
    self._engines: list[SharedEngine] = []
    self._is_broken = False  # A round has raised, so the hosts will not meet for another.

  @contextlib.contextmanager
  def sharing(self, *engines: Engine) -> Iterator[list["SharedEngine"]]:
    """This yields this host's side of each engine. Every host must enter it with the same ones.

    On leaving, the host goes on stepping until all have left. If one leaves with an error, the
    others raise `FailedElsewhereError` in their next round.
    """
    self._engines = [SharedEngine(self, n, engine) for n, engine in enumerate(engines)]
    self._is_broken = False
    try:
      yield self._engines
      while self.round(None) is not None:
        pass
    except BaseException:
      if not self._is_broken:
        self._exchange(encoding.encode(_Message((), (), None, 0, None, failed=True)))
      raise
    finally:
      self._engines = []
      for engine in engines:
        engine.free_cache()

  def round(self, wants: int | None, waiting: int = 0, max_tokens: int | None = None) -> int | None:
    """This steps the first engine that any host wants, and returns its index, or else None.

    So an engine has its cache only after all hosts have finished with those before it.
    """
    engines, self._is_broken = self._engines, True
    calls, digests = [e.take_calls() for e in engines], [e.digest for e in engines]
    own = _Message(calls, digests, wants, waiting, max_tokens, failed=False)
    messages = list(map(encoding.decode, self._exchange(encoding.encode(own))))
    if any(message.failed for message in messages):
      raise FailedElsewhereError("Another host's sampling has failed.")
    if any(message.digests != digests for message in messages):
      raise RuntimeError("The hosts read different tokens from the sampler that they share.")
    for host, message in enumerate(messages):
      for engine, made in zip(engines, message.calls, strict=True):
        engine.apply(host, made)
    chosen = min((x.wants for x in messages if x.wants is not None), default=None)
    if chosen is not None:
      asking = [message for message in messages if message.wants == chosen]
      limit = min((x.max_tokens for x in asking if x.max_tokens is not None), default=None)
      engines[chosen].inner.step(sum(x.waiting for x in asking), max_tokens=limit)
    self._is_broken = False
    return chosen


class SharedEngine(Engine):
  """This is one host's side of an engine that all hosts step together.

  The inner engine gets stand-ins for the segments, also for this host's own. So nothing that only
  one host knows can change what it does.
  """

  def __init__(self, lockstep: Lockstep, index: int, inner: Engine) -> None:
    self._lockstep, self._index, self.inner = lockstep, index, inner
    self.capacity, self.digest = inner.capacity // lockstep.hosts, 0
    self._calls: list[_Generate | _Drop] = []  # These have not been sent yet.
    self._numbers = itertools.count()
    self._unfinished: dict[int, tuple[Future[Sample], Sample]] = {}  # Each has its first state.
    self._number_of: dict[Future[Sample] | Segment, int] = {}  # By future, and later by action.
    self._sequences: dict[
      _Key, Future[Sample]
    ] = {}  # Each host's sequences, by their last request.

  @property
  def pages_in_use(self) -> int:
    return self.inner.pages_in_use

  def load(self, params: Mapping[str, Any], version: int, *, copy: bool = False) -> None:
    raise RuntimeError("An engine must load its weights before it is shared.")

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
    number, future = next(self._numbers), Future[Sample]()
    continues = self._number_of.pop(context.parent, None) if context.parent else None
    new = list(map(_stand_in, context.path() if continues is None else [context]))
    replaced = self._number_of.pop(replaces) if replaces and continues is None else None
    thought = stop.open_thought(context.tokens) if stop.open_thought else ""
    settings = stop._replace(open_thought=None), thought, budget, seed, sampling
    options = replaced, begun and _after(None, begun), top_logprobs, ad_hoc
    self._calls.append(_Generate(number, continues, new, *settings, *options))
    first = _after(context, begun or Sample(Segment((), Origin.POLICY), stopped=False))
    self._unfinished[number], self._number_of[future] = (future, first), number
    return future

  def peek(self, request: Future[Sample]) -> Sample:
    first = self._unfinished[number := self._number_of[request]][1]
    sent = self._sequences.get((self._lockstep.host, number))
    return _after(first.action.parent, self.inner.peek(sent)) if sent else first

  def cancel(self, request: Future[Sample]) -> Sample:
    sample = self.peek(request)
    del self._unfinished[number := self._number_of.pop(request)]
    self._calls.append(_Drop(number))
    request.cancel()
    return sample

  def step(self, waiting: int = 0, *, max_tokens: int | None = None) -> None:
    while self._lockstep.round(self._index, waiting, max_tokens) != self._index:
      pass

  def release(self, context: Segment) -> None:
    self._calls.append(_Drop(self._number_of.pop(context)))

  def free_cache(self) -> None:
    self._unfinished, self._number_of = {}, {}
    self._calls.append(_Drop(None))

  def take_calls(self) -> list[_Generate | _Drop]:
    """This returns the calls that this host has made since the last round."""
    calls, self._calls = self._calls, []
    return calls

  def apply(self, host: int, calls: Sequence[_Generate | _Drop]) -> None:
    """This makes one host's calls on the inner engine."""
    for call in calls:
      if isinstance(call, _Generate):
        self._generate(host, call)
      elif call.number is not None:
        self._drop((host, call.number))
      else:
        for key in [key for key in self._sequences if key[0] == host]:
          self._drop(key)
        if not self._sequences:
          self.inner.free_cache()

  def _generate(self, host: int, call: _Generate) -> None:
    def action_of(number: int | None) -> Any:
      return None if number is None else self._sequences.pop((host, number)).result().action

    context = action_of(call.continues)
    for segment in call.context:
      context = dataclasses.replace(segment, parent=context)
    request = self.inner.generate(
      context,
      call.stop._replace(open_thought=lambda tokens: call.thought),
      call.budget,
      call.seed,
      call.sampling,
      replaces=action_of(call.replaces),
      begun=call.begun and _after(context, call.begun),
      top_logprobs=call.top_logprobs,
      ad_hoc=call.ad_hoc,
    )
    self._sequences[host, call.number] = request
    request.add_done_callback(functools.partial(self._finish, host, call.number))

  def _finish(self, host: int, number: int, request: Future[Sample]) -> None:
    if request.cancelled():
      return
    self.digest = zlib.crc32(repr(request.result().action.tokens).encode(), self.digest)
    if host == self._lockstep.host:
      future, first = self._unfinished.pop(number)
      sample = _after(first.action.parent, request.result())
      self._number_of[sample.action] = self._number_of.pop(future)
      future.set_result(sample)

  def _drop(self, key: _Key) -> None:
    if (request := self._sequences.pop(key)).done():
      self.inner.release(request.result().action)
    else:
      self.inner.cancel(request)


def _stand_in(segment: Segment) -> Segment:
  """Of a context, an engine reads only the tokens, the media and where a routing was recorded."""
  return Segment(segment.tokens, segment.origin, routing=segment.routing[:1], media=segment.media)


def _after(context: Segment | None, sample: Sample) -> Sample:
  return sample._replace(action=dataclasses.replace(sample.action, parent=context))
