"""This module implements `Engine` on a paged KV cache, with continuous batching."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, cast

import jax
import numpy as np

from agentrl_jax.core.records import Origin, Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference import batching, decoding
from agentrl_jax.inference.decoding import DECODE_STEPS
from agentrl_jax.inference.engine import Engine, Sample, Stop
from agentrl_jax.inference.engine_config import EngineConfig
from agentrl_jax.inference.pages import Key, PagePool
from agentrl_jax.inference.scheduler import CachedSequence, Scheduler
from agentrl_jax.inference.weights import sampler_weights
from agentrl_jax.models.compiling import on_one_cpu
from agentrl_jax.models.sharding import sharding_for
from agentrl_jax.text.stops import AFTER_THOUGHT, STOPPED, THINKING

_log = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class _Request:
  """An unfinished request collects what has been sampled for it."""

  context: Segment
  seed: int
  budget: int
  limit: int  # Decoding stops at this length. It is the thinking budget at first, if there is one.
  automaton_state: int
  tokens: tuple[int, ...] = ()
  logprobs: tuple[float, ...] = ()
  entropies: tuple[float, ...] = ()
  earlier_versions: tuple[int, ...] = ()  # Its first tokens were sampled by these weights.
  inserted: range = range(0)
  future: Future[Sample] = dataclasses.field(default_factory=Future)

  def add(
    self, tokens: Sequence[int], logprobs: Sequence[float], entropies: Sequence[float]
  ) -> None:
    """This appends tokens, each with its log-probability and its distribution's entropy."""
    self.tokens += tuple(tokens)
    self.logprobs += tuple(logprobs)
    self.entropies += tuple(entropies)

  def sample(self, version: int) -> Sample:
    """This returns the tokens so far, of which the weights of `version` sampled the latest."""
    versions = self.earlier_versions
    if versions:
      versions += (version,) * (len(self.tokens) - len(versions))
      version, versions = min(versions), versions if len(set(versions)) > 1 else ()
    scores = self.logprobs, self.entropies
    action = Segment(self.tokens, Origin.POLICY, self.context, *scores, version, versions)
    return Sample(action, self.automaton_state == STOPPED, self.inserted)


