"""This module attends over the KV cache on a TPU, with JAX's `ragged_paged_attention`.

That kernel reads one array of pages, [P, K, 2H, D], in which each head's keys are followed by its
values. Shapes use the letters of `paged`.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.sharding import PartitionSpec

from agentrl_jax.models.decoder import Decoder
from agentrl_jax.models.sharding import sharding_for

_QUERIES = 32  # A program of the kernel computes this many tokens.
_BLOCK_PAGES, _BLOCK_BYTES = 8, 2 << 20  # VMEM holds two blocks of pages, each within both limits.
_TABLE_ENTRIES = 1 << 17  # A call's page table may take half of the 1 MiB of SMEM.


def attend(
  decoder: Decoder,
  q: jax.Array,
  pages: jax.Array,
  table: jax.Array,
  positions: jax.Array,
  window: jax.Array | None,
) -> jax.Array:
  """This returns the attention of q, [B, T, H, G, D]. The mesh may split only the heads."""
  mesh, size = decoder.mesh, decoder.architecture.window
  heads, whole = sharding_for(mesh, q.shape, (None, None, "heads")).spec, PartitionSpec()

  def run(window: int | None) -> jax.Array:
    kernel, specs = functools.partial(launch, window), (heads, heads, whole, whole)
    per_device = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
    return per_device(q, pages, table, positions)

  # The kernel's window is static, but layers with and without one share their compiled code.
  if window is None:
    return run(None)
  return jax.lax.cond(window == size, lambda: run(size), lambda: run(None))


def launch(
  window: int | None,
  q: jax.Array,
  pages: jax.Array,
  table: jax.Array,
  positions: jax.Array,
) -> jax.Array:
  """This attends for one device's heads, in as many calls as the page table needs."""
  block = min(
    max(_BLOCK_BYTES * len(pages) // (pages.size * pages.dtype.itemsize), 1), _BLOCK_PAGES
  )
  table = jnp.pad(table, ((0, 0), (0, -table.shape[1] % 128)))  # SMEM would pad it so anyway.
  rows = max(_TABLE_ENTRIES // table.shape[1], 1)
  parts = ((x[n : n + rows] for x in (q, table, positions)) for n in range(0, len(q), rows))
  return jnp.concatenate([_call(window, block, pages, *part) for part in parts])


def _call(
  window: int | None,
  block: int,
  pages: jax.Array,
  q: jax.Array,
  table: jax.Array,
  positions: jax.Array,
) -> jax.Array:
  """This makes each chunk a sequence of the kernel, which allows no padding between them."""
  real = positions.at[0, 0].max(0) >= 0  # It also needs at least one token.
  [rows] = jnp.nonzero(real[:, 0], size=len(q))
  [tokens] = jnp.nonzero(real.ravel(), size=real.size + -real.size % _QUERIES)
  out = ragged_paged_attention(
    q.reshape(real.size, -1, q.shape[-1])[tokens],
    pages,
    kv_lens=jnp.maximum(positions.max(1), 0)[rows] + 1,
    page_indices=table[rows],
    cu_q_lens=jnp.cumulative_sum(real.sum(1)[rows], include_initial=True),
    num_seqs=real[:, 0].sum(keepdims=True),
    sliding_window=window,
    num_kv_pages_per_block=block,
    num_queries_per_block=_QUERIES,
  )
  # Padding takes the output of the token before it, as the kernel leaves the rest unwritten.
  return out[jnp.cumsum(real) - 1].reshape(q.shape)
