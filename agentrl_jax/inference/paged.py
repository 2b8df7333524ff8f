"""This module implements `Engine` on a paged KV cache, with continuous batching."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import Tile
from agentrl_jax.core.records import Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference import batching, cache, decoding, images, row_sampling
from agentrl_jax.inference.decoding import DECODE_STEPS
from agentrl_jax.inference.engine import Engine, Sample, Stop
from agentrl_jax.inference.engine_config import EngineConfig
from agentrl_jax.inference.pages import PagePool
from agentrl_jax.inference.requests import Request
from agentrl_jax.inference.scheduler import CachedSequence, Schedule, Scheduler
from agentrl_jax.inference.weights import sampler_weights
from agentrl_jax.models.compiling import on_one_cpu
from agentrl_jax.models.sharding import sharding_for
from agentrl_jax.models.vision.features import FeatureCache
from agentrl_jax.models.vision.tower import TOWER
from agentrl_jax.text.chat import CANNOT_SEE
from agentrl_jax.text.stops import STOPPED

_log = logging.getLogger(__name__)
_ROUTED_TOKENS = 1024  # The routing of so many tokens is read at a time.


class PagedEngine(Engine):
  """The paged engine schedules requests on the host, and prefills and decodes on the device.

  Equal prefixes are prefilled and stored once. An instance costs nothing until it loads weights,
  and its cache grows with the tokens in use, so a run can keep one for each version of the weights.

  The first few stops and settings that are not `ad_hoc` are compiled in. For all others, the
  settings are inputs of one program, and the host finds the stop strings after each step and drops
  the tokens that follow them. So compilations are bounded, whatever the requests ask for.
  """

  def __init__(self, config: EngineConfig) -> None:
    self._config, self.capacity = config, config.slots

  @property
  def pages_in_use(self) -> int:
    return self.scheduler.pool.in_use

  def load(self, params: Mapping[str, Any], version: int, *, copy: bool = False) -> None:
    self._weights, self._version = sampler_weights(self._config.decoder, params, copy=copy), version
    if TOWER in self._weights.non_layer:
      self._features = FeatureCache.of(self._config.decoder, params)
    self.free_cache()

  def free_cache(self) -> None:
    config = self._config
    pool = PagePool(config.first_pages, config.usable_pages)
    self.scheduler = Scheduler(pool, config.page_size, config.slots, config.is_recurrent)
    self._cache: cache.Cache = [None] * config.decoder.architecture.layers
    self._pages = 0  # The cache on the device has this many.
    self._automaton: Any = ()  # This is the device's copy of the table of stops.
    self._requests: dict[CachedSequence, Request] = {}  # The unfinished ones,
    self._sequences: dict[Future[Sample], CachedSequence] = {}  # and their sequences.
    self._idle: dict[Segment, CachedSequence] = {}  # Each other sequence, by its last action.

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
    sequence = self._idle.get(context.parent) if context.parent else None
    before = (sequence.tokens, sequence.media, [context]) if sequence else ((), (), context.path())
    tokens, media = images.appended(*before)
    if media and not self._config.decoder.architecture.tower:
      raise InputError(CANNOT_SEE)
    least, most = len(begun.action.tokens) + 1 if begun else 1, self._config.max_tokens
    if not least <= budget <= most - len(tokens):  # JAX would silently misplace later tokens.
      raise ValueError(f"The budget must be {least} to {most} - {len(tokens)}, not {budget}.")
    request = Request(context, stop, budget, seed, sampling, top_logprobs, ad_hoc)
    request.start(self._config.stops, begun)
    if sequence and context.parent:
      del self._idle[context.parent]
    else:
      sequence = self.scheduler.open(())
      if replaces:
        self.release(replaces)
    sequence.tokens, self._requests[sequence] = [*tokens, *request.tokens], request
    self._sequences[request.future], sequence.media = sequence, media
    return request.future

  def peek(self, request: Future[Sample]) -> Sample:
    return self._requests[self._sequences[request]].sample(self._version)

  def cancel(self, request: Future[Sample]) -> Sample:
    self.scheduler.close(sequence := self._sequences.pop(request))
    sample = self._requests.pop(sequence).sample(self._version)
    request.cancel()
    return sample

  def release(self, context: Segment) -> None:
    self.scheduler.close(self._idle.pop(context))

  def step(self, waiting: int = 0, *, max_tokens: int | None = None) -> None:
    if not self._requests:
      return
    steps = DECODE_STEPS if max_tokens is None else min(max(max_tokens, 1), DECODE_STEPS)
    for sequence, request in self._requests.items():
      sequence.max_new_tokens = min(request.limit - len(request.tokens), steps)
    config, schedule = self._config, self.scheduler.schedule()
    if self.scheduler.evictions and not config.has_evicted:
      config.has_evicted = True
      _log.warning(
        f"The KV cache is full at {config.usable_pages * config.page_size:,} tokens, so episodes "
        "take turns and compute their contexts again. That costs only time. To avoid it, raise "
        "rollout.cache_tokens above that or lower rollout.slots."
      )
    self._grow_cache()
    for batch in batching.prefill_batches(config, schedule.prefills, self._encoded(schedule)):
      # Every layer takes these. On a CPU, passing them again is quicker than a transfer.
      inputs = batch if on_one_cpu(config.decoder) else self._to_device(batch)
      self._cache = decoding.prefill(config.decoder, self._weights, self._cache, *inputs)
    if schedule.copies:
      copies = batching.page_copies(config, schedule.copies)
      self._cache = cache.copy_pages(
        config.decoder, config.layout, self._pages, self._cache, copies
      )

    requests = [self._requests[sequence] for sequence in schedule.running]
    done = self._decode(schedule.running, requests, waiting, steps)
    lengths, states = done.state.length.tolist(), done.state.automaton_state.tolist()
    tokens, logprobs, entropies = (x[:, : done.step].tolist() for x in done.outputs)
    for row, (sequence, request) in enumerate(zip(schedule.running, requests, strict=True)):
      decoded = tokens[row][: lengths[row] - len(request.tokens)]
      count = request.accept(decoded, states[row])
      top = [x[row, :count, : request.top_count] for x in done.top if request.top_count]
      likeliest = row_sampling.listed(*top) if top else []
      new = tokens[row][:count]
      request.add(new, logprobs[row][:count], entropies[row][:count], likeliest)
      sequence.tokens += new
      is_done = request.automaton_state == STOPPED or len(request.tokens) == request.budget
      routing = self._routing(sequence, request.context) if is_done else b""
      self.scheduler.decoded(sequence, overshot=count < len(decoded))
      if is_done:
        del self._requests[sequence], self._sequences[request.future]
        sample = request.sample(self._version, routing)
        self._idle[sample.action], sequence.max_new_tokens = sequence, 0
        request.future.set_result(sample)
      elif len(request.tokens) == request.limit:
        sequence.tokens += request.end_thought()

  def _encoded(self, schedule: Schedule) -> Mapping[Tile, np.ndarray]:
    """This returns the features [tokens, width] of the tiles that a step must prefill."""
    spans = ((each.media, first, each.cached) for each, first in schedule.prefills if each.media)
    if not (tiles := [media.tile for span in spans for media in images.overlapping(*span)]):
      return {}
    return self._features.features(self._config.decoder, self._weights.non_layer[TOWER], tiles)

  def _routing(self, sequence: CachedSequence, context: Segment) -> bytes:
    """This reads from the cache what `Segment.routing` holds for a sequence's newest action."""
    config = self._config
    if not config.decoder.architecture.sparse_layers:
      return b""
    recorded = next((each for each in reversed(context.path()) if each.routing), None)
    first = len(recorded.all_tokens()) - 1 if recorded else 0
    column, offset = np.divmod(np.arange(first, len(sequence.tokens) - 1), config.page_size)
    places = np.array(sequence.table)[column] * config.page_size + offset
    batches = np.pad(places, (0, -len(places) % _ROUTED_TOKENS)).reshape(-1, _ROUTED_TOKENS)
    parts = [cache.routing_at(config.decoder, self._cache, each) for each in batches]
    return np.concatenate(jax.device_get(parts))[: len(places)].tobytes()

  def _grow_cache(self) -> None:
    config = self._config
    if self._pages < self.scheduler.pool.capacity:
      self._pages = config.peak_pages = max(config.peak_pages, self.scheduler.pool.capacity)
      # It grows one layer at a time, so that there are never two caches.
      for n, kind in enumerate(config.decoder.architecture.kinds):
        new = cache.grown(config.decoder, config.layout, kind, self._pages, self._cache[n])
        self._cache[n] = jax.block_until_ready(new)

  def _decode(
    self, sequences: Sequence[CachedSequence], requests: Sequence[Request], waiting: int, steps: int
  ) -> decoding.Progress:
    """This decodes the sequences in the batch's first rows, and returns NumPy arrays."""
    config = self._config
    context = batching.decoding_context(config, sequences)
    rows, keys = len(context.table), map(self.scheduler.whole_key, sequences)
    state = batching.decoding_state(config, list(zip(sequences, keys, requests, strict=True)), rows)
    progress = decoding.Progress.start(state)
    if len(self._automaton) < len(config.stops.table):
      self._automaton = self._to_device(config.stops.table)
    stops = batching.stop_columns(config, requests, rows)
    # A row's own settings must not reach the program as constants.
    sampling = Sampling() if state.sampling else requests[0].sampling
    sequence_count = len(requests) + waiting
    rules = decoding.Rules(
      self._automaton, *stops, sampling, sequence_count, config.patience, steps
    )
    inputs = self._weights, self._cache
    if config.by_layer:  # Each call would otherwise transfer its arguments.
      context, progress, rules = self._to_device((context, progress, rules))
      self._cache, done = decoding.decode_by_layer(*inputs, context, progress, rules)
    else:
      static = config.decoder, config.distinct_rows
      self._cache, done = decoding.decode(*static, *inputs, context, progress, rules)
    return jax.device_get(done)

  def _to_device(self, arrays: Any) -> Any:
    placed = sharding_for(self._config.decoder.mesh, (), ())
    if placed.is_fully_addressable:
      return jax.device_put(arrays, placed)
    # Across hosts, `device_put` would compare each array with the others' copies.
    return jax.make_array_from_process_local_data(placed, arrays)
