"""This module compiles a run's sampler and update from shapes alone, to estimate its memory."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference import batching, decoding
from agentrl_jax.inference.engine_config import EngineConfig
from agentrl_jax.inference.stop_compiler import StopCompiler
from agentrl_jax.inference.weights import abstract_weights
from agentrl_jax.learner import gradients, optimizer, packing
from agentrl_jax.learner.update import Learner
from agentrl_jax.models import sharding, transformer
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.attention.choice import FUSED_KERNELS
from agentrl_jax.models.attention.paged import is_fused
from agentrl_jax.models.huggingface import reading
from agentrl_jax.models.shapes import SHAPES
from agentrl_jax.models.sharding import bytes_of
from agentrl_jax.parts.model import Model
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.parts.tree import Parts
from agentrl_jax.training import assembly
from agentrl_jax.training.placement import place

_AUTOMATON_STATES = 32  # Enough for a tool's closing tag and an answer's.


@dataclasses.dataclass(frozen=True)
class Fit:
  """This holds the memory that each phase of a step takes on one device, and what it has."""

  setup: str
  phases: dict[str, dict[str, int]]  # The bytes on a device, by what they hold.
  capacity: int

  @property
  def peak(self) -> int:
    """This is the number of bytes in the phase that takes the most."""
    return max(sum(parts.values()) for parts in self.phases.values())

  @property
  def fits(self) -> bool:
    """This says whether the device has room for every phase."""
    return self.peak <= self.capacity

  def __str__(self) -> str:
    lines = [self.setup]
    for phase, parts in self.phases.items():
      lines.append(f"{phase}: {sum(parts.values()) / 2**30:.2f} GiB a chip")
      lines += [f"  {size / 2**30:6.2f}  {name}" for name, size in parts.items() if size]
    verdict = "It fits" if self.fits else "It does not fit"
    lines.append(f"{verdict}: {self.peak / 2**30:.2f} of {self.capacity / 2**30:.2f} GiB a chip.")
    return "\n".join(lines)


def fit(parts: Parts, devices: Sequence[jax.Device], capacity: int) -> Fit:
  """This estimates a run's memory on devices that have `capacity` bytes each."""
  architecture, rollout = _architecture(parts.model), parts.rollout
  # Offline, libtpu takes the first host's chips for a smaller slice, and fails on their ids.
  learning, sampling = place(
    parts.model, parts.mesh, architecture, devices, devices[-1].process_index
  )
  kernel, hosts = parts.model.attention, len({device.process_index for device in devices})
  if kernel == "auto":
    kernel = FUSED_KERNELS.get(sharding.platform_of(learning.mesh), ("xla",))[0]
  absent: Any = None  # No environment or tokenizer is loaded.
  resources = LoopResources(absent, absent, absent, rollout, absent)
  learning, sampling = (dataclasses.replace(d, attention=kernel) for d in (learning, sampling))
  learner = parts.learner.for_policy(learning, parts.loss, resources)
  stops = StopCompiler(())
  stops.table = np.zeros((_AUTOMATON_STATES, architecture.token_count), np.int32)
  sampler = assembly.engine_config(rollout, sampling, stops, hosts)

  params = transformer.abstract_params(learner.decoder)
  state = optimizer.abstract_state(learner.decoder, learner.optimizer)
  labeller = parts.prm and parts.prm.labeller(rollout.sampled_group_size)
  moments = "Adam's moments" if learner.optimizer.custom is None else "the optimizer's state"
  resident = {
    "weights": bytes_of(params),
    moments: bytes_of(state.optimizer_state),
    "reference": bytes_of(state.params) * parts.needs_reference,
    "the PRM and its moments": bytes_of((state.params, state.optimizer_state)) * parts.learns_prm,
  }
  update = {
    "gradient": bytes_of(state.params),
    "the update's working memory": update_bytes(learner, rollout.max_tokens),
  }
  versions = (rollout.staleness + 1) * (2 if labeller and labeller.reference_prover else 1)
  copies = {"the sampler's weights": bytes_of(abstract_weights(sampler.decoder)) * versions}
  sample = {
    "KV cache": bytes_of(sampler.abstract_cache(sampler.page_limit)),
    "the sampler's working memory": sampler_bytes(sampler, learner.sampling),
  }
  # A table is gathered whole, copied if it must last, and cut up for the sampler's devices.
  tables = 1 + bool(rollout.staleness) + sampling.mesh.shape["data"] if len(devices) > 1 else 0
  handover = {"a table in transit": tables * transformer.output_table(params).size * 4}
  if parts.mesh.sampler_devices:
    phases = {"Sampling chips": copies | sample}
    phases |= {"Learning chips, handing over": resident | handover}
    phases |= {"Learning chips, updating": resident | update}
  elif rollout.staleness:
    phases = {"Handing over while sampling": resident | copies | sample | handover}
    phases |= {"Updating while sampling": resident | copies | sample | update}
  else:
    phases = {"Handing over": resident | copies | handover, "Sampling": resident | copies | sample}
    phases |= {"Updating": resident | update}
  count = sum(x.size for x in jax.tree.leaves(params))
  setup = (
    f"{parts.model.source}: {count:,} parameters on {len(devices)} chips in {hosts} host(s), "
    f"with {kernel} attention to learn and {'pallas' if is_fused(sampling) else 'xla'} to sample.\n"
    f"Meshes (data, fsdp, tensor): {learning.mesh.devices.shape} to learn, and "
    f"{sampling.mesh.devices.shape} on each host to sample."
  )
  return Fit(setup, phases, capacity)


