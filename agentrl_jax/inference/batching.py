"""This module lays out the sequences of a step as arrays of a few shapes, to bound compilations."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from agentrl_jax.core.images import Tile
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference.decoding import END_TOKENS, DecodeState
from agentrl_jax.inference.engine_config import EngineConfig
from agentrl_jax.inference.images import image_inputs
from agentrl_jax.inference.pages import Key, Page
from agentrl_jax.inference.requests import Request
from agentrl_jax.inference.row_sampling import RowSampling
from agentrl_jax.inference.scheduler import CachedSequence
from agentrl_jax.models.attention.paged import PagedAttention, SharedPrefixes
from agentrl_jax.models.vision.inputs import ImageInputs, shift_after

CHUNK_SIZES = (8, 32)  # A prefill cuts all its texts into chunks of one of these lengths.
_GROUP_ROWS = 8  # Up to this many rows read a shared prefix together.


def prefill_batches(
  config: EngineConfig,
  prefills: Sequence[tuple[CachedSequence, int]],
  features: Mapping[Tile, np.ndarray] = {},
) -> Iterator[tuple[np.ndarray, PagedAttention, ImageInputs | None]]:
  """This yields tokens [B, T] with their attention context, for each sequence from its position.

  If a sequence has images, the batch also has their inputs, from the tiles' `features`.
  """

  def cut(size: int) -> list[tuple[int, int, int]]:
    # A recurrent model's state is stored at the end of each page, so no chunk may run past one.
    reach = config.page_size if config.is_recurrent else config.table_width * config.page_size
    return [
      (n, start, min(start + size, page + reach, sequence.cached))
      for n, (sequence, first) in enumerate(prefills)
      for page in range(first - first % reach, sequence.cached, reach)
      for start in range(max(page, first), min(page + reach, sequence.cached), size)
    ]

  # Attention is faster on long chunks, so they may bring a little more padding.
  short, long = map(cut, CHUNK_SIZES)
  is_long = len(long) * CHUNK_SIZES[1] <= 1.15 * len(short) * CHUNK_SIZES[0]
  chunks, size, sizes = long if is_long else short, CHUNK_SIZES[is_long], config.prefill_sizes
  while chunks:
    rows = max(n for n in sizes if n <= max(1.15 * len(chunks) * size, sizes[0])) // size
    batch, chunks = chunks[:rows], chunks[rows:]
    tokens, spans = np.zeros((rows, size), np.int32), np.zeros((rows, 2), np.int32)
    sequences = [prefills[n][0] for n, _, _ in batch]
    for row, (sequence, (_, start, end)) in enumerate(zip(sequences, batch, strict=True)):
      spans[row] = start, end
      own = sequence.tokens[start:end]
      tokens[row, : end - start] = [max(token, 0) for token in own] if sequence.media else own
    positions = spans[:, :1] + np.arange(size, dtype=np.int32)
    positions[positions >= spans[:, 1:]] = -1
    images = None
    if any(sequence.media for sequence in sequences):
      shown = [(prefills[n][0].media, start, end) for n, start, end in batch]
      images = image_inputs(config.decoder, features, shown, tokens.shape)
    yield tokens, config.attention(positions, _table(config, sequences, rows)), images


def decoding_context(config: EngineConfig, sequences: Sequence[CachedSequence]) -> PagedAttention:
  """This returns the attention context of a batch with these sequences in its first rows.

  Each decoding step fills in the positions.
  """
  rows = min(n for n in config.batch_sizes if n >= len(sequences))
  shared = _shared_prefixes(sequences, rows, config.page_size) if config.by_layer else None
  return config.attention(np.zeros((rows, 1), np.int32), _table(config, sequences, rows), shared)


def decoding_state(
  config: EngineConfig, running: Sequence[tuple[CachedSequence, Key, Request]], rows: int
) -> DecodeState:
  """This returns the state of a batch, given each first row's sequence, whole key and request.

  The state holds each row's settings, unless all share ones that have a program of their own.
  """
  sequences, keys, requests = zip(*running, strict=True)

  def column(values: list[int], dtype: Any = np.int32) -> Any:
    return np.array(values + [0] * (rows - len(values)), dtype)

  first, sampling = requests[0].sampling, None
  is_uniform = all(
    (each.sampling is first or each.sampling == first) and not (each.ad_hoc or each.top_count)
    for each in requests
  )
  contexts: Sequence[Key | tuple[Key, Sampling]] = keys
  if not (is_uniform and config.compiles_for(first)):
    sampling = RowSampling.of([(each.sampling, each.top_count > 0) for each in requests], rows)
    contexts = [(key, each.sampling) for key, each in zip(keys, requests, strict=True)]
  numbers: dict[Any, int] = {}
  shift, a = None, config.decoder.architecture
  if a.tower and a.rotary.sections:
    shift = column([sum(shift_after(a.tower, x) for x in each.media) for each in sequences])
  seeds = column([request.seed for request in requests], np.uint64)
  random_keys: Any = np.stack(np.divmod(seeds, 1 << 32), 1).astype(np.uint32)
  return DecodeState(
    position=column([sequence.cached for sequence in sequences]),
    last_token=column([sequence.tokens[-1] for sequence in sequences]),
    length=column([len(request.tokens) for request in requests]),
    limit=column([request.limit for request in requests]),
    automaton_state=column([0 if each.matcher else each.automaton_state for each in requests]),
    context=column([numbers.setdefault(context, len(numbers)) for context in contexts]),
    key=random_keys,
    sampling=sampling,
    shift=shift,
  )


def stop_columns(config: EngineConfig, requests: Sequence[Request], rows: int) -> tuple[Any, Any]:
  """This returns the `offsets` and `end_tokens` of `Rules`, for requests in the first rows."""
  offsets, end_tokens = np.zeros(rows, np.int32), np.full((rows, END_TOKENS), -1, np.int32)
  offsets[: len(requests)] = [request.offset for request in requests]
  for row, request in enumerate(requests):
    if request.matcher:  # It checks every end token, and the device only saves it some work.
      possible = (token for token in request.stop.tokens if 0 <= token < len(config.stops.pieces))
      ends = list(itertools.islice(possible, END_TOKENS))
      end_tokens[row, : len(ends)] = ends
  return offsets, end_tokens


def page_copies(config: EngineConfig, copies: Sequence[tuple[Page, Page]]) -> np.ndarray:
  """This returns the sources and targets, [2, n], with the last copy repeated as padding."""
  pairs = [(source.index, target.index) for source, target in copies]
  count = min(n for n in config.batch_sizes if n >= len(pairs))
  return np.array(pairs + pairs[-1:] * (count - len(pairs)), np.int32).T


def _table(config: EngineConfig, sequences: Sequence[CachedSequence], rows: int) -> np.ndarray:
  table = np.zeros((rows, config.table_width), np.int32)
  for row, sequence in zip(table, sequences, strict=False):
    row[: len(sequence.pages)] = sequence.table
  return table


def _shared_prefixes(
  sequences: Sequence[CachedSequence], rows: int, page_size: int
) -> SharedPrefixes | None:
  """This groups the rows by the last page that each has in common with another, if any do."""
  readers = collections.Counter(page for sequence in sequences for page in sequence.pages)
  by_page = collections.defaultdict[Page, list[int]](list)
  place, length = np.zeros((2, rows), np.int32)
  for row, sequence in enumerate(sequences):
    if count := sum(readers[page] > 1 for page in sequence.pages):
      by_page[sequence.pages[count - 1]].append(row)
      length[row] = count * page_size
  most = _GROUP_ROWS
  groups = [own[n : n + most] for own in by_page.values() for n in range(0, len(own), most)]
  if not groups:
    return None
  members = np.full((1 << (len(groups) - 1).bit_length(), most), groups[0][0], np.int32)
  for index, group in enumerate(groups):
    members[index] = group + group[:1] * (most - len(group))
    place[group] = index * most + np.arange(len(group))
  arrays: Any = members, place, length
  return SharedPrefixes(*arrays)
