"""This module holds what the paged engine runs on the device: prefill and decoding.

Weights and caches are lists with an entry for each layer. A scan would copy each layer out of a
stacked array, and at one token for each row that costs as much as using the layer.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference import row_sampling
from agentrl_jax.inference.cache import Cache
from agentrl_jax.inference.engine import MAX_TOP_LOGPROBS
from agentrl_jax.inference.row_sampling import RowSampling
from agentrl_jax.inference.weights import Weights
from agentrl_jax.models import distribution, transformer
from agentrl_jax.models.attention.paged import PagedAttention
from agentrl_jax.models.compiling import Jit
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.sharding import constrain
from agentrl_jax.models.stationary import near_weights
from agentrl_jax.models.vision.inputs import ImageInputs
from agentrl_jax.text.stops import STOPPED

_Prediction = tuple[jax.Array, jax.Array]  # Log-probabilities [B, V], and their entropy [B].
DECODE_STEPS = 32  # One call of `decode` samples at most this many tokens in each row.
END_TOKENS = 8  # The device checks this many end tokens for a row whose stop has no automaton.


class DecodeState(NamedTuple):
  """This is the progress of each of the B rows. Most fields are [B] int32."""

  position: jax.Array  # This is the newest token's position.
  last_token: jax.Array  # That token is not in the cache yet.
  length: jax.Array  # The row's request has sampled this many tokens,
  limit: jax.Array  # and may sample this many. It is 0 in a row without a request.
  automaton_state: jax.Array  # This tracks the stop strings: see `text.stops`.
  context: jax.Array  # Rows with the same number here have the same tokens and settings.
  key: jax.Array  # [B, 2] uint32, the request's random key.
  sampling: RowSampling | None = None  # Without these, every row follows `Rules.sampling`.
  shift: jax.Array | None = None  # Under M-RoPE, the row's images have moved its positions so far.

  @property
  def live(self) -> jax.Array:
    """This mask, [B] bool, marks the rows that have tokens left to sample."""
    return (self.automaton_state != STOPPED) & (self.length < self.limit)

  @property
  def positions(self) -> jax.Array:
    """These are the newest tokens' positions, [B, 1], with -1 in a row that is not live."""
    return jnp.where(self.live, self.position, -1)[:, None]


class Progress(NamedTuple):
  """This is how far a call of `decode` has come. A row's outputs are valid while it was live."""

  state: DecodeState
  tokens: jax.Array  # [B, DECODE_STEPS]
  logprobs: jax.Array  # [B, DECODE_STEPS]
  entropies: jax.Array  # [B, DECODE_STEPS]
  step: jax.Array  # []
  idle: jax.Array  # [] the steps that sequences have spent waiting for the host, summed.
  goes_on: jax.Array  # [] bool
  # With `RowSampling`, these are the likeliest tokens' log-probabilities and ids, [B, steps, k].
  top: tuple[jax.Array, ...]

  @property
  def outputs(self) -> tuple[jax.Array, ...]:
    """These are the arrays to which each step adds a column."""
    return self.tokens, self.logprobs, self.entropies

  @classmethod
  def start(cls, state: DecodeState) -> "Progress":
    """This returns the progress before the first token, as NumPy arrays."""
    shape, zero = (len(state.key), DECODE_STEPS), np.int32(0)
    outputs = np.zeros(shape, np.int32), *np.zeros((2, *shape), np.float32)
    dtypes = (np.float32, np.int32) if state.sampling else ()
    top = tuple(np.zeros((*shape, MAX_TOP_LOGPROBS), dtype) for dtype in dtypes)
    return cls._make([state, *outputs, zero, zero, np.True_, top])


class Rules(NamedTuple):
  """These say how to sample, and when to return to the host.

  Rows that stop sit idle until the host serves them. Decoding returns once the idle steps add up to
  more than `patience` times the number of live rows.
  """

  automaton: jax.Array  # [states, token_count] the table of every stop.
  offsets: jax.Array  # [B] int32, the row of the table at which each row's automaton starts.
  end_tokens: jax.Array  # [B, END_TOKENS] int32. These stop a row too. The padding is -1.
  sampling: Sampling
  sequences: int  # This counts the rows in use, and the sequences whose next request may arrive.
  patience: float
  steps: int  # It returns after this many steps at the latest.


def _inputs(decoder: Decoder, non_layer: Params, state: DecodeState) -> tuple[jax.Array, ...]:
  """This returns the newest tokens' positions [B, 1], with their embeddings and rotations."""
  positions = state.positions
  turned = positions if state.shift is None else positions + state.shift[:, None]
  embedded = transformer.embed(decoder, non_layer, state.last_token[:, None], turned)
  return positions, *jax.lax.optimization_barrier(embedded)  # Or each head computes the sines.