class PagedEngine(Engine):
  """The paged engine schedules requests on the host, and prefills and decodes on the device.

  Equal prefixes are prefilled and stored once. An instance costs nothing until it loads weights,
  and its cache grows with the tokens in use, so a run can keep one for each version of the weights.
  Requests that run together must agree on `stop` and `sampling`.
  """

  def __init__(self, config: EngineConfig) -> None:
    self._config, self.capacity = config, config.slots

  def load(self, params: Mapping[str, Any], version: int, *, copy: bool = False) -> None:
    self._weights, self._version = sampler_weights(self._config.decoder, params, copy=copy), version
    self.free_cache()

  def free_cache(self) -> None:
    config = self._config
    pool = PagePool(config.first_pages, config.usable_pages)
    self.scheduler = Scheduler(pool, config.page_size, config.slots)
    self._cache: decoding.Cache = [None] * config.decoder.architecture.layers
    self._pages = 0  # The cache on the device has this many.
    self._settings: tuple[Stop, Sampling] | None = None  # The running requests have these.
    self._requests: dict[CachedSequence, _Request] = {}  # The unfinished ones.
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
  ) -> Future[Sample]:
    sequence = self._idle.get(context.parent) if context.parent else None
    tokens = [*sequence.tokens, *context.tokens] if sequence else list(context.all_tokens())
    least, most = len(begun.action.tokens) + 1 if begun else 1, self._config.max_tokens
    if not least <= budget <= most - len(tokens):  # JAX would silently misplace later tokens.
      raise ValueError(f"The budget must be {least} to {most} - {len(tokens)}, not {budget}.")
    self._use(stop, sampling)
    request = _Request(context, seed, budget, budget, 0)
    if stop.thinking_budget:
      fits = stop.thinking_budget + len(stop.thought_ending) < budget
      # An episode that is running out of tokens must still act.
      request.limit = stop.thinking_budget if fits else -(-budget // 2)
    if stop.open_thought and stop.open_thought(context.tokens):
      request.automaton_state = THINKING
    if begun:
      self._resume(request, begun)
    if sequence and context.parent:
      del self._idle[context.parent]
    else:
      sequence = self.scheduler.open(())
      if replaces:
        self.release(replaces)
    sequence.tokens, self._requests[sequence] = [*tokens, *request.tokens], request
    return request.future

  def _use(self, stop: Stop, sampling: Sampling) -> None:
    if (stop, sampling) != self._settings:
      if self._requests:
        raise ValueError("Requests that run together must have the same stop and sampling.")
      self._settings, self._stop, self._sampling = (stop, sampling), stop, sampling
      self._transitions = self._config.compile_stop(stop)
      self._automaton = self._to_device(self._transitions)

  def _resume(self, request: _Request, begun: Sample) -> None:
    """This puts a new request in the state in which an earlier one was cancelled."""
    action, request.inserted = begun.action, begun.inserted
    request.add(action.tokens, action.logprobs, action.entropies)
    request.earlier_versions = action.versions or (action.version,) * len(action.tokens)
    if len(action.tokens) >= request.limit:
      request.limit = request.budget
    if begun.inserted:
      request.automaton_state = AFTER_THOUGHT
    for token in action.tokens[begun.inserted.stop :]:
      request.automaton_state = int(self._transitions[request.automaton_state, token])

  def cancel(self, request: Future[Sample]) -> Sample:
    [sequence] = (each for each, own in self._requests.items() if own.future is request)
    request.cancel()
    self.scheduler.close(sequence)
    return self._requests.pop(sequence).sample(self._version)

  def release(self, context: Segment) -> None:
    self.scheduler.close(self._idle.pop(context))

  def step(self, waiting: int = 0) -> None:
    if not self._requests:
      return
    for sequence, request in self._requests.items():
      sequence.max_new_tokens = min(request.limit - len(request.tokens), DECODE_STEPS)
    config, schedule = self._config, self.scheduler.schedule()
    if self.scheduler.evictions and not config.has_evicted:
      config.has_evicted = True
      _log.warning(
        f"The KV cache is full at {config.usable_pages * config.page_size:,} tokens, so episodes "
        "take turns and compute their contexts again. That costs only time. To avoid it, raise "
        "rollout.cache_tokens above that or lower rollout.slots."
      )
    self._grow_cache()
    for batch in batching.prefill_batches(config, schedule.prefills):
      # Every layer takes these. On a CPU, passing them again is quicker than a transfer.
      inputs = batch if on_one_cpu(config.decoder) else self._to_device(batch)
      self._cache = decoding.prefill(config.decoder, self._weights, self._cache, *inputs)
    if schedule.copies:
      copies = batching.page_copies(config, schedule.copies)
      self._cache = decoding.copy_pages(config.decoder, self._cache, copies)

    requests = [self._requests[sequence] for sequence in schedule.running]
    done = self._decode(schedule.running, requests, waiting)
    lengths, states = done.state.length.tolist(), done.state.automaton_state.tolist()
    tokens, logprobs, entropies = (x[:, : done.step].tolist() for x in done.outputs)
    for row, (sequence, request) in enumerate(zip(schedule.running, requests, strict=True)):
      count, request.automaton_state = lengths[row] - len(request.tokens), states[row]
      request.add(new := tokens[row][:count], logprobs[row][:count], entropies[row][:count])
      self.scheduler.decoded(sequence, new)
      if states[row] == STOPPED or lengths[row] == request.budget:
        sample = self._requests.pop(sequence).sample(self._version)
        self._idle[sample.action], sequence.max_new_tokens = sequence, 0
        request.future.set_result(sample)
      elif lengths[row] == request.limit:
        self._end_thought(sequence, request)

  def _grow_cache(self) -> None:
    config = self._config
    if self._pages < self.scheduler.pool.capacity:
      self._pages = config.peak_pages = max(config.peak_pages, self.scheduler.pool.capacity)
      for n in range(len(self._cache)):  # One layer at a time, so that there are never two caches.
        new = decoding.grown(config.decoder, self._pages, config.page_size, self._cache[n])
        self._cache[n] = jax.block_until_ready(new)

  def _decode(
    self, sequences: Sequence[CachedSequence], requests: Sequence[_Request], waiting: int
  ) -> decoding.Progress:
    """This decodes the sequences in the batch's first rows, and returns NumPy arrays."""
    config = self._config
    context = batching.decoding_context(config, sequences)
    padding = [0] * (len(context.table) - len(requests))

    def column(values: list[int], dtype: Any = np.int32) -> Any:
      return np.array(values + padding, dtype)

    numbers: dict[Key, int] = {}
    keys = map(self.scheduler.whole_key, sequences)
    seeds = column([request.seed for request in requests], np.uint64)
    state = decoding.DecodeState(
      position=column([sequence.cached for sequence in sequences]),
      last_token=column([sequence.tokens[-1] for sequence in sequences]),
      length=column([len(request.tokens) for request in requests]),
      limit=column([request.limit for request in requests]),
      automaton_state=column([request.automaton_state for request in requests]),
      context=column([numbers.setdefault(key, len(numbers)) for key in keys]),
      key=cast(Any, np.stack(np.divmod(seeds, 1 << 32), 1).astype(np.uint32)),
    )
    progress = decoding.Progress.start(state)
    rules = decoding.Rules(
      self._automaton, self._sampling, len(requests) + waiting, config.patience
    )
    weights, cache = self._weights, self._cache
    if config.by_layer:
      context, progress = self._to_device((context, progress))  # Or each call would transfer them.
      self._cache, done = decoding.decode_by_layer(weights, cache, context, progress, rules)
    else:
      static = config.decoder, config.distinct_rows
      self._cache, done = decoding.decode(*static, weights, cache, context, progress, rules)
    return jax.device_get(done)

  def _end_thought(self, sequence: CachedSequence, request: _Request) -> None:
    """This lets a request go on from its thinking budget, and ends its thought if it is in one."""
    length, ending, request.limit = len(request.tokens), self._stop.thought_ending, request.budget
    is_thinking = THINKING <= request.automaton_state < AFTER_THOUGHT
    if is_thinking and length + len(ending) < request.budget:
      request.add(ending, *[[0.0] * len(ending)] * 2)
      request.inserted, request.automaton_state = range(length, len(request.tokens)), AFTER_THOUGHT
      sequence.tokens += ending

  def _to_device(self, arrays: Any) -> Any:
    return jax.device_put(arrays, sharding_for(self._config.decoder.mesh, (), ()))
