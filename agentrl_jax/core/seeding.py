"""This module derives each random seed from an address, which is a tuple that names the draw.

So no draw depends on what was drawn before it.
"""

import hashlib
import random
from typing import Any

Address = tuple[int | str, ...]


def seed_at(*address: int | str) -> int:
  """This returns the 64-bit seed for an address, like (run seed, "train", step, episode, turn)."""
  return int.from_bytes(hashlib.blake2b(repr(address).encode(), digest_size=8).digest(), "big")


def rng_at(*address: int | str) -> random.Random:
  """This returns a new random generator that is seeded by the address."""
  return random.Random(seed_at(*address))


def lazy_rng_at(*address: int | str) -> random.Random:
  """This is `rng_at` for a generator that may go unused, as seeding costs as much as 100 draws."""
  return _Unseeded(address)


class _Unseeded(random.Random):
  """This generator becomes a plain, seeded one when any of its attributes is first read."""

  def __init__(self, address: Address) -> None:
    self._address = address

  def __getattribute__(self, name: str) -> Any:
    random.Random.seed(self, seed_at(*super().__getattribute__("_address")))
    self.__class__ = random.Random  # type: ignore[assignment]
    return getattr(self, name)
