"""This module keeps the automata of the stops that recur, in one table for the device."""

from collections.abc import Sequence

import numpy as np

from agentrl_jax.inference.engine import Stop
from agentrl_jax.text.stops import stop_automaton

MAX_COMPILED_STOPS = 16


class StopCompiler:
  """A stop compiler appends the automaton of each new `Stop` to its table, up to a limit.

  An automaton has a row of the vocabulary's size for each state, and decoding is compiled again
  whenever the table grows. So it pays only for stops that recur, such as an environment's.
  """

  def __init__(self, pieces: Sequence[bytes]) -> None:
    self.pieces = pieces
    # This is [states, token_count] int32. Its first row is an automaton that never stops.
    self.table = np.zeros((1, len(pieces)), np.int32)
    self._offsets: dict[tuple[tuple[str, ...], frozenset[int]], int] = {}

  def compile(self, stop: Stop) -> int:
    """This returns the row at which a stop's automaton starts, or 0 if there is no room for it."""
    key = stop.strings, stop.tokens
    if key not in self._offsets and len(self._offsets) < MAX_COMPILED_STOPS:
      offset = len(self.table)
      self.table = np.concatenate([self.table, stop_automaton(self.pieces, *key)])
      self._offsets[key] = offset
    return self._offsets.get(key, 0)
