"""This module defines the interface of an inference engine. It loads without JAX."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from agentrl_jax.core.records import Segment
from agentrl_jax.core.sampling import Sampling

MAX_TOP_LOGPROBS = 20
TopLogprobs = tuple[tuple[int, float], ...]  # Ids with their log-probabilities, likeliest first.


class Stop(NamedTuple):
  """A sample ends at one of these tokens, or at the token that completes one of these strings.

  The strings do not count inside a thought. If one is still open after `thinking_budget` tokens,
  the engine inserts `thought_ending` and samples on. A request that has no room for that may think
  for half of its tokens.
  """

  strings: tuple[str, ...] = ()
  tokens: frozenset[int] = frozenset()
  # Given a context's last tokens, this returns text that is not empty if they open a thought.
  open_thought: Callable[[Sequence[int]], str] | None = None
  thinking_budget: int = 0  # 0 is no limit.
  thought_ending: tuple[int, ...] = ()


class Sample(NamedTuple):
  """A sample is the engine's reply to one request."""

  action: Segment  # Its parent is the request's context.
  stopped: bool  # True if the `Stop` ended it, and false if it ran out of budget.
  inserted: range = range(0)  # These tokens were not sampled, and have a log-probability of 0.
  # On request, each token has the likeliest of those that could have been sampled in its place.
  top_logprobs: tuple[TopLogprobs, ...] = ()
  error: Exception | None = None  # A server failed to reply, so the action is empty.

  def first(self, count: int) -> "Sample":
    """This returns its first tokens as an unfinished sample, for a request to go on from."""
    own = self.action
    scores = own.logprobs[:count], own.entropies[:count], own.version
    action = Segment(own.tokens[:count], own.origin, own.parent, *scores)
    inserted = range(self.inserted.start, min(self.inserted.stop, count)) or range(0)
    return Sample(action, False, inserted, self.top_logprobs[:count])

  @property
  def masked(self) -> tuple[bool, ...]:
    """This marks each token that was inserted. It is empty if none was."""
    return (
      tuple(n in self.inserted for n in range(len(self.action.tokens))) if self.inserted else ()
    )


class Engine(Protocol):
  """An engine samples replies to many contexts at once, with continuous batching.

  It works only inside `step`, so the order of the caller's calls decides each batch, and timing
  never does. A request opens a sequence in the KV cache. The sequence stays there after its sample
  is done, until a later request continues it or the caller releases it. One thread at a time may
  use an engine.
  """

  capacity: int  # It decodes this many sequences at once, and a caller should keep no more.

  @property
  def pages_in_use(self) -> int:
    """This counts the pages of the KV cache that sequences hold. It is 0 without a sequence."""

  def load(self, params: Mapping[str, Any], version: int, *, copy: bool = False) -> None:
    """This sets the weights, and the version that their samples record. It must be called first.

    It is a collective, which every host calls from its main thread. The engine may alias `params`
    unless `copy` is set, so set it if sampling goes on after an update has donated them.
    """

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
    """This requests up to `budget` tokens after `context`. A later `step` resolves the future.

    If the context's parent is the last action of a sequence, the request continues that sequence.
    Otherwise it opens one, and releases the one that ends in the action `replaces`, if that is
    given. No prefix that is in the cache is computed again, so a fork is just another request.

    `begun` is what `cancel` returned for the same request, perhaps under other weights. The budget
    counts its tokens, and the result starts with them. Apart from rounding, the sample depends on
    the context and the 64-bit `seed`, and not on the rest of the batch, whose settings may differ.

    `top_logprobs` asks for that many of the likeliest tokens at each position. `ad_hoc` says that
    `stop` and `sampling` may never recur, as with a server's clients. The engine then compiles
    nothing for their values, and the sample is the same.
    """

  def peek(self, request: Future[Sample]) -> Sample:
    """This returns an unfinished request's tokens so far, with which its result will start."""

  def cancel(self, request: Future[Sample]) -> Sample:
    """This withdraws an unfinished request, frees its sequence, and returns its tokens so far."""

  def step(self, waiting: int = 0, *, max_tokens: int | None = None) -> None:
    """This prefills the new requests, decodes for a while, and resolves those that have finished.

    `waiting` counts the sequences whose next request may arrive meanwhile. The more there are,
    the sooner it returns. It samples at most `max_tokens` for each request, if that is given.
    """

  def release(self, context: Segment) -> None:
    """This frees the sequence whose last action is `context`."""

  def free_cache(self) -> None:
    """This drops every sequence and request, and frees the KV cache until it is next needed."""
