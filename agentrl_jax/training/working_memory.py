"""This module compiles a run's programs from shapes alone, and reads the memory that they need.

A program's working memory is what it allocates besides its arguments.
"""

import dataclasses
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.algos.batch_losses import BatchInputs
from agentrl_jax.algos.logit_losses import LogitObjective
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference import batching, decoding
from agentrl_jax.inference.engine_config import EngineConfig
from agentrl_jax.inference.weights import abstract_weights
from agentrl_jax.learner import gradients, logits, optimizer, packing, routing, scoring
from agentrl_jax.learner.update import Learner
from agentrl_jax.models import sharding, transformer
from agentrl_jax.models.compiling import Jit
from agentrl_jax.models.decoder import Decoder, Params

_KNOWN: dict[tuple[Any, ...], int] = {}  # Many settings leave a program as it was.


def lowered_gradient(learner: Learner, longest: int) -> jax.stages.Lowered:
  """This lowers a micro-batch's gradient, for episodes that take up to `longest` tokens."""
  decoder, shape = learner.decoder, learner.minibatch_shape
  per_token: Any = jax.ShapeDtypeStruct(shape, jnp.float32)
  batch, targets = _widest(learner, shape, longest), gradients.LossInputs(*[per_token] * 6)
  if getattr(learner.loss.objective, "reads_turns", False):
    targets = dataclasses.replace(targets, turn=per_token.update(dtype=jnp.int32))
  mask, returns = per_token.update(dtype=bool), per_token.update(shape=shape[:1])
  others = BatchInputs(mask, per_token, per_token, returns, returns.update(dtype=jnp.int32))
  inputs = learner.loss, learner.sampling, batch, targets, per_token, learner.loss.batch and others
  tokens = None
  if isinstance(objective := learner.loss.objective, LogitObjective):
    size = logits.list_length(batch.targets.shape[1])
    listed = jax.ShapeDtypeStruct((len(batch.targets), size), jnp.int32)
    states = jax.ShapeDtypeStruct((*listed.shape, decoder.architecture.width), jnp.float32)
    table = transformer.output_table(transformer.abstract_params(decoder))
    teacher: Any = (states, table) if objective.has_teacher else (None, None)
    tokens = logits.PolicyTokens(listed, per_token.update(dtype=jnp.int32), per_token, *teacher)  # type: ignore[arg-type]
  return _lowered_sum(gradients.micro_batch_loss, decoder, *inputs, tokens)


def update_bytes(learner: Learner, longest: int) -> int:
  """This returns the working memory of a gradient or of the optimizer, whichever needs more."""
  return max(_bytes(learner.decoder, lowered_gradient(learner, longest)), _optimizer_bytes(learner))


def head_update_bytes(learner: Learner, longest: int) -> int:
  """This is `update_bytes` for a PRM that trains through its scalar head."""
  decoder, shape = learner.decoder, learner.minibatch_shape
  inputs = _widest(learner, shape, longest), jax.ShapeDtypeStruct((*shape, 2), jnp.float32)
  lowered = _lowered_sum(gradients.head_loss, decoder, *inputs)
  return max(_bytes(decoder, lowered), _optimizer_bytes(learner))


def scoring_bytes(learner: Learner, params: Params, longest: int) -> int:
  """This returns the working memory of a pass that computes log-probabilities and values."""
  decoder, shape = learner.decoder, (learner.batch_size, learner.max_policy_tokens)
  inputs = decoder, False, params, _widest(learner, shape, longest), learner.sampling
  return _bytes(decoder, Jit(scoring.score, static_argnums=(0, 1)).lower(*inputs))


def probe_bytes(learner: Learner, longest: int) -> int:
  """This returns the working memory of a pass that gives every device a row's hidden states."""
  decoder = learner.decoder
  inputs = decoder, transformer.abstract_params(decoder), _widest(learner, (0, 0), longest)
  return _bytes(decoder, Jit(scoring.target_states, static_argnums=0).lower(*inputs))


