import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agentrl_jax.core.sampling import Sampling
from agentrl_jax.models import fused_head, transformer
from agentrl_jax.models.distribution import draw, log_distribution
from agentrl_jax.models.head import Request, score_targets
from tests import support


def knowing(token_count):
  return support.decoder(architecture=dataclasses.replace(support.TINY, token_count=token_count))


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (5, 1), (0, 0.8), (9, 0.5), (99, 1e-9)])
def test_truncation_agrees_with_sorting(top_k, top_p):
  logits = np.random.default_rng(0).normal(0, 2, (50, 40)).astype(np.float32)
  actual = np.exp(log_distribution(knowing(37), logits, np.eye(40), Sampling(0.7, top_k, top_p)))
  for row, probabilities in zip(logits, actual, strict=True):
    order = np.argsort(-row[:37])[: top_k or None]
    weights = np.exp(row[order] / 0.7, dtype=float)
    kept = (np.cumsum(weights) - weights) / weights.sum() < top_p
    expected = np.zeros(40)
    expected[order[kept]] = weights[kept] / weights[kept].sum()
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)


def test_truncation_spares_the_sampled_token():
  logits, keep = np.log(np.float32([0.6, 0.3, 0.1])), np.array(2)
  result = np.exp(log_distribution(knowing(3), logits, np.eye(3), Sampling(1.0, top_k=1), keep))
  np.testing.assert_allclose(result, [6 / 7, 0, 1 / 7], atol=1e-6)


def test_a_bfloat16_model_keeps_its_head_and_its_angles_in_float32():
  decoder, a = support.decoder(dtype="bfloat16"), support.TINY
  params, positions = support.random_params(decoder), np.arange(3000, 3064)[None]
  tokens = positions % a.token_count

  @jax.jit
  def run(params):
    hidden = transformer.forward(decoder, params, tokens, positions, np.full_like(tokens, 64))
    logprobs = log_distribution(decoder, hidden, transformer.output_table(params), Sampling())
    return hidden, logprobs, transformer.embed(decoder, params, tokens, positions)[1]

  # Rounding to bfloat16 would cost a hundredth in a logit, and whole radians at these positions.
  hidden, logprobs, rotations = (np.asarray(x, np.float64) for x in run(params))
  logits = hidden @ np.asarray(params["embedding"], np.float64)[: a.token_count].T
  expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
  np.testing.assert_allclose(logprobs[..., : a.token_count], expected, atol=2e-5)
  angles = positions.T / a.rotary.theta ** (np.arange(0, a.head_dim, 2) / a.head_dim)
  np.testing.assert_allclose(rotations.squeeze(), [np.cos(angles), np.sin(angles)], atol=1e-3)


def test_draws_follow_the_distribution():
  p = np.random.default_rng(0).dirichlet(np.ones(37)) * (np.arange(37) // 8 != 1)
  p, count = p / p.sum(), 40_000
  logprobs = np.where(p > 0, np.log(p + 1e-300), -1e30).astype(np.float32)
  keys = jax.random.split(jax.random.key(0), count)
  seen = np.bincount(jax.jit(jax.vmap(draw, (0, None)))(keys, logprobs), minlength=37)
  assert (np.abs(seen - count * p) <= 4.5 * np.sqrt(count * p)).all()


@pytest.mark.parametrize("known", [False, True], ids=["two passes", "slopes known"])
def test_the_chunked_head_equals_the_whole_one(known):
  rng = np.random.default_rng(0)
  hidden, table = (rng.normal(size=shape).astype(np.float32) for shape in [(2, 192, 8), (20, 8)])
  targets, count = rng.integers(0, 18, (2, 192)), 100
  weights = rng.normal(size=(2, 192, 2)) * (np.arange(192) < count)[:, None]

  def chunked(hidden, table):
    return (
      score_targets(
        knowing(18),
        True,
        hidden,
        table,
        Request(targets, count, Sampling(0.6), weights if known else None),
      )
      * weights
    ).sum()

  def whole(hidden, table):
    logprobs = jax.nn.log_softmax(hidden @ table[:18].T / 0.6)
    chosen = jnp.take_along_axis(logprobs, targets[..., None], -1)[..., 0]
    return (jnp.stack([chosen, -(jnp.exp(logprobs) * logprobs).sum(-1)], -1) * weights).sum()

  results = [jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, table) for f in (chunked, whole)]
  for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_the_fused_head_equals_the_whole_one(monkeypatch):
  monkeypatch.setattr(fused_head, "_BLOCK", 8)  # Of five blocks, the last has only spare rows.
  rng, count = np.random.default_rng(0), 600  # A double chunk, and then a single one.
  hidden, table, before = (rng.normal(0, 2, (n, 8)).astype(np.float32) for n in (1024, 40, 40))
  targets, weights = rng.integers(0, 30, 1024), rng.normal(size=1024) * (np.arange(1024) < count)
  logprobs, *gradients = jax.jit(fused_head.backpropagate, static_argnums=0)(
    knowing(30), hidden, table, targets, weights, count, before
  )

  def whole(hidden, table):
    return jax.nn.log_softmax(hidden @ table[:30].T)[np.arange(1024), targets]

  expected, (d_hidden, d_table) = jax.jit(
    lambda *x: (whole(*x), jax.vjp(whole, *x)[1](weights.astype(np.float32)))
  )(hidden, table)
  np.testing.assert_allclose(logprobs[:count], expected[:count], rtol=1e-5, atol=1e-5)
  support.assert_trees_close(gradients, [d_hidden, before + d_table], rtol=1e-4, atol=1e-4)


def test_the_head_never_holds_all_the_logits():
  def loss(hidden, table, targets):
    return score_targets(
      knowing(152_000), True, hidden, table, Request(targets, 4096, Sampling())
    ).sum()

  shapes = [((1, 4096, 8), "float32"), ((152_000, 8), "float32"), ((1, 4096), "int32")]
  compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes))
  assert compiled.compile().memory_analysis().temp_size_in_bytes < 4096 * 152_000 * 4 / 3
