"""This module decides which sequences are in the KV cache, and what must be prefilled for them.

A sequence's newest token is never in the cache: it is the first input of the next decoding step. So
a prefill never needs the vocabulary head.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentrl_jax.core.images import Media
from agentrl_jax.inference.pages import Key, Page, PagePool


@dataclasses.dataclass(eq=False, slots=True)
class CachedSequence:
  """A cached sequence is a context with all that has been sampled and observed in it so far."""

  tokens: list[int]
  max_new_tokens: int = 0  # The next step may sample this many. It is 0 without a request.
  pages: list[Page] = dataclasses.field(default_factory=list)
  cached: int = 0  # The pages hold this many of the tokens.
  published: int = 0  # This many of the pages are full, and other sequences can find them.
  media: Sequence[Media] = ()  # Their tokens have negative ids: see `images.appended`.

  @property
  def table(self) -> list[int]:
    """This lists the places of its pages in the cache."""
    return [page.index for page in self.pages]


class Schedule(NamedTuple):
  """A schedule lists the device's work for one step, in the order in which it must be done."""

  prefills: list[tuple[CachedSequence, int]]  # A sequence, and the first position to compute.
  copies: list[tuple[Page, Page]]  # These partly filled pages are copied, from and to.
  running: list[CachedSequence]  # These are decoded.


class Scheduler:
  """A scheduler gives pages to the sequences that have a request, the oldest sequence first.

  When pages run out it evicts the youngest. They wait, and then compute again whatever is no longer
  in the cache. The pool must be able to hold the longest sequence and one more page.

  The pages of a `recurrent` model hold the state after their last token, and cannot be cut back.
  """

  def __init__(self, pool: PagePool, page_size: int, slots: int, recurrent: bool = False) -> None:
    self.pool, self._size, self._slots, self._recurrent = pool, page_size, slots, recurrent
    self._sequences: dict[CachedSequence, None] = {}  # The oldest comes first.
    self.evictions = 0

  def open(self, tokens: Iterable[int]) -> CachedSequence:
    """This starts a sequence, which has no pages until it is scheduled."""
    self._sequences[sequence := CachedSequence(list(tokens))] = None
    return sequence

  def close(self, sequence: CachedSequence) -> None:
    """This forgets a sequence. Its pages can still be found until their places are needed."""
    del self._sequences[sequence]
    self._unload(sequence)

  def schedule(self) -> Schedule:
    """This plans a step, which decodes at least one sequence if any has a request."""
    schedule = Schedule([], [], [])
    for sequence in self._sequences:
      if len(schedule.running) == self._slots:
        break
      if sequence.max_new_tokens and not self._load(sequence, schedule):
        break
    self.pool.release(*(source for source, _ in schedule.copies))
    if self._recurrent:  # Decoding is about to move the states of partly filled pages on.
      for sequence, _ in schedule.prefills:
        self.pool.withdraw(*sequence.pages[sequence.published :])
    return schedule

  def decoded(self, sequence: CachedSequence, *, overshot: bool = False) -> None:
    """This notes that a step has added to a sequence's tokens, and frees pages reserved in vain.

    With `overshot`, the device went on to further tokens, which the sequence has not kept.
    """
    sequence.cached = len(sequence.tokens) - 1
    if overshot and self._recurrent:
      sequence.cached -= sequence.cached % self._size
    if len(sequence.pages) > (used := -(-sequence.cached // self._size)):
      self.pool.release(*sequence.pages[used:])
      del sequence.pages[used:]
    self._share_full_pages(sequence)

  def whole_key(self, sequence: CachedSequence) -> Key:
    """This returns a key that scheduled sequences have in common only if their tokens are equal."""
    n = sequence.published
    return sequence.pages[n - 1] if n else None, tuple(sequence.tokens[n * self._size :])

  def _load(self, sequence: CachedSequence, schedule: Schedule) -> bool:
    """This finds or allocates all the pages that a sequence needs, and says whether it could."""
    pool, size, pages, known = self.pool, self._size, sequence.pages, len(sequence.tokens) - 1
    self._share_full_pages(sequence)
    # The full pages that can be found have been, so only a partly filled one can be a source.
    is_whole = sequence.cached == known
    source = None if is_whole else pool.find(self._key(sequence, sequence.published))
    missing = -(-(known + sequence.max_new_tokens) // size) - len(pages)
    if pool.available < missing and not self._make_room(missing, sequence, not schedule.running):
      pool.release(*filter(None, [source]))
      return False
    pages += [pool.allocate() for _ in range(missing)]
    if source:
      schedule.copies.append((source, pages[sequence.published]))
    elif not is_whole:
      schedule.prefills.append((sequence, sequence.cached))
      # Later sequences may read these at once, because prefills run in the order of the schedule.
      for n in range(sequence.published, -(-known // size)):
        pool.publish(self._key(sequence, n), pages[n])
    sequence.cached, sequence.published = known, known // size
    schedule.running.append(sequence)
    return True

  def _make_room(self, pages: int, sequence: CachedSequence, is_first: bool) -> bool:
    """This evicts younger sequences, and if that frees too few pages, the sequence itself.

    The first to be scheduled may evict older ones too. Those are idle, and could block it for ever.
    """
    for victim in reversed(self._sequences):
      if victim is sequence and is_first:
        continue
      self.evictions += bool(victim.pages)
      self._unload(victim)
      if victim is sequence or self.pool.available >= pages:
        return victim is not sequence
    raise ValueError(f"The pool is too small for a sequence of {len(sequence.tokens)} tokens.")

  def _share_full_pages(self, sequence: CachedSequence) -> None:
    """This takes each next full page from the pool if it is there, or else publishes its own."""
    pool, pages = self.pool, sequence.pages
    while (end := (sequence.published + 1) * self._size) < len(sequence.tokens):
      if found := pool.find(key := self._key(sequence, n := sequence.published)):
        pool.release(*pages[n : n + 1])
        pages[n : n + 1], sequence.cached = [found], max(sequence.cached, end)
      elif sequence.cached >= end:
        pool.publish(key, pages[sequence.published])
      else:
        return
      sequence.published += 1

  def _key(self, sequence: CachedSequence, n: int) -> Key:
    end = min((n + 1) * self._size, len(sequence.tokens) - 1)
    return sequence.pages[n - 1] if n else None, tuple(sequence.tokens[n * self._size : end])

  def _unload(self, sequence: CachedSequence) -> None:
    self.pool.release(*sequence.pages)
    sequence.pages, sequence.cached, sequence.published = [], 0, 0
