import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agentrl_jax.algos import Tokens, advantages, losses
from agentrl_jax.algos.aggregation import AGGREGATIONS


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_grpo_by_hand_with_a_tied_group_and_a_group_of_one(wrap):
  returns = np.float32([1, 0, 0, 0] + [0.35] * 7 + [5])
  result = wrap(advantages.group_normalized)(returns, np.int32([0] * 4 + [1] * 7 + [2]))
  np.testing.assert_allclose(result[:4], [1.5, -0.5, -0.5, -0.5], atol=1e-5)
  assert result[4:].tolist() == [0] * 8


def test_gae_by_hand_ignores_the_observation():
  rewards, values = np.float32([0, 0, 1]), np.float32([0.5, np.nan, 0.8])
  mask = np.array([True, False, True])
  with_observation = advantages.discounted_advantages(rewards, values, mask, 1.0, 0.5)
  without = advantages.discounted_advantages(rewards[mask], values[mask], mask[mask], 1.0, 0.5)
  np.testing.assert_allclose(with_observation, [0.4, 0, 0.2], atol=1e-6)
  np.testing.assert_array_equal(without, with_observation[mask])


@pytest.mark.parametrize("count", [0, 1])
def test_nothing_or_one_token_stays_finite(count):
  mask = (np.arange(4) < count).reshape(2, 2)
  assert not advantages.whiten(np.full((2, 2), 3.0), mask).any()
  assert [weights(mask).sum() for weights in AGGREGATIONS.values()] == [count] * 3


def test_clipping_by_hand():
  advantage, ratio = np.float32([1, 1, 1, -1, -1, -1]), np.float32([1.1, 1.5, 0.5, 0.5, 2, 4])
  objective = losses.ClippedSurrogate(0.2, 0.2, 3.0)
  slope = jax.grad(lambda logprobs: objective(Tokens(True, logprobs, 0, advantage)).sum())(
    np.log(ratio)
  )
  np.testing.assert_allclose(slope, [-1.1, 0, -0.5, 0, 2, 0], atol=1e-6)


def test_huge_log_ratios_give_finite_gradients():
  def total(log_ratio):
    policy = losses.ClippedSurrogate()(Tokens(True, log_ratio, 0, np.float32([[1], [0], [-1]])))
    return policy.sum() + sum(kl(log_ratio).sum() for kl in losses.KL_ESTIMATORS.values())

  assert np.isfinite(jnp.hstack(jax.value_and_grad(total)(np.float32([100, -100])))).all()
