"""This module scores a ranked list, and reads a score of relevance from a reply."""

import math
import re
from collections.abc import Sequence

from agentrl_jax.rewards.answers import unmarked
from agentrl_jax.text.thoughts import without_thoughts


def discount(rank: int) -> float:
  """This returns DCG's weight for a rank, which is counted from 1."""
  return 1 / math.log2(rank + 1)


def ndcg(hits: Sequence[bool], relevant: int) -> float:
  """This returns a list's DCG over the best that so many `relevant` items allow."""
  best = sum(map(discount, range(1, relevant + 1)))
  return sum(discount(rank) for rank, hit in enumerate(hits, 1) if hit) / best if best else 0.0


def relevance_score(reply: str) -> int | None:
  """This returns the integer from 0 to 10 that a reply gives as its answer, or else None."""
  found = re.fullmatch(r"(10|[0-9])\.?", unmarked(without_thoughts(reply)))
  return int(found[1]) if found else None
