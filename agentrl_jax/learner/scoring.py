"""One pass over a micro-batch, with its results unpacked to [episodes, policy tokens]."""

import dataclasses

import jax
import jax.numpy as jnp

from agentrl_jax.learner.packing import MicroBatch
from agentrl_jax.models import transformer
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.distribution import Sampling
from agentrl_jax.models.head import Request, score_targets
from agentrl_jax.models.sharding import constrain


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
  """[E, L] float32 each, and 0 for tokens that are not in the micro-batch."""

  logprobs: jax.Array
  entropies: jax.Array  # All 0 unless asked for.
  values: jax.Array  # Of the context before each token.


def score(
  decoder: Decoder,
  with_entropy: bool,
  params: Params,
  batch: MicroBatch,
  sampling: Sampling,
  slopes: jax.Array | None = None,
) -> Scores:
  """`slopes` [E, L] promises that the loss's gradient by the log-probabilities is exactly this."""
  tokens, positions, subtree_end, targets, predictors = (
    constrain(jnp.asarray(array), decoder.mesh, "batch")
    for array in (batch.tokens, batch.positions, batch.subtree_end, batch.targets, batch.predictors)
  )
  hidden = transformer.forward(decoder, params, tokens, positions, subtree_end)
  hidden = jax.vmap(lambda row, index: row[index])(hidden, predictors)
  if slopes is not None:
    summed = (
      jnp.zeros((targets.size, 2)).at[batch.slots, 0].add(jnp.where(batch.slots >= 0, slopes, 0))
    )
    slopes = constrain(summed.reshape(*targets.shape, 2), decoder.mesh, "batch")
  request = Request(targets, jnp.asarray(batch.target_count), sampling, slopes)
  scores = score_targets(decoder, with_entropy, hidden, transformer.output_table(params), request)
  packed = scores[..., 0], scores[..., 1], transformer.values(params, hidden)
  unpacked = (jnp.where(batch.slots >= 0, x.ravel()[batch.slots], 0) for x in packed)
  return Scores(*(constrain(x, decoder.mesh) for x in unpacked))  # Every host reads them whole.
