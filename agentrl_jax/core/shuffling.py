"""This module picks each step's batch from the step's number, so resuming needs no saved state."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from agentrl_jax.core.seeding import Address, rng_at, seed_at

Item = TypeVar("Item")
MAX_SHUFFLED = 1 << 24  # A larger collection is sampled with replacement.


def batch_at(items: Sequence[Item], step: int, size: int, address: Address) -> list[Item]:
  """This returns the batch of a step, counted from 1. Each epoch shuffles `items` anew."""
  count = len(items)
  if count > MAX_SHUFFLED:
    rng = rng_at(*address, step)
    return [items[rng.randrange(count)] for _ in range(size)]
  places = (divmod(position, count) for position in range((step - 1) * size, step * size))
  return [items[int(_shuffled(count, seed_at(*address, epoch))[i])] for epoch, i in places]


@functools.lru_cache(maxsize=16)  # Each member of a mixture has an order of its own.
def _shuffled(count: int, seed: int) -> np.ndarray:
  return np.random.default_rng(seed).permutation(count)
