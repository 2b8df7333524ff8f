"""Batched decoding over a KV cache that lasts for whole episodes.

Each slot holds one conversation. Its newest token is not in the cache yet: it is the first
input of the next call. So reading a prompt or an observation never needs the vocabulary head.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.models import distribution, transformer
from agentrl_jax.models.attention import BLOCK, KVCache
from agentrl_jax.models.distribution import Sampling
from agentrl_jax.models.sharding import constrain, shard_count
from agentrl_jax.models.transformer import Decoder, Params
from agentrl_jax.text.stops import STOPPED

READ_BUCKETS = (4, 8, 16, 32, 64, 128)  # Longer inputs are read in pieces.


@dataclasses.dataclass(frozen=True)
class Sample:
  tokens: tuple[int, ...]
  logprobs: tuple[float, ...]
  entropies: tuple[float, ...]
  stopped: bool  # By an end token or a stop string, and not by the budget.


@dataclasses.dataclass(frozen=True)
class Slots:
  """Calls consume the state that they are given, and return the next one."""

  cache: KVCache
  lengths: np.ndarray  # [B] int32, tokens in the cache.
  newest: np.ndarray  # [B] int32


class Weights(NamedTuple):
  reading: Params  # Stacked, so that each bucket compiles quickly.
  decoding: Params  # Unstacked, so that each token is quick.


class Sampler:
  def __init__(
    self, decoder: Decoder, automaton: np.ndarray, max_tokens: int, max_turn_tokens: int
  ) -> None:
    """`automaton` is [states, token_count], from `text.stops.stop_automaton`."""
    self._decoder, self._max_turn_tokens = decoder, max_turn_tokens
    self._capacity = max_tokens + -max_tokens % BLOCK
    self._automaton = jnp.array(automaton)

  def weights(self, params: Params) -> Weights:
    return Weights(params, transformer.unstack(self._decoder, params))

  def start(
    self, weights: Weights, prompts: Sequence[tuple[int, ...]], slots: int, group_size: int
  ) -> Slots:
    """Puts `prompts` in the first slots, reading each distinct one once."""
    shards = shard_count(self._decoder.mesh, "batch")
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
    rows = slots // group_size if len(distinct) <= slots // group_size else slots
    rows, slots = rows + -rows % shards, slots + -slots % shards
    cache = _empty_cache(self._decoder, rows, self._capacity)
    cache = self._read(weights, cache, np.zeros(rows, np.int32), [p[:-1] for p in distinct])
    source = _padded([distinct[prompt] for prompt in prompts], slots)
    if len(distinct) < len(prompts) or rows < slots:
      cache = _copy_rows(self._decoder, cache, source)
    lengths = _padded([len(prompt) - 1 for prompt in prompts], slots)
    return Slots(cache, lengths, _padded([prompt[-1] for prompt in prompts], slots))

  def extend(self, weights: Weights, state: Slots, additions: Sequence[Sequence[int]]) -> Slots:
    """Appends tokens to the first slots. An empty addition leaves its slot alone."""
    texts = [[state.newest[slot], *tokens] for slot, tokens in enumerate(additions)]
    cache = self._read(weights, state.cache, state.lengths, [text[:-1] for text in texts])
    lengths = state.lengths + _padded([len(tokens) for tokens in additions], len(state.lengths))
    return Slots(cache, lengths, _padded([text[-1] for text in texts], len(lengths)))

  def sample(
    self,
    weights: Weights,
    state: Slots,
    budgets: Sequence[int],
    seeds: Sequence[int],
    sampling: Sampling,
  ) -> tuple[Slots, list[Sample]]:
    """One turn in each of the first slots, from a 64-bit seed. A budget of 0 sits it out."""
    slots = len(state.lengths)
    limits = np.minimum(_padded(budgets, slots), self._max_turn_tokens)
    self._check_room(state.lengths + limits)
    keys = _padded(seeds, slots, "<u8").view("<u4").reshape(slots, 2)
    cache, out = _decode(
      self._decoder,
      self._max_turn_tokens,
      weights.decoding,
      state.cache,
      (state.lengths, state.newest, limits, keys),
      self._automaton,
      sampling,
    )
    out = jax.device_get(out)
    samples = [
      Sample(
        tuple(out.tokens[slot, :count].tolist()),
        tuple(out.logprobs[slot, :count].tolist()),
        tuple(out.entropies[slot, :count].tolist()),
        bool(out.automaton_state[slot] == STOPPED),
      )
      for slot, count in enumerate(out.counts[: len(budgets)])
    ]
    return Slots(cache, state.lengths + out.counts, out.newest), samples

  def _read(
    self, weights: Weights, cache: KVCache, lengths: np.ndarray, texts: Sequence[Sequence[int]]
  ) -> KVCache:
    counts = _padded([len(text) for text in texts], len(lengths))
    self._check_room(lengths + counts)
    for start in range(0, counts.max(), READ_BUCKETS[-1]):
      size = next((b for b in READ_BUCKETS if b >= counts.max() - start), READ_BUCKETS[-1])
      tokens = np.zeros((len(lengths), size), np.int32)
      for row, text in zip(tokens, texts, strict=False):
        piece = text[start : start + size]
        row[: len(piece)] = piece
      offsets = np.arange(start, start + size, dtype=np.int32)
      positions = np.where(offsets < counts[:, None], lengths[:, None] + offsets, -1)
      cache = _read_piece(self._decoder, weights.reading, cache, tokens, positions)
    return cache

  def _check_room(self, lengths: np.ndarray) -> None:
    if lengths.max() > self._capacity:  # JAX would drop the write silently.
      raise ValueError(f"{lengths.max()} tokens do not fit a KV cache of {self._capacity}.")


def _padded(values: Sequence[int], size: int, dtype: str = "int32") -> np.ndarray:
  array = np.zeros(size, dtype)
  array[: len(values)] = np.array(values, dtype)
  return array


def _sharded(decoder: Decoder, cache: KVCache) -> KVCache:
  return jax.tree.map(lambda x: constrain(x, decoder.mesh, None, "batch", "heads"), cache)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty_cache(decoder: Decoder, rows: int, capacity: int) -> KVCache:
  a = decoder.architecture
  zeros = jnp.zeros((a.layers, rows, a.kv_heads, capacity, a.head_dim), decoder.dtype)
  return _sharded(decoder, KVCache(zeros, zeros))


@functools.partial(jax.jit, static_argnums=0)
def _copy_rows(decoder: Decoder, cache: KVCache, source: jax.Array) -> KVCache:
  return _sharded(decoder, jax.tree.map(lambda x: x[:, source], cache))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _read_piece(
  decoder: Decoder, weights: Params, cache: KVCache, tokens: jax.Array, positions: jax.Array
) -> KVCache:
  return _sharded(decoder, transformer.forward(decoder, weights, tokens, positions, cache)[1])


class _Decoding(NamedTuple):
  step: jax.Array  # [] int32
  newest: jax.Array  # [B] int32
  counts: jax.Array  # [B] int32, tokens sampled this turn.
  automaton_state: jax.Array  # [B] int32
  tokens: jax.Array  # [B, max_turn_tokens] int32, meaningful up to `counts`.
  logprobs: jax.Array  # [B, max_turn_tokens] float32
  entropies: jax.Array  # [B, max_turn_tokens] float32


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _decode(
  decoder: Decoder,
  max_turn_tokens: int,
  weights: Params,
  cache: KVCache,
  per_slot: tuple[jax.Array, ...],
  automaton: jax.Array,
  sampling: Sampling,
) -> tuple[KVCache, _Decoding]:
  lengths, newest, limits, key_data = per_slot
  keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
  table, token_count = transformer.output_table(weights), decoder.architecture.token_count

  def is_live(s: _Decoding) -> jax.Array:
    return (s.automaton_state != STOPPED) & (s.counts < limits)

  def next_token(carry: tuple[KVCache, _Decoding]) -> tuple[KVCache, _Decoding]:
    cache, s = carry
    live = is_live(s)
    positions = jnp.where(live, lengths + s.counts, -1)[:, None]
    hidden, cache = transformer.forward(decoder, weights, s.newest[:, None], positions, cache)
    logprobs = distribution.log_distribution(hidden[:, 0], table, token_count, sampling)
    token = jax.lax.cond(
      sampling.temperature > 0,
      jax.vmap(lambda key, row: distribution.draw(jax.random.fold_in(key, s.step), row)),
      lambda _, rows: rows.argmax(-1),
      keys,
      logprobs,
    )
    return _sharded(decoder, cache), _Decoding(
      step=s.step + 1,
      newest=jnp.where(live, token, s.newest),
      counts=s.counts + live,
      automaton_state=jnp.where(live, automaton[s.automaton_state, token], s.automaton_state),
      tokens=s.tokens.at[:, s.step].set(token),
      logprobs=s.logprobs.at[:, s.step].set(jnp.take_along_axis(logprobs, token[:, None], 1)[:, 0]),
      entropies=s.entropies.at[:, s.step].set(distribution.entropy(logprobs)),
    )

  zeros, buffer = jnp.zeros_like(lengths), jnp.zeros((len(lengths), max_turn_tokens))
  start = _Decoding(jnp.int32(0), newest, zeros, zeros, buffer.astype(jnp.int32), buffer, buffer)
  return jax.lax.while_loop(lambda carry: is_live(carry[1]).any(), next_token, (cache, start))
