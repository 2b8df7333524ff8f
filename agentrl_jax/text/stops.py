"""This module finds stop strings and end tokens, by a table for the device or on the host."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from agentrl_jax.text.thoughts import CLOSE, OPEN

STOPPED = 1  # The absorbing state. A turn starts in state 0,
THINKING = 2  # or in this one if the chat template has opened a thought.
AFTER_THOUGHT = THINKING + len(CLOSE)  # The states from THINKING up to this are inside a thought.
_IN_CALL = AFTER_THOUGHT + 1


def stop_automaton(
  pieces: Sequence[bytes], stop_strings: Sequence[str], end_tokens: Collection[int]
) -> np.ndarray:
  """This returns the transition table [states, vocabulary] int32, which gives each next state.

  A stop string may span tokens or end inside one. It does not count inside a thought, or in the
  white space after one. `<think>` opens no thought inside the tags that a stop string closes.
  """
  targets, rows = _targets(stop_strings), {STOPPED: [STOPPED] * 256}
  rows |= _matcher(targets[THINKING], THINKING, THINKING + 1)
  rows |= _matcher(targets[_IN_CALL], _IN_CALL, _IN_CALL + 1)
  rows |= _matcher(targets[0], 0, max(rows) + 1)
  rows[AFTER_THOUGHT] = [
    AFTER_THOUGHT if bytes([byte]).isspace() else state for byte, state in enumerate(rows[0])
  ]
  after_byte = np.array([rows[state] for state in range(len(rows))], np.int32)

  lengths = np.array([len(piece) for piece in pieces])
  starts = np.cumsum(lengths) - lengths
  all_bytes = np.frombuffer(b"".join(pieces), np.uint8)
  table = np.repeat(np.arange(len(after_byte), dtype=np.int32)[:, None], len(pieces), axis=1)
  for offset in range(lengths.max()):
    [tokens] = np.nonzero(lengths > offset)
    table[:, tokens] = after_byte[table[:, tokens], all_bytes[starts[tokens] + offset]]
  table[:, [token for token in end_tokens if token < len(pieces)]] = STOPPED
  return table


class StopMatcher:
  """A stop matcher ends one sample where `stop_automaton` would, and costs nothing to build.

  Its states are those of the automaton in which no string is partly matched. It keeps the latest
  bytes in place of the others.
  """

  def __init__(
    self, pieces: Sequence[bytes], stop_strings: Sequence[str], end_tokens: Collection[int]
  ) -> None:
    if not all(stop_strings):
      raise ValueError("A stop string must not be empty.")
    self._pieces, self._end_tokens, self._targets = pieces, end_tokens, _targets(stop_strings)
    self._strings = {state: tuple(ends) for state, ends in self._targets.items()}
    self._longest, self._latest = max(len(CLOSE), *map(len, self._strings[0])), b""

  def read(self, state: int, tokens: Sequence[int]) -> tuple[int, int]:
    """This reads the next tokens up to a stop, and returns the new state and how many it read."""
    for count, token in enumerate(tokens, 1):
      for byte in self._pieces[token]:
        state = self._after(state, bytes([byte]))
      if state == STOPPED or token in self._end_tokens:
        return STOPPED, count
    return state, len(tokens)

  def _after(self, state: int, byte: bytes) -> int:
    if state == AFTER_THOUGHT:
      state, self._latest = AFTER_THOUGHT if byte.isspace() else 0, b""
    if state in (STOPPED, AFTER_THOUGHT):
      return state
    latest = self._latest = (self._latest + byte)[-self._longest :]
    if not latest.endswith(self._strings[state]):
      return state
    self._latest = b""
    return min(target for end, target in self._targets[state].items() if latest.endswith(end))


def _targets(stop_strings: Sequence[str]) -> dict[int, dict[bytes, int]]:
  """This maps each state in which a search starts to its strings, and the states they lead to."""
  stops, close = {stop.encode(): STOPPED for stop in stop_strings}, CLOSE.encode()
  openers = {b"<" + stop[2:]: _IN_CALL for stop in stops if stop.startswith(b"</")}
  return {
    0: openers | {OPEN.encode(): THINKING} | stops,
    THINKING: {close: stops.get(close, AFTER_THOUGHT)},
    _IN_CALL: stops,
  }


def _matcher(ends: Mapping[bytes, int], start: int, unused: int) -> dict[int, list[int]]:
  """This returns each state's next state for each byte, in a search for the strings of `ends`.

  A state is the longest suffix of the text so far that begins one of the strings. The empty suffix
  is state `start`, the others are numbered from `unused`, and a whole string leads to its target.
  """
  prefixes = sorted({text[:n] for text in ends for n in range(1, len(text))})
  states = {b"": start} | {prefix: i for i, prefix in enumerate(prefixes, start=unused)}

  def after(text: bytes) -> int:
    suffixes = [text[n:] for n in range(len(text) + 1)]
    found = [ends[suffix] for suffix in suffixes if suffix in ends]
    return min(found) if found else next(states[s] for s in suffixes if s in states)

  used = {byte for text in ends for byte in text}
  return {
    state: [after(prefix + bytes([byte])) if byte in used else start for byte in range(256)]
    for prefix, state in states.items()
  }
