"""This module runs the model over a micro-batch, and unpacks the results to [E, L] arrays."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.core.sampling import Sampling
from agentrl_jax.learner.images import encoded
from agentrl_jax.learner.packing import MicroBatch
from agentrl_jax.models import transformer
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.head import Request, score_targets
from agentrl_jax.models.sharding import constrain


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
  """These are a model's outputs for the policy's tokens.

  Each is [E, L] float32, and is 0 for tokens that are not in the micro-batch.
  """

  logprobs: jax.Array
  entropies: jax.Array  # These are 0 unless they were asked for.
  values: jax.Array  # The value head gives these for the context before each token.


def score(
  decoder: Decoder,
  with_entropy: bool,
  params: Params,
  batch: MicroBatch,
  sampling: Sampling,
  cotangents: jax.Array | np.ndarray | None = None,
  *,
  detach_values: bool = False,
) -> Scores:
  """This returns the log-probabilities, entropies and values of a micro-batch's policy tokens.

  A caller that passes `cotangents` [E, L] promises that they are exactly the gradient of its loss
  with respect to the log-probabilities.
  """
  [targets], hidden = _by_row(decoder, batch.targets), predictor_states(decoder, params, batch)
  if cotangents is not None:
    summed = jnp.zeros((targets.size, 2))
    summed = summed.at[batch.slots, 0].add(jnp.where(batch.slots >= 0, cotangents, 0))
    cotangents = constrain(summed.reshape(*targets.shape, 2), decoder.mesh, "batch")
  request = Request(targets, jnp.asarray(batch.target_count), sampling, cotangents)
  scores = score_targets(decoder, with_entropy, hidden, transformer.output_table(params), request)
  values = transformer.values(params, jax.lax.stop_gradient(hidden) if detach_values else hidden)
  packed = scores[..., 0], scores[..., 1], values
  return Scores(*(_unpacked(decoder, batch, x) for x in packed))


def predictor_states(decoder: Decoder, params: Params, batch: MicroBatch) -> jax.Array:
  """This returns the hidden state that predicts each target, [R, P, width]."""
  return _gather(_hidden(decoder, params, batch), *_by_row(decoder, batch.predictors))


def head_outputs(decoder: Decoder, params: Params, batch: MicroBatch) -> jax.Array:
  """This returns the scalar head before and after each policy token, [E, L, 2], without logits."""
  values = transformer.values(params, _hidden(decoder, params, batch))
  sides = _by_row(decoder, batch.predictors, batch.places)
  return jnp.stack([_unpacked(decoder, batch, _gather(values, side)) for side in sides], -1)


def target_states(decoder: Decoder, params: Params, batch: MicroBatch) -> jax.Array:
  """This returns the hidden state at each target itself, [R * P, width], replicated."""
  states = _gather(_hidden(decoder, params, batch), *_by_row(decoder, batch.places))
  return constrain(states.reshape(-1, states.shape[-1]), decoder.mesh)


def flat_predictor_states(decoder: Decoder, params: Params, batch: MicroBatch) -> jax.Array:
  """This is `predictor_states` as [R * P, width], replicated."""
  states = predictor_states(decoder, params, batch)
  return constrain(states.reshape(-1, states.shape[-1]), decoder.mesh)


def router_inputs(decoder: Decoder, params: Params, batch: MicroBatch) -> jax.Array:
  """This returns what the last layer's router reads before each policy token, [E, L, width]."""
  tokens, positions, ends, predictors = _by_row(
    decoder, batch.tokens, batch.positions, batch.subtree_end, batch.predictors
  )
  rows = tokens, positions, ends, encoded(decoder, params, batch.images)
  inputs = _gather(transformer.last_router_input(decoder, params, *rows), predictors)
  own = inputs.reshape(-1, inputs.shape[-1])[batch.slots]
  return constrain(jnp.where(batch.slots[..., None] >= 0, own, 0), decoder.mesh)


def _by_row(decoder: Decoder, *arrays: np.ndarray) -> list[jax.Array]:
  return [constrain(jnp.asarray(array), decoder.mesh, "batch") for array in arrays]


def _hidden(decoder: Decoder, params: Params, batch: MicroBatch) -> jax.Array:
  tokens, positions, ends = _by_row(decoder, batch.tokens, batch.positions, batch.subtree_end)
  [routing] = [None] if batch.routing is None else _by_row(decoder, batch.routing)
  images = encoded(decoder, params, batch.images)
  return transformer.forward(decoder, params, tokens, positions, ends, routing, images)


_gather = jax.vmap(lambda row, index: row[index])


def _unpacked(decoder: Decoder, batch: MicroBatch, packed: jax.Array) -> jax.Array:
  """This gathers packed values [R, P] into [E, L], replicated so that every host can read them."""
  return constrain(jnp.where(batch.slots >= 0, packed.ravel()[batch.slots], 0), decoder.mesh)