def decoding_bytes(sampler: EngineConfig, pages: int, sampling: Sampling) -> int:
  """This returns the working memory of decoding a full batch, over a cache of so many pages."""
  decoder, rows = sampler.decoder, sampler.slots
  keys = _zeros(rows, 2).astype(np.uint32)
  state = decoding.DecodeState._make([*_zeros(6, rows), keys, None, None])
  stops: tuple[Any, Any, Any] = sampler.stops.table, *batching.stop_columns(sampler, [], rows)
  context = sampler.attention(_zeros(rows, 1), _zeros(rows, sampler.table_width))
  rules = decoding.Rules(*stops, sampling, rows, sampler.patience, decoding.DECODE_STEPS)
  held = abstract_weights(decoder), sampler.abstract_cache(pages)
  inputs = sampler.distinct_rows, *held, context, decoding.Progress.start(state), rules
  return _bytes(decoder, decoding.decode.lower(decoder, *inputs))


def prefill_bytes(sampler: EngineConfig, pages: int) -> int:
  """This returns the working memory of prefill, which runs one layer at a time.

  It is compiled anew for each set of devices, since a compiler can refuse one host's collectives.
  """
  decoder, weights, size = sampler.decoder, abstract_weights(sampler.decoder), batching.CHUNK_SIZES
  tokens = _zeros(sampler.prefill_sizes[-1] // size[0], size[0])  # Short chunks gather most pages.
  embedded = jax.eval_shape(
    lambda params: transformer.embed(decoder, params, tokens, tokens), weights.non_layer
  )
  chunks = sampler.attention(tokens, _zeros(len(tokens), sampler.table_width))
  kinds, cache = decoder.architecture.kinds, sampler.abstract_cache(pages)
  lowered = (
    decoding.cached_layer.lower(decoder, weights.layers[n], np.False_, *embedded, chunks, cache[n])
    for n in map(kinds.index, set(kinds))
  )
  return max(_bytes(decoder, each, decoder.mesh.device_ids.tobytes()) for each in lowered)


def _zeros(*shape: int) -> Any:
  return np.zeros(shape, np.int32)


def _widest(learner: Learner, shape: tuple[int, int], longest: int) -> packing.MicroBatch:
  rows = sharding.shard_count(learner.decoder.mesh, "batch")
  batch = packing.widest(shape, rows, learner.micro_batch_tokens, longest)
  replays = learner.replays_routing
  return routing.with_routing(learner.decoder.architecture, [], batch) if replays else batch


def _lowered_sum(loss: Any, decoder: Decoder, *inputs: Any) -> jax.stages.Lowered:
  weights = optimizer.abstract_trained(decoder), transformer.abstract_params(decoder)
  return gradients.add_gradient.lower(loss, decoder, *weights, *inputs)


def _optimizer_bytes(learner: Learner) -> int:
  decoder, own = learner.decoder, learner.optimizer
  state = optimizer.abstract_state(decoder, own)
  trained, moments = state.params, state.optimizer_state
  if own.custom is not None:
    return _bytes(decoder, optimizer.custom_update.lower(decoder, own, state, trained, 1.0, 1.0))
  return max(
    _bytes(decoder, optimizer.next_params.lower(decoder, own, trained, moments, trained, 1.0, 1.0)),
    _bytes(decoder, optimizer.next_moments.lower(decoder, own, moments, trained, trained, 1.0)),
  )


def _bytes(decoder: Decoder, lowered: jax.stages.Lowered, *distinction: Any) -> int:
  """This compiles a program, unless an equal one has been compiled for the same kind of device."""
  text = hashlib.sha256(lowered.as_text().encode()).digest()
  if (key := (text, decoder.mesh.devices.flat[0].device_kind, *distinction)) not in _KNOWN:
    used: Any = lowered.compile().memory_analysis()
    outputs = used.output_size_in_bytes - used.alias_size_in_bytes
    _KNOWN[key] = used.temp_size_in_bytes + outputs + used.generated_code_size_in_bytes
  return _KNOWN[key]
