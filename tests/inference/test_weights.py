"""These tests check when the sampler shares the learner's weights, and when it copies them."""

import jax
import numpy as np
import pytest

from agentrl_jax.inference.weights import sampler_weights
from tests import support


def test_on_one_cpu_the_engine_holds_no_copy_of_the_weights_and_they_can_be_donated_later():
  decoder = support.decoder()
  params = jax.tree.map(jax.numpy.copy, support.random_params(decoder))
  address = params["layers"]["up"].unsafe_buffer_pointer()
  weights = sampler_weights(decoder, params)
  assert weights.layers[0]["up"].unsafe_buffer_pointer() == address
  del weights
  updated = jax.jit(lambda x: x + 1, donate_argnums=0)(params["layers"]["up"])
  assert updated.unsafe_buffer_pointer() == address


@pytest.mark.parametrize("tensor", [1, 2])
def test_copied_weights_survive_the_donation_of_the_learners(tensor):
  decoder = support.decoder((1, 1, tensor))
  params = support.random_params(decoder)
  weights = sampler_weights(decoder, params, copy=True)
  jax.tree.map(lambda array: array.delete(), params)
  shards = [shard.data for leaf in jax.tree.leaves(weights) for shard in leaf.addressable_shards]
  assert not any(shard.is_deleted() for shard in shards)
  np.testing.assert_array_equal(
    weights.non_layer["final_norm"], support.random_params(decoder)["final_norm"]
  )
