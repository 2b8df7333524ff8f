"""This module derives each random seed from an address, which is a tuple that names the draw.

So no draw depends on what was drawn before it.
"""

import hashlib
import random

Address = tuple[int | str, ...]


def seed_at(*address: int | str) -> int:
  """This returns the 64-bit seed for an address, like (run seed, "train", step, episode, turn)."""
  return int.from_bytes(hashlib.blake2b(repr(address).encode(), digest_size=8).digest(), "big")


def rng_at(*address: int | str) -> random.Random:
  """This returns a new random generator that is seeded by the address."""
  return random.Random(seed_at(*address))
