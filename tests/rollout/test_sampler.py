import jax
import numpy as np
import pytest

from agentrl_jax.models.distribution import Sampling
from agentrl_jax.rollout import sampler as sampler_module
from agentrl_jax.rollout.sampler import READ_BUCKETS, Sampler
from agentrl_jax.text.stops import stop_automaton
from tests import support

CAPACITY, TURN = 320, 12
PIECES = [b"x"] * support.TINY.token_count


def make(mesh=(1, 1, 1), dtype="float32", pieces=PIECES, stops=(), ends=()):
  decoder = support.decoder(mesh, dtype)
  sampler = Sampler(decoder, stop_automaton(pieces, stops, ends), CAPACITY, TURN)
  return sampler, sampler.weights(support.random_params(decoder))


def one_turn(sampler, weights, prompts, seeds, temperature=1.0):
  state = sampler.start(weights, prompts, slots=4, group_size=1)
  return sampler.sample(weights, state, [TURN] * len(prompts), seeds, Sampling(temperature))[1]


@pytest.mark.parametrize(
  ("mesh", "dtype", "tolerance"),
  [((1, 1, 1), "float32", 2e-5), ((2, 2, 2), "float32", 2e-5), ((1, 1, 1), "bfloat16", 0.2)],
)
def test_cached_decoding_equals_the_full_pass_over_several_turns(mesh, dtype, tolerance):
  sampler, weights = make(mesh, dtype)
  params, rng = support.random_params(support.decoder()), np.random.default_rng(0)

  def tokens(count):
    return rng.integers(0, 300, count).tolist()

  long, short = tokens(135), tokens(1)
  contexts = [list(prompt) for prompt in (long, long, short, short)]
  state = sampler.start(weights, list(map(tuple, contexts)), slots=4, group_size=2)
  for budgets, sizes in [
    ([12, 3, 7, 1], [5, 0, 130, 1]),
    ([2, 0, 12, 5], [0, 8, 3, 2]),
    ([4] * 4, []),
  ]:
    state, samples = sampler.sample(weights, state, budgets, tokens(4), Sampling(0.6))
    assert [len(sample.tokens) for sample in samples] == budgets
    for context, sample in zip(contexts, samples, strict=True):
      if sample.tokens:
        expected = support.plain_logprobs(params, context, sample.tokens, 0.6)
        np.testing.assert_allclose(sample.logprobs, expected, atol=tolerance)
      context += sample.tokens
    additions = [tokens(size) for size in sizes]
    for context, addition in zip(contexts, additions, strict=False):
      context += addition
    state = sampler.extend(weights, state, additions)


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours():
  sampler, weights = make()
  [alone] = one_turn(sampler, weights, [(5, 6)], [2**64 - 1])
  _, beside, other = one_turn(
    sampler, weights, [(7,) * 9, (5, 6), (5, 6)], [1, 2**64 - 1, 2**32 - 1]
  )
  assert alone.tokens == beside.tokens != other.tokens
  np.testing.assert_allclose(alone.logprobs, beside.logprobs, atol=1e-5)


def test_temperature_zero_is_greedy_and_spare_ids_are_never_sampled():
  sampler, weights = make()
  first, second = one_turn(sampler, weights, [(5, 6)] * 2, [1, 2], temperature=0.0)
  best = jax.jit(support.plain_forward)(weights.reading, np.array([5, 6]))[0][-1].argmax()
  assert first == second and first.tokens[0] == best and np.isfinite(first.logprobs).all()
  hot = [one_turn(sampler, weights, [(5,)] * 4, range(s, s + 4), 100.0) for s in range(0, 80, 4)]
  assert 290 < max(token for turn in hot for sample in turn for token in sample.tokens) < 300


def test_a_turn_ends_on_any_end_token_or_on_the_token_that_completes_a_stop_string():
  prompts, seeds = [(5,)] * 3, [1, 2, 3]
  free = [sample.tokens for sample in one_turn(*make(), prompts, seeds)]
  pieces = list(PIECES)
  pieces[free[2][1]], pieces[free[2][2]] = b"a</", b"s>tail"
  stopping = make(pieces=pieces, stops=["</s>"], ends=[free[0][3], free[1][TURN - 1]])
  samples = one_turn(*stopping, prompts, seeds)
  assert [sample.tokens for sample in samples] == [free[0][:4], free[1], free[2][:3]]
  assert all(s.stopped and len(s.tokens) == len(s.logprobs) == len(s.entropies) for s in samples)


def test_a_write_past_the_cache_is_an_error():
  sampler, weights = make()
  state = sampler.start(weights, [(1,) * 8], slots=4, group_size=1)
  with pytest.raises(ValueError, match="do not fit"):
    sampler.extend(weights, state, [[1] * CAPACITY])


def test_compilations_are_bounded_by_the_buckets():
  sampler, weights = make()
  functions = sampler_module._read_piece, sampler_module._decode
  before = [function._cache_size() for function in functions]
  for length in range(2, 300, 7):
    one_turn(sampler, weights, [(1,) * length], [length], temperature=length / 100)
  reads, decodes = (f._cache_size() - size for f, size in zip(functions, before, strict=True))
  assert reads <= len(READ_BUCKETS) and decodes <= 1
