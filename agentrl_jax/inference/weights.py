"""This module lays out the learner's weights for sampling, on the sampler's mesh."""

import collections
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from agentrl_jax.inference.resharding import resharded
from agentrl_jax.models.compiling import on_one_cpu
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.transformer import abstract_params


class Weights(NamedTuple):
  """These are the engine's weights, with the layers unstacked."""

  non_layer: Params  # These are the embedding, the final norm, the heads and any tower.
  layers: list[Params]


def abstract_weights(decoder: Decoder) -> Weights:
  """This returns each weight's shape, dtype and sharding, as a `jax.ShapeDtypeStruct`."""

  def one_layer(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    placed = x.sharding.update(spec=x.sharding.spec[1:])
    return jax.ShapeDtypeStruct(x.shape[1:], _dtype_of(decoder, x), sharding=placed)

  non_layer = dict(abstract_params(decoder))
  layer = jax.tree.map(one_layer, non_layer.pop("layers"))
  kinds = decoder.architecture.kinds
  return Weights(non_layer, [{name: layer[name] for name in filter(k.has, layer)} for k in kinds])


def sampler_weights(decoder: Decoder, params: Mapping[str, Any], *, copy: bool = False) -> Weights:
  """This moves the learner's `params` to the decoder's mesh, one layer or table at a time.

  Every host must call it. With `copy`, the result outlives the next update of `params`.
  """
  like, source = abstract_weights(decoder), params["final_norm"].sharding.mesh
  parts = _parts(params, like)
  if source.size == 1 and on_one_cpu(decoder):
    placed = [_as_views(*part, copy=copy) for part in parts]
  else:
    staging = _staging_mesh(source, decoder.mesh)
    placed = [_moved(source, staging, *part, copy=copy) for part in parts]
  count = len(like.non_layer)
  return Weights({name: x for part in placed[:count] for name, x in part.items()}, placed[count:])


def handover_bytes(learner: Decoder, sampler: Decoder) -> int:
  """This returns the most that a device needs to move one part, besides the two sets of weights."""
  source, staging = learner.mesh, _staging_mesh(learner.mesh, sampler.mesh)
  parts = _parts(abstract_params(learner), abstract_weights(sampler))
  needed = [0]
  for arrays, entries, like in {tuple(part.like): part for part in parts}.values():
    used = _taking(source, staging, arrays, like).lower(arrays, entries).compile().memory_analysis()
    is_final = staging == sampler.mesh
    needed.append(used.temp_size_in_bytes + (0 if is_final else used.output_size_in_bytes))
  return max(needed)


class _Part(NamedTuple):
  """A part is moved at once. It is one layer, or one of the weights outside the layers."""

  arrays: Params  # These are the learner's.
  entries: dict[str, int]  # A layer takes this entry of each stack.
  like: Params


def _parts(params: Mapping[str, Any], like: Weights) -> list[_Part]:
  parts = [_Part({name: params[name]}, {}, {name: x}) for name, x in like.non_layer.items()]
  taken = collections.Counter[str]()  # A stack has an entry only for the layers that use it.
  for layer in like.layers:
    stacks = {name: params["layers"][name] for name in layer}
    parts.append(_Part(stacks, {name: taken[name] for name in layer}, layer))
    taken.update(layer.keys())
  return parts


def _dtype_of(decoder: Decoder, stack: jax.Array | jax.ShapeDtypeStruct) -> np.dtype:
  """Matrices are cast to the compute dtype. Quantized ones, and their scales, stay as they are."""
  return jnp.dtype(decoder.dtype) if stack.ndim > 2 and stack.dtype == "float32" else stack.dtype


def _sliced(arrays: Params, entries: Mapping[str, Any]) -> Params:
  layer = {name: jax.tree.map(lambda x, n=n: x[n], arrays[name]) for name, n in entries.items()}
  return layer or arrays


def _as_views(arrays: Params, entries: Mapping[str, int], like: Params, *, copy: bool) -> Params:
  """This unstacks a layer through NumPy, whose slices of a CPU's arrays need no new memory."""
  views = _sliced(jax.tree.map(np.asarray, arrays), entries)
  cast = jax.tree.map(lambda x, y: x.astype(y.dtype, copy=copy), views, like)
  # An array that XLA cannot alias is copied in the background, and must be before its donation.
  return jax.block_until_ready(jax.device_put(cast, jax.tree.map(lambda x: x.sharding, like)))


def _staging_mesh(source: Mesh, target: Mesh) -> Mesh:
  """This arranges the learner's devices so that they hold the very shards that the sampler needs.

  If each host samples alone, each gets a whole copy. Its shards are cut as the sampler's are,
  unless the host's learning devices cannot be divided in that way.
  """
  devices = list(source.devices.flat)
  if devices == list(target.devices.flat):
    return target
  devices.sort(key=lambda device: device.process_index)
  sizes, hosts = target.devices.shape[1:], len({device.process_index for device in devices})
  if len(devices) // hosts % math.prod(sizes):
    sizes = (1,) * len(sizes)
  return Mesh(np.array(devices).reshape(-1, *sizes), target.axis_names, target.axis_types)


def _moved(
  source: Mesh, staging: Mesh, arrays: Params, entries: dict[str, int], like: Params, *, copy: bool
) -> Params:
  def from_staging(x: jax.Array, y: jax.ShapeDtypeStruct) -> jax.Array:
    if x.sharding != (staged := y.sharding.update(mesh=staging)):
      x = jax.device_put(x, staged)
    if staging == y.sharding.mesh:
      return x
    shards = {str(shard.index): shard.data for shard in x.addressable_shards}
    whole = x.addressable_data(0)  # It is used only if the staging mesh splits nothing.
    places = y.sharding.addressable_devices_indices_map(y.shape).items()
    own = [
      jax.device_put(shards[str(index)] if str(index) in shards else whole[index], device)
      for device, index in places
    ]
    return jax.make_array_from_single_device_arrays(y.shape, y.sharding, own)

  pairs = zip(jax.tree.leaves(arrays), jax.tree.leaves(like), strict=True)
  if not (entries or copy) and all(x.sharding == y.sharding for x, y in pairs):
    return arrays
  moved = jax.tree.map(from_staging, _taking(source, staging, arrays, like)(arrays, entries), like)
  return jax.block_until_ready(moved)  # So a device never has two parts in transit.


def _taking(source: Mesh, staging: Mesh, arrays: Params, like: Params) -> Any:
  """This returns the program that cuts a part out of the learner's weights, and reshards it.

  A program has one order of devices. If `staging` has another, the shards must still be permuted.
  """
  mesh = Mesh(source.devices.reshape(staging.devices.shape), source.axis_names, source.axis_types)

  def sliced(x: Any, y: jax.ShapeDtypeStruct) -> NamedSharding:
    return x.sharding.update(spec=x.sharding.spec[x.ndim - y.ndim :])

  leaves, structure = jax.tree.flatten(like)
  sources = tuple(map(sliced, jax.tree.leaves(arrays), leaves))
  targets = tuple(x.sharding.update(mesh=mesh) for x in leaves)
  return _program(structure, tuple(x.dtype for x in leaves), sources, targets)


@functools.cache
def _program(
  structure: Any,
  dtypes: tuple[np.dtype, ...],
  sources: tuple[NamedSharding, ...],
  targets: tuple[NamedSharding, ...],
) -> Any:
  def take(arrays: Params, entries: Mapping[str, jax.Array]) -> Params:
    cast = map(jnp.astype, jax.tree.leaves(_sliced(arrays, entries)), dtypes)
    return structure.unflatten(list(map(resharded, cast, sources, targets)))

  return jax.jit(take, out_shardings=structure.unflatten(targets))
