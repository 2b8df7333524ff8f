"""Compares the results of two SQL queries."""

import collections
from typing import Any

from agentrl_jax.tools.sql import Rows

_MAX_TRIES = 10_000  # Pairings of columns, where many hold the same values.


def execution_match(rows: Rows, gold: Rows, *, ordered: bool) -> bool:
  """Spider's rule: with columns in some order, equal as multisets of rows, or as lists."""
  if len(rows) != len(gold) or not gold:
    return rows == gold
  ours, theirs = _columns(rows), _columns(gold)
  if len(ours) != len(theirs):
    return False
  if ordered:
    return collections.Counter(ours) == collections.Counter(theirs)
  pairings: list[list[int]] = [[]]  # Each gives our columns for the first few of theirs.
  for _ in range(_MAX_TRIES):
    if not pairings or len(pairings[-1]) == len(theirs):
      break
    chosen = pairings.pop()
    wanted = collections.Counter(zip(*theirs[: len(chosen) + 1], strict=True))
    unused = {column: index for index, column in enumerate(ours) if index not in chosen}
    for column, index in unused.items():
      if collections.Counter(zip(*(ours[i] for i in chosen), column, strict=True)) == wanted:
        pairings.append([*chosen, index])
  return bool(pairings) and len(pairings[-1]) == len(theirs)


def partial_match(rows: Rows, gold: Rows) -> float:
  """PaVeRL-SQL's share of gold columns whose values some column of ours holds, in any order.

  Unlike their code, it gives nothing if the numbers of rows differ.
  """
  if len(rows) != len(gold) or not gold:
    return float(rows == gold)
  ours, theirs = (
    collections.Counter(frozenset(collections.Counter(c).items()) for c in _columns(table))
    for table in (rows, gold)
  )
  return (ours & theirs).total() / theirs.total()


def _columns(rows: Rows) -> list[tuple[Any, ...]]:
  """Sums in another order differ in their last digits, so floats keep ten."""
  rounded = ([float(f"{x:.10g}") if isinstance(x, float) else x for x in row] for row in rows)
  return list(zip(*rounded, strict=True))
