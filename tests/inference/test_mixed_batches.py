"""These tests run requests with different settings together, and compare each with a run alone."""

import gc
import random
import tracemalloc

import jax
import numpy as np
import pytest

from agentrl_jax.core.records import Origin, Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference import decoding, row_sampling, stop_compiler
from agentrl_jax.inference.engine import Stop
from agentrl_jax.models import distribution
from tests import support
from tests.inference.test_paged import assert_as_in_a_full_pass, finish, make

LETTERS = [
  bytes([97 + n % 5, 97 + n // 5 % 5][: 1 + n % 2]) for n in range(support.TINY.token_count)
]
THINKS = Stop(("a",), frozenset(), lambda tokens: "<think>", 6, (1, 2))
CASES = [
  (Stop(("abc", "dd")), Sampling(3.0)),
  (Stop(("dd",)), Sampling(2.0, top_k=5)),
  (Stop(tokens=frozenset(range(0, 300, 15))), Sampling(3.0)),
  (Stop(), Sampling(0.0)),
  (Stop(("ea",), frozenset([7])), Sampling(2.0, 40, 0.7)),
  (THINKS, Sampling(3.0)),
]
SLOW = [pytest.mark.slow, pytest.mark.ci]


def ask(engine, stop, sampling, seed, budget=40, parent=None, **options):
  context = Segment((5, 6), Origin.PROMPT, parent)
  return engine.generate(context, stop, budget, seed, sampling, **options)


def results(engine, requests):
  for action in finish(engine, requests):
    engine.release(action)
  return [request.result() for request in requests]


def assert_same(samples, expected):
  for sample, other in zip(samples, expected, strict=True):
    assert sample.action.tokens == other.action.tokens
    assert (sample.stopped, sample.inserted) == (other.stopped, other.inserted)
    np.testing.assert_allclose(sample.action.logprobs, other.action.logprobs, atol=1e-4)
    np.testing.assert_allclose(sample.action.entropies, other.action.entropies, atol=1e-4)


@pytest.fixture(scope="module")
def alone():
  """Each case runs by itself, with its stop on the device and its settings compiled in."""
  engine = make(pieces=LETTERS, slots=6)
  for stop, _ in CASES:
    engine._config.stops.compile(stop)
  samples = [results(engine, [ask(engine, *case, n)])[0] for n, case in enumerate(CASES)]
  assert [sample.stopped for sample in samples] == [True, True, True, False, True, True]
  assert samples[-1].inserted == range(6, 8)
  return samples


@pytest.mark.parametrize(
  "choices",
  [
    {},
    pytest.param({"distinct_rows": 4}, marks=SLOW),
    pytest.param({"by_layer": True}, marks=SLOW),
    pytest.param({"decoder": support.decoder((2, 1, 2))}, marks=pytest.mark.slow),
  ],
  ids=["plain", "distinct rows", "by layer", "sharded"],
)
def test_a_mixed_batch_samples_what_each_request_does_alone(alone, choices):
  engine = make(pieces=LETTERS, slots=6, **choices)
  for ad_hoc in [False] * 6, [True] * 6, [True, False] * 3:
    requests = [ask(engine, *case, n, ad_hoc=ad_hoc[n]) for n, case in enumerate(CASES)]
    assert_same(results(engine, requests), alone)
  assert engine.pages_in_use == 0


def test_stops_beyond_the_limit_are_checked_on_the_host(alone, monkeypatch):
  monkeypatch.setattr(stop_compiler, "MAX_COMPILED_STOPS", 0)
  engine = make(pieces=LETTERS, slots=6)
  assert_same(results(engine, [ask(engine, *case, n) for n, case in enumerate(CASES)]), alone)
  assert len(engine._config.stops.table) == 1


def test_a_stream_shows_each_token_once_and_survives_a_cancellation_at_every_token(alone):
  engine = make(pieces=LETTERS, slots=6)
  for n, (case, whole) in enumerate(zip(CASES, alone, strict=True)):
    begun, lengths = None, [0]
    while True:
      request = ask(engine, *case, n, begun=begun, ad_hoc=True, top_logprobs=2)
      engine.step(max_tokens=1)
      if request.done():
        break
      seen, begun = engine.peek(request), engine.cancel(request)
      lengths.append(len(seen.action.tokens))
      assert seen.action.tokens == begun.action.tokens == whole.action.tokens[: lengths[-1]]
      assert engine.pages_in_use == 0
    assert_same([sample := results(engine, [request])[0]], [whole])
    assert len(lengths) == len(sample.action.tokens) - len(sample.inserted)
    sizes = [0 if t in sample.inserted else 2 for t in range(len(sample.action.tokens))]
    assert list(map(len, sample.top_logprobs)) == sizes


def test_a_turn_after_dropped_tokens_reads_none_of_them():
  engine = make(pieces=LETTERS, slots=6)
  [first] = finish(engine, [ask(engine, Stop(("a",)), Sampling(), 0, ad_hoc=True)])
  assert len(first.tokens) < 16 and engine.pages_in_use == 1
  second = finish(engine, [ask(engine, Stop(), Sampling(), 1, parent=first, ad_hoc=True)])
  assert_as_in_a_full_pass(support.random_params(support.decoder()), second)


def test_the_top_logprobs_are_those_of_the_sampled_distribution():
  engine = make(pieces=LETTERS, slots=6)
  asked = [(Sampling(0.5), 20), (Sampling(0.5, top_k=3), 5), (Sampling(0.5), 0)]
  requests = [ask(engine, Stop(), each, 0, 2, top_logprobs=count) for each, count in asked]
  many, few, none = results(engine, requests)
  params = support.random_params(support.decoder())
  logits = jax.jit(support.plain_forward)(params, np.array([5, 6]))[0][-1, :300] / 0.5
  order = np.argsort(-logits)
  for sample, count, allowed in (many, 20, order), (few, 3, order[:3]):
    ids, values = zip(*sample.top_logprobs[0], strict=True)
    assert list(ids) == list(order[:count]) and len(sample.top_logprobs) == 2
    np.testing.assert_allclose(values, jax.nn.log_softmax(logits[allowed])[:count], atol=1e-4)
  assert none.top_logprobs == ()


def test_each_rows_distribution_is_the_learners():
  decoder, rng = support.decoder(), np.random.default_rng(0)
  settings = [(1.0, 0, 1.0), (0.0, 1, 1.0), (0.7, 7, 1.0), (2.0, 0, 0.3), (1.0, 50, 0.9)]
  settings = [Sampling(*each) for each in [*settings, (1.0, 310, 1.0), (1.0, 10**20, 0.5)]]
  hidden = rng.normal(size=(8, 16)).astype(np.float32)
  table = np.repeat(rng.normal(size=(160, 16)).astype(np.float32), 2, 0)  # Every token has a tie.
  rows = row_sampling.RowSampling.of([(each, False) for each in settings], 8)
  together = jax.jit(row_sampling.log_distribution, static_argnums=0)(decoder, hidden, table, rows)
  plain = jax.jit(distribution.log_distribution, static_argnums=0)
  for row, sampling in enumerate(settings):
    expected = plain(decoder, hidden, table, sampling)[row]
    np.testing.assert_allclose(together[row], expected, rtol=1e-5, atol=1e-5)


def test_extreme_settings_come_to_their_limits(alone):
  engine = make(pieces=LETTERS, slots=6)
  greedy = [Sampling(1e-300), Sampling(1.0, top_p=0.0), Sampling(1.0, top_k=1)]
  stop = Stop(("x" * 1_000_000,), frozenset([-5, 10**30]))
  settings = [*greedy, Sampling(float("inf"))]
  *cold, hot = results(engine, [ask(engine, stop, each, 0, ad_hoc=True) for each in settings])
  assert {sample.action.tokens for sample in cold} == {alone[3].action.tokens}
  np.testing.assert_allclose(hot.action.logprobs, -np.log(300), atol=1e-4)


@pytest.mark.slow
@pytest.mark.ci
def test_a_long_lived_engine_compiles_nothing_more_and_its_memory_is_flat():
  engine, rng = make(pieces=LETTERS, slots=6), random.Random(0)

  def serve(count):
    """Every request has new values, and about a third are cancelled."""
    pending = []
    while count or pending:
      while count and len(pending) < 8:
        stop = Stop(("".join(rng.choices("abcde", k=4)),), frozenset([rng.randrange(300)]))
        sampling = Sampling(rng.choice([0.0, rng.random()]), rng.randrange(50), rng.random())
        context = Segment(tuple(rng.choices(range(300), k=rng.randint(1, 60))), Origin.PROMPT)
        options = {"top_logprobs": rng.randrange(21), "ad_hoc": True}
        pending.append(engine.generate(context, stop, 6, count, sampling, **options))
        count -= 1
      engine.step(max_tokens=3)
      for request in list(pending):
        if request.done():
          engine.release(request.result().action)
        elif rng.random() < 0.2:
          engine.cancel(request)
      pending = [request for request in pending if not request.done()]
    assert engine.pages_in_use == 0
    gc.collect()
    own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/inference/*")])
    return sum(trace.size for trace in own.traces)

  results(engine, [ask(engine, Stop(), Sampling(), 0, ad_hoc=True)])
  compiled = decoding.decode._cache_size()
  tracemalloc.start()
  try:
    before, after = serve(80), serve(160)
  finally:
    tracemalloc.stop()
  assert decoding.decode._cache_size() == compiled and len(engine._config.stops.table) == 1
  assert after - before < 160 * 100  # A request that was kept would take over a thousand bytes.
