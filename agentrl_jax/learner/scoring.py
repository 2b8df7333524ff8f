"""One pass over a micro-batch, with its results unpacked to [episodes, policy tokens]."""

import dataclasses

import jax
import jax.numpy as jnp

from agentrl_jax.learner.packing import MicroBatch
from agentrl_jax.models import transformer
from agentrl_jax.models.attention import TreeMask
from agentrl_jax.models.distribution import Sampling, score_targets
from agentrl_jax.models.sharding import constrain
from agentrl_jax.models.transformer import Decoder, Params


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
  hidden, _ = transformer.forward(decoder, params, tokens, positions, TreeMask(subtree_end))
  hidden = jax.vmap(lambda row, index: row[index])(hidden, predictors)
  table, token_count = transformer.output_table(params), decoder.architecture.token_count
  scores = score_targets(
    token_count, with_entropy, hidden, table, targets, batch.target_count, sampling
  )
  packed = scores[..., 0], scores[..., 1], transformer.values(params, hidden)
  return Scores(*(jnp.where(batch.slots >= 0, x.ravel()[batch.slots], 0) for x in packed))
