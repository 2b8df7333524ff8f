"""Muon and QK-clip, against a singular value decomposition and a plain attention."""

import dataclasses

import jax
import numpy as np
import pytest

from agentrl_jax import InputError
from agentrl_jax.learner import qk_clip
from agentrl_jax.learner.optimizer import Muon
from tests import support
from tests.parts.test_requirements import checked
from tests.prm.test_models import scorer_on


def test_each_layers_matrix_is_orthogonalised_by_itself_and_the_rest_follow_adam():
  rng = np.random.default_rng(0)
  shapes = {"embedding": (8, 4), "layers": {"up": (2, 16, 4), "mlp_norm": (2, 4)}}
  gradient = jax.tree.map(
    lambda x: rng.normal(size=x).astype("f4"), shapes, is_leaf=lambda x: type(x) is tuple
  )
  gradient["layers"]["up"][1] *= 100
  muon = Muon(0.9, 0.99, 0.0)(0.1)
  updates, _ = muon.update(gradient, muon.init(gradient), gradient)
  for own, update in zip(gradient["layers"]["up"], updates["layers"]["up"], strict=True):
    left, _, right = np.linalg.svd(own, full_matrices=False)
    # Five Newton-Schulz steps leave the singular values between about 0.7 and 1.2.
    inner = left.T @ update @ right.T / (-0.1 * 0.2 * np.sqrt(16))
    np.testing.assert_allclose(inner, np.diag(np.diag(inner)), atol=1e-3)
    assert np.diag(inner).min() > 0.65 and np.diag(inner).max() < 1.25
  np.testing.assert_allclose(updates["embedding"], -0.1 * np.sign(gradient["embedding"]), rtol=1e-3)
  np.testing.assert_allclose(
    updates["layers"]["mlp_norm"], -0.1 * np.sign(gradient["layers"]["mlp_norm"]), rtol=1e-3
  )


@pytest.mark.parametrize("shares_keys", [False, True])
def test_qk_clip_finds_each_heads_largest_logit_and_scales_it(shares_keys, monkeypatch):
  a = support.TINY
  a = dataclasses.replace(a, kv_heads=a.heads // 2 if shares_keys else a.heads)
  learner = scorer_on(architecture=a)._learner
  decoder, params = learner.decoder, support.random_params(learner.decoder)
  episodes = [support.episode([5, 6, 7], [8, 9], [3], [4] * 9), support.episode([5, 6, 7], [2, 1])]
  [packed] = learner.pack(episodes, (6, 64))
  found = np.asarray(qk_clip.largest_logits(decoder, params, packed))

  seen, softmax = [], jax.nn.softmax
  with monkeypatch.context() as patch:  # The plain pass gives each layer's masked logits to this.
    patch.setattr(jax.nn, "softmax", lambda x: seen.append(x.max((1, 2))) or softmax(x))
    for episode in episodes:
      support.plain_states(params, np.array(episode.turns[-1].action.all_tokens()), a)
  np.testing.assert_allclose(found, np.reshape(seen, (2, a.layers, a.heads)).max(0), rtol=1e-4)

  factors = np.ones_like(found)
  factors[-1, 1] = 0.25
  smaller = qk_clip.scaled(decoder, params, factors)
  np.testing.assert_allclose(
    qk_clip.largest_logits(decoder, smaller, packed), found * factors, rtol=1e-4
  )


def test_muon_clip_says_that_it_needs_muon():
  with pytest.raises(InputError, match=r"optimizer\.name=muon"):
    checked("method=muon_clip")
