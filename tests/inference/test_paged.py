"""These tests check the paged engine against a plain forward pass."""

import dataclasses
import math
import re
from unittest import mock

import jax
import numpy as np
import pytest

from agentrl_jax.core.records import Origin, Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference import decoding
from agentrl_jax.inference.batching import CHUNK_SIZES
from agentrl_jax.inference.engine import Stop
from agentrl_jax.inference.engine_config import EngineConfig, stop_compiler
from agentrl_jax.inference.paged import PagedEngine
from tests import support

CAPACITY, TURN, NEVER = 320, 12, Stop()
FUSED = {"attention": "pallas", "architecture": dataclasses.replace(support.WINDOWED, head_dim=16)}
PIECES = [b"x"] * support.TINY.token_count


@pytest.fixture(scope="module")
def params():
  return support.random_params(support.decoder())


@pytest.fixture
def prefilled(monkeypatch):
  """This lists the number of tokens in each prefill."""
  prefill, counts = decoding.prefill, []

  def counting(*arguments):
    counts.append(int((arguments[4].positions >= 0).sum()))
    return prefill(*arguments)

  monkeypatch.setattr(decoding, "prefill", counting)
  return counts


def make(decoder=None, learning=None, pieces=PIECES, ends=(), slots=4, cache_tokens=0, **choices):
  """`ends` end any turn, and `choices` replace what the config would choose from the shapes."""
  decoder = decoder or support.decoder()

  class WithEnds(PagedEngine):
    def generate(self, context, stop, *arguments, **options):
      stop = stop._replace(tokens=stop.tokens | frozenset(ends))
      return super().generate(context, stop, *arguments, **options)

  config = EngineConfig(decoder, stop_compiler(decoder, pieces), CAPACITY, slots, cache_tokens)
  assert set(choices) <= set(vars(config))
  vars(config).update({"patience": 1.0, **choices})
  engine = WithEnds(config)
  engine.load(support.random_params(learning or decoder), version=7)
  return engine


def ask(engine, prompt, seed=0, budget=TURN, temperature=1.0, stop=NEVER, parent=None, **options):
  context = Segment(tuple(prompt), Origin.PROMPT, parent)
  return engine.generate(context, stop, budget, seed, Sampling(temperature), **options)


def finish(engine, requests):
  while not all(request.done() for request in requests):
    engine.step()
  return [request.result().action for request in requests]


def one_turn(engine, prompts, seeds, **settings):
  pairs = zip(prompts, seeds, strict=True)
  actions = finish(engine, [ask(engine, *pair, **settings) for pair in pairs])
  for action in actions:
    engine.release(action)
  return actions


def assert_as_in_a_full_pass(params, actions, temperature=1.0, decoder=None, tolerance=1e-4):
  for action in actions:
    context = action.parent.all_tokens()
    expected = support.plain_logprobs(params, context, action.tokens, temperature, decoder)
    np.testing.assert_allclose(action.logprobs, expected, atol=tolerance)


def actions_of(episodes):
  return [turn.action for episode in episodes for turn in episode.turns]


WINDOWS = {"architecture": support.WINDOWED, "lora_rank": 2}


@pytest.mark.parametrize(
  ("settings", "learning_mesh", "choices", "tolerance"),
  [
    ({}, (1, 1, 1), {}, 2e-5),
    ({}, (1, 1, 1), {"cache_tokens": 1}, 2e-5),
    ({"mesh": (2, 1, 2)}, (1, 4, 2), {"least_bytes": 1 << 17}, 2e-5),
    ({"dtype": "bfloat16"}, (1, 1, 1), {}, 0.2),
    (WINDOWS, (1, 1, 1), {"by_layer": True}, 1e-4),
    (WINDOWS, (1, 1, 1), {"round_pages": 12}, 1e-4),
    ({"mesh": (1, 1, min(jax.device_count(), 2)), **FUSED}, (1, 1, 1), {}, 1e-4),
  ],
  ids=["plain", "evicting", "sharded", "bfloat16", "by layer", "as on a GPU", "pallas"],
)
def test_paged_decoding_equals_the_full_pass_over_several_turns(
  settings, learning_mesh, choices, tolerance
):
  decoder = support.decoder(**settings)
  learning = dataclasses.replace(decoder, mesh=support.make_mesh(*learning_mesh))
  engine, rng = make(decoder, learning, **choices), np.random.default_rng(0)
  params = jax.device_get(support.random_params(learning))

  def tokens(count):
    return rng.integers(0, 300, count).tolist()

  long, short, other = (tuple(tokens(count)) for count in (135, 1, 70))
  last = {}
  # Each sequence gets a new prompt or more tokens, and a budget.
  for round_ in [
    {0: (long, 12), 1: (short, 3), 2: (long, 70), 3: (other, 1)},
    {0: (5, 2), 1: (130, 12), 3: (0, 5)},
    {0: (8, 4), 1: (other, 4), 2: (3, 4), 3: (other, 4)},
    {0: (long, 4), 2: (short, 4), 3: (1, 4)},
  ]:
    requests = []
    for sequence, (text, budget) in round_.items():
      if isinstance(text, tuple) and sequence in last:
        engine.release(last.pop(sequence))
      added, seed = text if isinstance(text, tuple) else tokens(text), int(rng.integers(2**63))
      requests.append(ask(engine, added, seed, budget, 0.6, parent=last.get(sequence)))
    actions = finish(engine, requests)
    assert [len(action.tokens) for action in actions] == [n for _, n in round_.values()]
    assert not any(request.result().stopped for request in requests)
    assert_as_in_a_full_pass(params, actions, 0.6, decoder, tolerance)
    last |= zip(round_, actions, strict=True)
  assert bool(engine.scheduler.evictions) == ("cache_tokens" in choices)