def _predict(
  decoder: Decoder, non_layer: Params, x: jax.Array, sampling: Sampling | RowSampling
) -> _Prediction:
  """This applies the head to the last layer's output x [B, 1, width]."""
  hidden = near_weights(transformer.finish(decoder, non_layer, x), decoder.mesh, "width")[:, 0]
  table = transformer.output_table(non_layer)
  if isinstance(sampling, RowSampling):
    logprobs = row_sampling.log_distribution(decoder, hidden, table, sampling)
  else:
    logprobs = distribution.log_distribution(decoder, hidden, table, sampling)
  # Without the barrier, XLA would sum the entropy one element at a time where it is stored.
  return logprobs, jax.lax.optimization_barrier(distribution.entropy(logprobs))


def _sample(decoder: Decoder, predicted: _Prediction, progress: Progress, rules: Rules) -> Progress:
  """This draws each live row's next token. `Jit` chooses its options by the decoder."""
  state, live, (logprobs, entropy) = progress.state, progress.state.live, predicted
  is_random = jnp.asarray((state.sampling or rules.sampling).temperature > 0)
  token = jax.lax.cond(
    is_random.any(),
    jax.vmap(lambda key, count, row: distribution.draw(jax.random.fold_in(key, count), row)),
    lambda _, __, rows: rows.argmax(-1),
    jax.random.wrap_key_data(state.key, impl="threefry2x32"),
    state.length,
    logprobs,
  )
  top: tuple[jax.Array, ...] = ()
  if state.sampling:
    is_mixed = is_random.any() & (live & ~is_random).any()
    token = jax.lax.cond(
      is_mixed, lambda: jnp.where(is_random, token, logprobs.argmax(-1)), lambda: token
    )
    pairs = zip(progress.top, row_sampling.likeliest(logprobs, state.sampling), strict=True)
    top = tuple(old.at[:, progress.step].set(x) for old, x in pairs)
  new = token, jnp.take_along_axis(logprobs, token[:, None], 1)[:, 0], entropy
  outputs = (old.at[:, progress.step].set(x) for old, x in zip(progress.outputs, new, strict=True))
  matched, is_end = state.automaton_state, (token[:, None] == rules.end_tokens).any(1)
  after = jnp.where(is_end, STOPPED, rules.automaton[rules.offsets + matched, token])
  state = state._replace(
    position=state.position + live,
    last_token=jnp.where(live, token, state.last_token),
    length=state.length + live,
    automaton_state=jnp.where(live, after, matched),
  )
  step, idle = progress.step + 1, progress.idle + rules.sequences - live.sum()
  left = state.live.sum()
  goes_on = (left > 0) & (step < rules.steps) & (idle <= rules.patience * left)
  return Progress._make([state, *outputs, step, idle, goes_on, top])


class _Stages(NamedTuple):
  """These are the jitted stages of a decoding step's forward pass."""

  inputs: Any
  layer: Any
  predict: Any

  @classmethod
  def under(cls, jit: Callable[..., Any]) -> "_Stages":
    """This wraps each stage with `jit`."""
    layer = jit(transformer.apply_layer, static_argnums=0, donate_argnums=6)
    return cls(jit(_inputs, static_argnums=0), layer, jit(_predict, static_argnums=0))

  def forward(
    self,
    weights: Weights,
    sampling: Sampling,
    context: PagedAttention,
    cache: Cache,
    state: DecodeState,
  ) -> tuple[Cache, _Prediction]:
    """This caches each live row's newest token, and predicts the next. It donates `cache`."""
    decoder, cache = context.decoder, list(cache)
    positions, x, rotations = self.inputs(decoder, weights.non_layer, state)
    context = dataclasses.replace(context, positions=positions)
    for n, is_local in enumerate(transformer.local_layers(decoder)):
      layer = weights.layers[n]
      x, cache[n] = self.layer(decoder, layer, is_local, x, rotations, context, cache[n])
    return cache, self.predict(decoder, weights.non_layer, x, state.sampling or sampling)


_SEPARATE, _NESTED = _Stages.under(Jit), _Stages.under(jax.jit)
cached_layer = _SEPARATE.layer
_embed, _sample_separately = (Jit(f, static_argnums=0) for f in (transformer.embed, _sample))


