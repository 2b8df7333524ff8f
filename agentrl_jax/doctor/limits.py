"""This module measures what a device can do at best, and counts the least that a step needs."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from agentrl_jax.core.records import Episode, Origin, Segment
from agentrl_jax.models.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class Limits:
  """These are one device's measured limits."""

  flops: float  # A second, in a large matrix product.
  bandwidth: float  # Bytes a second, reading a large array.

  def __str__(self) -> str:
    return f"{self.flops / 1e9:,.0f} GFLOP/s and {self.bandwidth / 1e9:,.1f} GB/s"


def measure(dtype: str) -> Limits:
  """This measures the first device's limits."""
  flops, rows = product_flops(dtype), 1 << (16 if jax.default_backend() == "cpu" else 19)
  large = jnp.ones((rows, 2048))
  read = min(_best(jnp.sum, large), _best(lambda a: a @ a[0], large))
  return Limits(flops, large.nbytes / read)


def product_flops(dtype: str) -> float:
  """This measures the first device's FLOP/s in a large matrix product."""
  size = 2048 if jax.default_backend() == "cpu" else 8192
  square = jax.random.normal(jax.random.key(0), (size, size), dtype)
  return 2 * size**3 / _best(lambda a: jnp.matmul(a, a, preferred_element_type=jnp.float32), square)


def _best(function: Callable[[jax.Array], Any], array: jax.Array) -> float:
  compiled, seconds = jax.jit(function), []
  for _ in range(8):
    started = time.perf_counter()
    compiled(array).block_until_ready()
    seconds.append(time.perf_counter() - started)
  return min(seconds)


@dataclasses.dataclass(frozen=True)
class Work:
  """A step's work counts a shared segment once, and neither padding nor recomputation."""

  read_flops: float
  decode_flops: float
  decode_bytes: float
  update_flops: float

  def least_seconds(self, limits: Limits) -> dict[str, float]:
    """This returns the time that sampling and the update would take at the device's limits."""
    decode = max(self.decode_flops / limits.flops, self.decode_bytes / limits.bandwidth)
    return {
      "sampling": self.read_flops / limits.flops + decode,
      "update": self.update_flops / limits.flops,
    }


def work_of(a: Architecture, dtype: str, episodes: Sequence[Episode], slots: int) -> Work:
  """This counts the work of episodes that are decoded up to `slots` at a time.

  Decoding reads the weights in every step, and takes at least as many steps as the longest episode
  has sampled tokens. A prompt's keys and values are read once for all the episodes that share it.
  """
  matrices = a.layers * a.width * (2 * (a.heads + a.kv_heads) * a.head_dim + 3 * a.mlp_width)
  table, itemsize = a.vocab_size * a.width, jnp.dtype(dtype).itemsize
  starts = {}  # Each segment's first position.
  for episode in episodes:
    position = 0
    for segment in episode.turns[-1].action.path():
      starts[segment], position = position, position + len(segment.tokens)

  read = decode = 0.0
  for segment, start in starts.items():
    count = len(segment.tokens)
    attention = 4 * a.layers * a.heads * a.head_dim * (start + (count + 1) / 2)
    if segment.origin is Origin.POLICY:
      decode += count * (2 * matrices + attention + 2 * table)
    else:
      read += count * (2 * matrices + attention)

  longest: dict[Segment, int] = {}  # For each prompt, the most tokens that an episode samples.
  for episode in episodes:
    prompt = episode.turns[-1].action.path()[0]
    longest[prompt] = max(longest.get(prompt, 0), episode.policy_tokens)
  actions = [s for s in starts if s.origin is Origin.POLICY]
  own = sum(
    len(s.tokens) * (starts[s] - len(s.path()[0].tokens) + len(s.tokens) / 2) for s in actions
  )
  # The cached tokens that are read, summed over the decoding steps.
  cached = own + sum(len(prompt.tokens) * steps for prompt, steps in longest.items())
  steps = max(*longest.values(), -(-sum(len(s.tokens) for s in actions) // slots))
  weight_bytes = matrices * itemsize + table * 4
  token_bytes = 2 * a.layers * a.kv_heads * a.head_dim * itemsize
  return Work(read, decode, steps * weight_bytes + cached * token_bytes, 3 * (read + decode))