def _architecture(model: Model) -> Architecture:
  if model.scratch:
    return model.scratch.architecture(model.scratch.vocab_size)
  shape = SHAPES.get(model.source) or reading.shape_of(model.source)
  return shape.for_context(math.inf if model.long_rope else 0)


def update_bytes(learner: Learner, max_tokens: int) -> int:
  """This returns an update's working memory, for episodes of up to `max_tokens`."""
  decoder, adam, loss = learner.decoder, learner.optimizer, learner.loss
  params, state = transformer.abstract_params(decoder), optimizer.abstract_state(decoder, adam)
  trained, moments = state.params, state.optimizer_state
  shape, rows = learner.minibatch_shape, sharding.shard_count(decoder.mesh, "batch")
  batch = packing.widest(shape, rows, learner.micro_batch_tokens, max_tokens)
  per_token: Any = jax.ShapeDtypeStruct(shape, jnp.float32)
  to_add = gradients.micro_batch_loss, decoder, trained, params
  inputs = loss, learner.sampling, batch, gradients.LossInputs(*[per_token] * 6), per_token
  return max(
    _working_bytes(gradients.add_gradient, *to_add, *inputs),
    _working_bytes(optimizer.next_params, decoder, adam, trained, moments, trained, 1.0, 1.0),
    _working_bytes(optimizer.next_moments, decoder, adam, moments, trained, trained, 1.0),
  )


def sampler_bytes(sampler: EngineConfig, sampling: Sampling) -> int:
  """This returns the working memory of prefill or of decoding, whichever needs more."""

  def zeros(*shape: int) -> Any:
    return np.zeros(shape, np.int32)

  decoder, weights = sampler.decoder, abstract_weights(sampler.decoder)
  cache, width = sampler.abstract_cache(sampler.page_limit), sampler.table_width
  rows, size = sampler.slots, batching.CHUNK_SIZES[0]  # Short chunks gather the most pages.
  state = decoding.DecodeState._make([*zeros(6, rows), zeros(rows, 2).astype(np.uint32), None])
  stops: tuple[Any, Any, Any] = sampler.stops.table, *batching.stop_columns(sampler, [], rows)
  context = sampler.attention(zeros(rows, 1), zeros(rows, width))
  rules = decoding.Rules(*stops, sampling, rows, sampler.patience, decoding.DECODE_STEPS)
  to_decode = sampler.distinct_rows, weights, cache, context, decoding.Progress.start(state), rules

  tokens = zeros(sampler.prefill_sizes[-1] // size, size)
  embedded = jax.eval_shape(
    lambda params: transformer.embed(decoder, params, tokens, tokens), weights.non_layer
  )
  chunks = sampler.attention(tokens, zeros(len(tokens), width))
  to_read = weights.layers[0], np.False_, *embedded, chunks, cache[0]
  return max(
    _working_bytes(decoding.decode, decoder, *to_decode),
    _working_bytes(decoding.cached_layer, decoder, *to_read),
  )


def _working_bytes(function: Any, *arguments: Any) -> int:
  """This returns the bytes that a compiled function needs besides its arguments."""
  used = function.lower(*arguments).compile().memory_analysis()
  outputs = used.output_size_in_bytes - used.alias_size_in_bytes
  return used.temp_size_in_bytes + outputs + used.generated_code_size_in_bytes