def _forward_distinct(
  forward: Any, size: int, context: PagedAttention, cache: Cache, state: DecodeState
) -> tuple[Cache, _Prediction, jax.Array]:
  """This runs `forward` on only one live row of each context, `size` rows at a time.

  The others get copies of its keys, values and prediction. It also returns each row's source, [B].
  """
  count = len(state.live)
  index, is_same = jnp.arange(count), (state.context[:, None] == state.context) & state.live
  source = jnp.where(is_same, index, count - 1).min(1)
  is_source = state.live & (source == index)
  order = jnp.sort(
    jnp.pad(jnp.where(is_source, index, count), (0, -count % size), constant_values=count)
  )

  # Past the last source the state is zeros, which is not live.
  whole = jax.tree.map(lambda x: x.at[order].get(mode="fill", fill_value=0), (state, context.table))

  def visit(n: jax.Array, carry: tuple[Cache, _Prediction]) -> tuple[Cache, _Prediction]:
    part, table = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, n * size, size), whole)
    cache, new = forward(dataclasses.replace(context, table=table), carry[0], part)
    put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=n * size, axis=0)
    return cache, jax.tree.map(put, carry[1], new)

  empty = jnp.zeros((len(order), context.decoder.architecture.vocab_size)), jnp.zeros(len(order))
  cache, predicted = jax.lax.fori_loop(0, -(-is_source.sum() // size), visit, (cache, empty))
  context = dataclasses.replace(context, positions=state.positions)
  cache = [context.copy_tokens(layer, source) for layer in cache]
  place = (jnp.cumsum(is_source) - 1)[source]
  return cache, jax.tree.map(lambda x: x[place], predicted), source


@functools.partial(Jit, static_argnums=(0, 1), donate_argnums=3)
def decode(
  decoder: Decoder,
  distinct_rows: int,
  weights: Weights,
  cache: Cache,
  context: PagedAttention,
  progress: Progress,
  rules: Rules,
) -> tuple[Cache, Progress]:
  """This samples tokens in every live row, until the rules say to return. It donates `cache`.

  With `distinct_rows`, it computes equal contexts only once, and so many of them at a time.
  """
  forward = functools.partial(_NESTED.forward, weights, rules.sampling)

  def next_token(carry: tuple[Cache, Progress]) -> tuple[Cache, Progress]:
    (cache, progress), state = carry, carry[1].state
    if not distinct_rows:
      cache, predicted = forward(context, cache, state)
      return cache, _sample(decoder, predicted, progress, rules)
    cache, predicted, source = _forward_distinct(forward, distinct_rows, context, cache, state)
    progress = _sample(decoder, predicted, progress, rules)
    number = source * decoder.architecture.vocab_size + progress.state.last_token
    return cache, progress._replace(state=progress.state._replace(context=number))

  cache, progress = jax.lax.while_loop(lambda x: x[1].goes_on, next_token, (cache, progress))
  return cache, jax.tree.map(lambda x: constrain(x, decoder.mesh), progress)  # All hosts read it.


def decode_by_layer(
  weights: Weights, cache: Cache, context: PagedAttention, progress: Progress, rules: Rules
) -> tuple[Cache, Progress]:
  """This is `decode` with its loop on the host, so that a new shape compiles only one layer."""
  while progress.goes_on:
    cache, predicted = _SEPARATE.forward(weights, rules.sampling, context, cache, progress.state)
    progress = _sample_separately(context.decoder, predicted, progress, rules)
  return cache, progress


def prefill(
  decoder: Decoder,
  weights: Weights,
  cache: Cache,
  tokens: jax.Array,
  context: PagedAttention,
  images: ImageInputs | None = None,
) -> Cache:
  """This writes the keys and values of known tokens, [B, T], to the cache, which it donates.

  It is not jitted whole, so that a new shape compiles only one layer.
  """
  x, rotations = _embed(decoder, weights.non_layer, tokens, context.positions, images)
  cache, (*inner, last) = list(cache), transformer.local_layers(decoder)
  for n, is_local in enumerate(inner):
    x, cache[n] = cached_layer(
      decoder, weights.layers[n], is_local, x, rotations, context, cache[n]
    )
  return [
    *cache[:-1],
    _last_layer(decoder, weights.layers[-1], last, x, rotations, context, cache[-1]),
  ]


@functools.partial(Jit, static_argnums=0, donate_argnums=6)
def _last_layer(decoder: Decoder, *arguments: Any) -> Any:
  """This returns only the layer's cache, so the compiler drops all that comes after that."""
  return transformer.apply_layer(decoder, *arguments)[1]
