"""This module packs episodes into rows in which a shared prefix appears only once.

Sorting token sequences puts their prefix tree in depth-first order, so shared prefixes are found
from the tokens themselves. They include a group's prompt, a system message common to all groups,
and whatever episodes of a group happened to sample alike.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import Tile
from agentrl_jax.core.records import Episode, Segment
from agentrl_jax.models.head import CHUNK, LARGE_CHUNK
from agentrl_jax.models.sharding import ROW_BLOCK
from agentrl_jax.models.vision.inputs import ImageInputs
from agentrl_jax.text.chat import CANNOT_SEE

SMALLEST_BUCKET = 4 * ROW_BLOCK  # Less padding than this is not worth a compilation.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MicroBatch:
  """A micro-batch is R rows of T tokens, which hold some of the E episodes, each of them whole.

  All its arrays are int32. A row has room for P targets.
  """

  tokens: np.ndarray  # [R, T]
  positions: np.ndarray  # [R, T] depth in the tree.
  subtree_end: np.ndarray  # [R, T] token j sees token i when i <= j < subtree_end[i].
  targets: np.ndarray  # [R, P] the row's distinct policy tokens, then padding.
  predictors: np.ndarray  # [R, P] where in the row the output that predicts each target is.
  places: np.ndarray  # [R, P] where in the row each target itself is.
  target_count: np.ndarray  # [] the most targets in a row.
  slots: np.ndarray  # [E, L] each policy token's index in targets.ravel(); -1 if not here.
  routing: np.ndarray | None = None  # [R, T, sparse layers, k] int16: see `routing.with_routing`.
  images: ImageInputs | None = None  # See `images.with_images`.


@dataclasses.dataclass(frozen=True)
class _Path:
  """A path is a token sequence from a root to the end of an action, with its trained tokens."""

  tokens: np.ndarray  # [length] from a root to the end of an action.
  acted: np.ndarray  # [n] indices of the policy tokens that are trained through this path.
  columns: np.ndarray  # [n] their indices among the episode's policy tokens.


def _paths(episode: Episode, ids: Mapping[Tile, int]) -> list[_Path]:
  """This returns an episode's paths. There is one, unless a turn does not extend the one before.

  Each action is trained through just one of the paths that hold it.
  """
  columns: dict[Segment, range] = {}
  count = 0
  for turn in episode.turns:
    columns[turn.action] = range(count, count := count + len(turn.action.tokens))
  paths = []
  while columns:
    tokens: list[int] = []
    acted: list[int] = []
    taken: list[int] = []
    for segment in next(reversed(columns)).path():
      if segment in columns:
        acted += range(len(tokens), len(tokens) + len(segment.tokens))
        taken += columns.pop(segment)
      first = len(tokens)
      tokens += segment.tokens
      for tile, start, length in segment.media:
        if tile not in ids:
          raise InputError(CANNOT_SEE)
        tokens[first + start : first + start + length] = [ids[tile]] * length
    paths.append(_Path(*[np.array(x, np.int32) for x in (tokens, acted, taken)]))
  if len(paths) > 1 and any(turn.feedback.follows for turn in episode.turns):
    paths.sort(key=lambda path: path.tokens.tobytes())  # Branches were sampled in any order.
  return paths


def _shared_length(a: np.ndarray, b: np.ndarray) -> int:
  length = min(len(a), len(b))
  [differences] = (a[:length] != b[:length]).nonzero()
  return int(differences[0]) if len(differences) else length


_NOTHING = np.zeros(0, np.int32)


@dataclasses.dataclass
class _Row:
  """A row collects paths, each with its episode and the length it shares with the previous path."""

  entries: list[tuple[int, _Path, int]] = dataclasses.field(default_factory=list)
  length: int = 0

  def length_with(self, paths: Sequence[_Path]) -> int:
    """This returns the length that the row would have with these further paths."""
    tokens = [self.entries[-1][1].tokens if self.entries else _NOTHING, *(x.tokens for x in paths)]
    return self.length + sum(len(b) - _shared_length(a, b) for a, b in itertools.pairwise(tokens))

  def try_add(self, episode: int, paths: Sequence[_Path], limit: int) -> bool:
    """This adds all of an episode's paths if they fit, and says whether they did.

    An empty row takes any episode.
    """
    previous = self.entries[-1][1].tokens if self.entries else _NOTHING
    entries, length = [], self.length
    for path in paths:
      shared = _shared_length(previous, path.tokens)
      entries.append((episode, path, shared))
      previous, length = path.tokens, length + len(path.tokens) - shared
    if self.entries and length > limit:
      return False
    self.entries += entries
    self.length = length
    return True


def row_length(needed: int, limit: int, smallest: int = SMALLEST_BUCKET) -> int:
  """This rounds a row's length up to a bucket, so that few shapes are compiled.

  The buckets are the quarters of `limit`, unless those are below `smallest`, and its doublings.
  """
  if needed > limit:
    return limit << ((needed - 1) // limit).bit_length()
  return min(_round_up(needed, max(_round_up(limit // 4, ROW_BLOCK), smallest)), limit)


def _round_up(value: int, multiple: int) -> int:
  return value + -value % multiple


def pack(
  episodes: Sequence[Episode],
  shape: tuple[int, int],
  rows: int,
  limit: int,
  smallest: int = SMALLEST_BUCKET,
  groups: np.ndarray | None = None,
  tiles: Sequence[Tile] = (),
) -> list[MicroBatch]:
  """This packs episodes into micro-batches of `rows` rows, each of up to `limit` tokens.

  `shape` is (E, L). The limit doubles until the longest episode fits. `smallest` is the shortest
  bucket of row lengths. With the episodes' `groups` [E], a group that fits one row is not split.
  The placeholders of the `tiles` get the ids -1, -2 and so on, which keep different images apart.
  """
  ids = {tile: -1 - n for n, tile in enumerate(tiles)}
  paths = {index: _paths(episode, ids) for index, episode in enumerate(episodes) if episode.turns}
  order = sorted(paths, key=lambda index: paths[index][0].tokens.tobytes())
  runs = [order]
  if groups is not None:
    firsts = {group: place for place, group in reversed(list(enumerate(groups[order])))}
    order.sort(key=lambda index: firsts[groups[index]])
    runs = [list(run) for _, run in itertools.groupby(order, groups.__getitem__)]
  longest = max((len(path.tokens) for own in paths.values() for path in own), default=0)
  limit = max(limit, row_length(longest, limit))

  def fill(limit: int) -> list[_Row]:
    filled = [_Row()]
    for run in runs:
      own = [path for index in run for path in paths[index]] if filled[-1].entries else []
      if own and filled[-1].length_with(own) > limit >= _Row().length_with(own):
        filled.append(_Row())
      for index in run:
        while not filled[-1].try_add(index, paths[index], limit):
          filled.append(_Row())
    return filled if order else []

  filled = fill(limit)
  if len(filled) < rows:  # Try shorter rows, so that every device has one.
    attempts = (fill(limit * quarters // 4) for quarters in (1, 2, 3))
    filled = next((attempt for attempt in attempts if len(attempt) <= rows), filled)
  filled.sort(key=lambda row: -row.length)
  return [
    _micro_batch(
      filled[start : start + rows], shape, rows, row_length(filled[start].length, limit, smallest)
    )
    for start in range(0, len(filled), rows)
  ]


def widest(shape: tuple[int, int], rows: int, limit: int, longest: int) -> MicroBatch:
  """This returns an empty micro-batch of the largest shape that `pack` can give.

  It assumes that no episode has more than `longest` tokens.
  """
  return _micro_batch([], shape, rows, max(limit, row_length(longest, limit)))


def _place(row: _Row) -> Iterator[tuple[int, _Path, np.ndarray, int]]:
  """This yields each episode, its path, the path's indices in the row and the row's end so far."""
  places, end = _NOTHING, 0
  for episode, path, shared in row.entries:
    start, end = end, end + len(path.tokens) - shared
    places = np.concatenate([places[:shared], np.arange(start, end)])
    yield episode, path, places, end


def _micro_batch(
  filled: Sequence[_Row], shape: tuple[int, int], rows: int, length: int
) -> MicroBatch:
  room = _round_up(length, CHUNK if length < LARGE_CHUNK else LARGE_CHUNK)
  tokens, positions = np.zeros((2, rows, length), np.int32)
  targets, predictors, own = np.zeros((3, rows, room), np.int32)
  subtree_end = np.tile(np.arange(1, length + 1, dtype=np.int32), (rows, 1))
  slots, most = np.full(shape, -1, np.int32), 0
  for r, row in enumerate(filled):
    episodes, paths, by_path, ends = zip(*_place(row), strict=True)
    places, sizes = np.concatenate(by_path), np.array([len(each) for each in by_path])
    depths = np.arange(len(places)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    tokens[r, places], positions[r, places] = np.concatenate([p.tokens for p in paths]), depths
    np.maximum.at(subtree_end[r], places, np.repeat(np.array(ends, np.int32), sizes))
    acted = np.concatenate([each[path.acted] for each, path in zip(by_path, paths, strict=True)])
    parent, is_target = np.zeros(length, np.int32), np.zeros(length, bool)
    parent[places], is_target[acted] = np.where(depths, np.roll(places, 1), 0), True
    rank, count = np.cumsum(is_target) - 1, is_target.sum()
    targets[r, :count], predictors[r, :count] = tokens[r, is_target], parent[is_target]
    own[r, :count], most = np.flatnonzero(is_target), max(most, count)
    owners = np.repeat(episodes, [len(path.columns) for path in paths])
    slots[owners, np.concatenate([path.columns for path in paths])] = r * room + rank[acted]
  count = np.array(most, np.int32)
  return MicroBatch(tokens, positions, subtree_end, targets, predictors, own, count, slots)
