"""This module attends over the KV cache in one GPU kernel, which reads only the pages in use.

An XLA loop over blocks would ask the host after each whether to go on. Where there are too few
queries to fill the GPU, several programs split each query's blocks, as in Flash-Decoding (Dao et
al. 2023). Shapes use the letters of `paged`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.sharding import Mesh, PartitionSpec

from agentrl_jax.models.attention import tiles
from agentrl_jax.models.attention.softmax import NO_WINDOW, Softmax
from agentrl_jax.models.attention.tiles import Ref
from agentrl_jax.models.sharding import platform_of, sharding_for

PROGRAMS = 256  # A launch aims at this many, about two for each of a large GPU's processors.
_LEAST_QUERIES = 16  # A tensor core's product needs at least this many rows.


def attend(mesh: Mesh, q: jax.Array, *inputs: jax.Array) -> jax.Array:
  """This runs `launch` on each device. The mesh may split the heads, but not the rows."""
  heads, whole = sharding_for(mesh, q.shape, (None, "heads")).spec, PartitionSpec()
  specs = heads, *[PartitionSpec(None, *heads)] * 2, whole, whole, whole
  kernel = functools.partial(launch, platform_of(mesh))
  return jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)(
    q, *inputs
  )


def launch(
  platform: str,
  q: jax.Array,
  keys: jax.Array,
  values: jax.Array,
  table: jax.Array,
  first: jax.Array,
  end: jax.Array,
) -> jax.Array:
  """This returns the attention of q, [B, H, G*T, D], in the same shape.

  `keys` and `values` are [P, K, H, D], and `table` is [B, W]. Each token sees the positions from
  `first` up to but not including `end`, both [B, T].
  """
  (rows, heads, count, size), tiling = q.shape, tiles.tilings(platform, q).cached
  own = min(max(pl.next_power_of_2(count), _LEAST_QUERIES), tiling.own)
  blocks, padding = -(-count // own), -count % own
  splits = max(min(PROGRAMS // (rows * heads * blocks), 16), 1)

  # The pages are cut into the kernel's blocks, and the queries' spans become columns.
  cuts = max(keys.shape[1] // tiling.other, 1)
  keys, values = (x.reshape(len(x) * cuts, -1, heads, size) for x in (keys, values))
  table = (table[..., None] * cuts + jnp.arange(cuts)).reshape(rows, -1)
  spans = (jnp.tile(x, (1, count // x.shape[1])) for x in (first, end))
  first, end = (jnp.pad(x, ((0, 0), (0, padding)))[..., None] for x in spans)

  def output_block(row: jax.Array, head: jax.Array, program: jax.Array) -> tuple[Any, ...]:
    return jax.lax.rem(program, splits), row, head, jax.lax.div(program, splits), 0

  def result(width: int) -> tuple[jax.ShapeDtypeStruct, pl.BlockSpec]:
    like = jax.ShapeDtypeStruct((splits, rows, heads, count + padding, width), jnp.float32)
    return like, pl.BlockSpec((None, None, None, own, width), output_block)

  span = pl.BlockSpec((None, own, 1), lambda b, h, n: (b, jax.lax.div(n, splits), 0))
  query = pl.BlockSpec((None, None, own, size), lambda b, h, n: (b, h, jax.lax.div(n, splits), 0))
  like, out_specs = zip(result(1), result(1), result(size), strict=True)
  row_max, total, weighted = pl.pallas_call(
    functools.partial(_kernel, splits),
    out_shape=like,
    grid=(rows, heads, blocks * splits),
    in_specs=[query, *[pl.BlockSpec()] * 3, span, span],
    out_specs=out_specs,
    compiler_params=tiling.for_triton() if platform == "gpu" else None,
    interpret=platform == "cpu",
    name="paged_attention",
  )(jnp.pad(q, ((0, 0), (0, 0), (0, padding), (0, 0))), keys, values, table, first, end)
  row_max, total, weighted = (x[:, :, :, :count] for x in (row_max, total, weighted))
  share = jnp.exp2(row_max - row_max.max(0))
  return (share * weighted).sum(0) / jnp.maximum((share * total).sum(0), 1)  # Padding sees nothing.


def _kernel(
  splits: int, q: Ref, keys: Ref, values: Ref, table: Ref, first: Ref, end: Ref, *out: Ref
) -> None:
  """This computes the running softmax over this program's share of a row's visible blocks."""
  row, head, split = pl.program_id(0), pl.program_id(1), pl.program_id(2)
  q, first, end, size = q[...], first[...], end[...], keys.shape[1]
  start = jax.lax.div(jnp.where(first < end, first, NO_WINDOW).min(), size)
  start += jax.lax.rem(split, splits)

  def visit(index: jax.Array, softmax: Softmax) -> Softmax:
    column = start + index * splits
    block = table[row, column]
    offset = column * size + jax.lax.broadcasted_iota(jnp.int32, (len(q), size), 1)
    scores = tiles.scores(q, keys[block, :, head], (first <= offset) & (offset < end))
    return tiles.softmax_step(softmax, scores, values[block, :, head])

  count = pl.cdiv(jnp.maximum(pl.cdiv(end.max(), size) - start, 0), splits)
  for ref, value in zip(out, jax.lax.fori_loop(0, count, visit, Softmax.start(q)), strict=True):
    ref[...] = value