@pytest.mark.slow
@pytest.mark.ci
def test_the_tpus_kernel_samples_through_copies_eviction_and_a_growing_cache():
  architecture = dataclasses.replace(support.TINY, head_dim=128, kv_heads=1)
  decoder = support.decoder(architecture=architecture, attention="ragged")
  with support.tpu_kernels_interpreted():
    engine = make(decoder, cache_tokens=1, least_bytes=1 << 18)
    first = finish(engine, [ask(engine, [n // 2] * 70 + [5], n, 5 + n) for n in range(4)])
    second = finish(engine, [ask(engine, range(50), n, 3, parent=a) for n, a in enumerate(first)])
  assert engine.scheduler.evictions and engine._cache[0].shape == (21, 16, 2, 128)
  assert_as_in_a_full_pass(support.random_params(decoder), first[1::2] + second, 1.0, decoder)


def test_rows_that_read_a_prefix_together_sample_what_they_would_alone(params):
  """Ten rows have one prompt, two have another with the same start, and one shares nothing."""
  prompts = [range(90)] * 10 + [[*range(40), *range(45)]] * 2 + [[9] * 70]
  engine = make(slots=13, by_layer=True)
  actions = finish(engine, [ask(engine, p, n, 3 + 2 * n) for n, p in enumerate(prompts)])
  assert_as_in_a_full_pass(params, actions[::3], tolerance=2e-5)


def test_computing_equal_contexts_once_changes_no_sample(params):
  """At this temperature, rows of one prompt part ways after a few tokens. Their budgets differ."""

  def sampled(distinct_rows):
    engine = make(slots=11, distinct_rows=distinct_rows, patience=math.inf)
    first = finish(engine, [ask(engine, [n % 2] * 30, n, 2 + n, 0.12) for n in range(11)])
    return finish(engine, [ask(engine, [3], n, 3, 0.12, parent=a) for n, a in enumerate(first)])

  plain, merged = sampled(0), sampled(3)
  starts = [len({action.parent.parent.tokens[:n] for action in plain[4:]}) for n in (2, 6)]
  assert starts[0] < starts[1] and [a.all_tokens() for a in plain] == [
    a.all_tokens() for a in merged
  ]
  np.testing.assert_allclose([a.logprobs for a in merged], [a.logprobs for a in plain], atol=1e-4)


def test_eviction_changes_no_sample_and_every_page_comes_back(caplog):
  def sampled(cache_tokens):
    engine = make(cache_tokens=cache_tokens)
    first = finish(engine, [ask(engine, [n % 2] * 100, n, 100 + n) for n in range(4)])
    second = finish(engine, [ask(engine, [3] * 20, n, 40, parent=a) for n, a in enumerate(first)])
    for action in second:
      engine.release(action)
    assert engine.pages_in_use == 0
    return [action.all_tokens() for action in second], engine.scheduler.evictions, engine._pages

  (roomy, none, _), (tight, some, pages) = sampled(0), sampled(1)
  assert roomy == tight and none == 0 < some and pages == CAPACITY // 16 + 1
  assert caplog.text.count("rollout.cache_tokens") == 1


@pytest.mark.parametrize(
  ("free", "cache_tokens", "pages"), [(100, 0, 50), (2, 0, 21), (2, 640, 40)]
)
def test_by_default_the_cache_takes_at_most_half_of_a_devices_free_memory(
  free, cache_tokens, pages
):
  a, config = support.TINY, EngineConfig(support.decoder(), None, CAPACITY, 4, cache_tokens)
  page = a.layers * 2 * 16 * a.kv_heads * a.head_dim * 4
  assert config._page_bytes == page
  device = mock.Mock(memory_stats=lambda: {"bytes_limit": 999 + free * page, "bytes_in_use": 999})
  with mock.patch.object(type(config.decoder.mesh), "local_devices", [device]):
    vars(config.decoder.mesh).pop("local_devices", None)
    assert config.usable_pages == pages


@pytest.mark.parametrize("choices", [{}, {"round_pages": 4}], ids=["plain", "as on a GPU"])
def test_a_sequence_that_is_not_finite_spoils_no_other(params, choices):
  """Token 7 has a NaN embedding, which the untied head does not share."""
  untied = dataclasses.replace(support.TINY, tied_embeddings=False)
  decoder = support.decoder(architecture=untied)
  engine, params = make(decoder, **choices), support.random_params(decoder)
  engine.load(params | {"embedding": params["embedding"].at[7].set(np.nan)}, version=0)
  [alone] = one_turn(engine, [[5, 6]], [1], budget=3)
  engine.free_cache()
  first, beside, last = one_turn(engine, [[7] * 20, [5, 6], [8, 7]], [0, 1, 2], budget=3)
  assert np.isnan([first.logprobs, last.logprobs]).all() and np.isfinite(alone.logprobs).all()
  np.testing.assert_allclose(beside.logprobs, alone.logprobs, atol=1e-5)


def test_the_cache_grows_with_the_tokens_in_use_and_its_size_changes_no_result():
  engine = make(least_bytes=1)
  [short] = one_turn(engine, [[5] * 20], [0])
  assert engine._pages == 2
  one_turn(engine, [[6] * 200], [0])
  assert engine._pages == 16
  engine.free_cache()
  [again] = one_turn(engine, [[5] * 20], [0])
  assert engine._pages == 16 and again.logprobs == short.logprobs


def test_a_cancelled_request_goes_on_under_other_weights(params):
  [whole] = one_turn(engine := make(), [[5, 6]], [3], budget=50)
  request = ask(engine, [5, 6], 3, 50)
  engine.step()
  begun = engine.cancel(request)
  assert request.cancelled() and engine.pages_in_use == 0 and not begun.stopped
  assert begun.action.tokens == whole.tokens[:32] and begun.action.version == 7

  def finished(weights):
    engine.load(weights, version=8)
    return finish(engine, [ask(engine, [5, 6], 3, 50, begun=begun)])[0]

  assert finished(params).tokens == whole.tokens
  action = finished(other := jax.tree.map(lambda x: 0.9 * x, params))
  assert (action.version, action.versions) == (7, (7,) * 32 + (8,) * 18)
  assert action.logprobs[:32] == begun.action.logprobs
  expected = support.plain_logprobs(other, (5, 6), action.tokens)[32:]
  np.testing.assert_allclose(action.logprobs[32:], expected, atol=2e-5)


def test_a_stop_string_may_span_a_cancellation():
  [whole] = one_turn(make(), [[5]], [3], budget=50, temperature=9.0)
  pieces = list(PIECES)
  pieces[whole.tokens[31]], pieces[whole.tokens[32]] = b"</", b"s>"
  engine, arguments = make(pieces=pieces), ([5], 3, 50, 9.0, Stop(("</s>",)))
  request = ask(engine, *arguments)
  engine.step()
  [action] = finish(engine, [ask(engine, *arguments, begun=engine.cancel(request))])
  assert action.tokens == whole.tokens[:33]


def test_a_shared_prompt_is_prefilled_once_and_a_later_turn_adds_only_its_own(prefilled):
  engine = make()
  first, *_ = finish(engine, [ask(engine, p, budget=1) for p in [(1,) * 41, (2,) * 21] * 2])
  assert sum(prefilled) == 40 + 20 and first.version == 7
  finish(engine, [ask(engine, (3,) * 5, budget=1, parent=first)])
  assert sum(prefilled) == 40 + 20 + 5


def test_forks_compute_nothing_again_and_each_takes_one_page_of_its_own(params, prefilled):
  engine = make(slots=9)
  [action] = finish(engine, [ask(engine, range(150), budget=50)])
  forks = finish(engine, [ask(engine, [3] * 30, n, 4, parent=action) for n in range(9)])
  assert sum(prefilled) == 149 + 30 and len({fork.tokens for fork in forks}) == 9
  assert engine.pages_in_use == 233 // 16 + 9
  assert_as_in_a_full_pass(params, forks[::4])


def test_a_prefill_computes_no_logits(monkeypatch):
  prefill, programs = decoding.prefill, []

  def tracing(decoder, *arguments):
    with jax.disable_jit():
      programs.append(str(jax.make_jaxpr(prefill, static_argnums=0)(decoder, *arguments)))
    return prefill(decoder, *arguments)

  monkeypatch.setattr(decoding, "prefill", tracing)
  one_turn(make(), [(5,) * 41], [0], budget=1)
  [program], a = programs, support.TINY
  shapes = {tuple(map(int, s.split(","))) for s in re.findall(r"f32\[([\d,]+)\]", program)}
  assert {s for s in shapes if {a.vocab_size, a.token_count} & set(s)} == {(a.vocab_size, a.width)}


def test_the_host_never_writes_to_what_a_prefill_was_given(monkeypatch):
  """A prefill returns before it has run, and on a CPU its inputs can be the host's own memory."""
  given, prefill = [], decoding.prefill

  def keeping(*arguments):
    given.append((arguments[3:], jax.tree.map(np.array, arguments[3:])))
    return prefill(*arguments)

  monkeypatch.setattr(decoding, "prefill", keeping)
  engine = make()
  for round_ in (1, 2):
    requests = [ask(engine, (round_,) * (20 * round_ + n // 2), n, 2) for n in range(4)]
    for action in finish(engine, requests):
      engine.release(action)
  assert len(given) == 2
  for now, then in given:
    support.assert_trees_close(now, then, rtol=0)


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours():
  [alone] = one_turn(make(), [(5, 6)], [2**64 - 1])
  engine = make()
  earlier = ask(engine, (7,) * 9, 1, 50)
  engine.step(waiting=1)
  assert not earlier.done()
  _, beside, other = one_turn(engine, [(7,) * 9, (5, 6), (5, 6)], [1, 2**64 - 1, 2**32 - 1])
  assert alone.tokens == beside.tokens != other.tokens
  np.testing.assert_allclose(alone.logprobs, beside.logprobs, atol=1e-5)


@pytest.mark.parametrize(("patience", "done"), [(1.0, [1, 1, 0]), (math.inf, [1, 1, 1])])
def test_a_step_returns_once_finished_slots_have_waited_long_enough(patience, done):
  engine = make(patience=patience)
  requests = [ask(engine, [5], budget=budget) for budget in (2, 3, 30)]
  engine.step()
  assert [request.done() for request in requests] == done


def test_temperature_zero_is_greedy_and_spare_ids_are_never_sampled(params):
  first, second = one_turn(make(), [(5, 6)] * 2, [1, 2], temperature=0.0)
  best = jax.jit(support.plain_forward)(params, np.array([5, 6]))[0][-1].argmax()
  assert vars(first) | {"parent": None} == vars(second) | {"parent": None}
  assert first.tokens[0] == best and np.isfinite(first.logprobs).all()
  hot = one_turn(make(), [(5,)] * 4, range(4), budget=250, temperature=100.0)
  assert 290 < max(token for action in hot for token in action.tokens) < 300


def test_a_turn_ends_on_any_end_token_or_on_the_token_that_completes_a_stop_string():
  seeds = [4, 2, 3]
  free = [action.tokens for action in one_turn(make(), [(5,)] * 3, seeds, temperature=9.0)]
  pieces = list(PIECES)
  pieces[free[2][1]], pieces[free[2][2]] = b"a</", b"s>tail"
  engine, stop = make(pieces=pieces), Stop(("</s>",), frozenset([free[0][3], free[1][TURN - 1]]))
  requests = [ask(engine, [5], seed, TURN, 9.0, stop) for seed in seeds]
  actions = finish(engine, requests)
  assert [action.tokens for action in actions] == [free[0][:4], free[1], free[2][:3]]
  assert all(request.result().stopped for request in requests)
  assert all(len(a.tokens) == len(a.logprobs) == len(a.entropies) for a in actions)


def test_a_request_that_cannot_be_served_is_an_error_and_costs_no_slot():
  engine = make()
  for length, budget in [(CAPACITY + 8, 1), (8, CAPACITY), (8, 0)]:
    with pytest.raises(ValueError, match="budget must be"):
      ask(engine, [1] * length, budget=budget)
  requests = [ask(engine, [5], budget=1) for _ in range(6)]  # Two wait for a slot.
  for wrong, message in [
    ({"temperature": math.nan}, "temperature >= 0"),
    ({"seed": -1}, "seed must be"),
    ({"top_logprobs": 21}, "0 to 20"),
    ({"stop": Stop(("",)), "ad_hoc": True}, "not be empty"),
    ({"stop": Stop(("\ud800",)), "ad_hoc": True}, "surrogates"),
  ]:
    with pytest.raises(ValueError, match=message):
      ask(engine, [5], **wrong)
  assert [len(action.tokens) for action in finish(engine, requests)] == [1] * 6


def test_compilations_are_bounded_by_the_buckets():
  functions, engine = (decoding.cached_layer, decoding.decode), make()
  before = [function._cache_size() for function in functions]
  for length in range(2, 300, 7):
    one_turn(engine, [(1,) * length], [length], budget=length % 5 + 1, temperature=length / 100)
  prefills, decodes = (f._cache_size() - size for f, size in zip(functions, before, strict=True))
  assert prefills <= len(engine._config.prefill_sizes) * len(CHUNK_SIZES) and decodes <= 1
