"""One pass over a micro-batch, with its results unpacked to [episodes, policy tokens]."""

import dataclasses

import jax
import jax.numpy as jnp

from agentrl_jax.learner.packing import MicroBatch
from agentrl_jax.models import transformer
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.distribution import Sampling, score_targets
from agentrl_jax.models.sharding import constrain


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
  """[E, L] float32 each, and 0 for tokens that are not in the micro-batch."""

  logprobs: jax.Array
  entropies: jax.Array  # All 0 unless asked for.
  values: jax.Array  # Of the context before each token.


def score(
  decoder: Decoder, with_entropy: bool, params: Params, batch: MicroBatch, sampling: Sampling
) -> Scores:
  tokens, positions, subtree_end, targets, predictors = (
    constrain(jnp.asarray(array), decoder.mesh, "batch")
    for array in (batch.tokens, batch.positions, batch.subtree_end, batch.targets, batch.predictors)
  )
  hidden = transformer.forward(decoder, params, tokens, positions, subtree_end)
  hidden = jax.vmap(lambda row, index: row[index])(hidden, predictors)
  table, count = transformer.output_table(params), batch.target_count
  scores = score_targets(decoder, with_entropy, hidden, table, targets, count, sampling)
  packed = scores[..., 0], scores[..., 1], transformer.values(params, hidden)
  unpacked = (jnp.where(batch.slots >= 0, x.ravel()[batch.slots], 0) for x in packed)
  return Scores(*(constrain(x, decoder.mesh) for x in unpacked))  # Every host reads them whole.
