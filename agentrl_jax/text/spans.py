"""This module finds the tokens that a part of a text was sampled as, without encoding it again."""

import itertools
import re
from collections.abc import Sequence


def in_matches(
  pieces: Sequence[bytes], tokens: Sequence[int], pattern: re.Pattern[bytes]
) -> list[bool]:
  """This marks each token that overlaps a match in their text. `pieces` has each token's bytes."""
  texts = [pieces[token] for token in tokens]
  matches = [match.span() for match in pattern.finditer(b"".join(texts))]
  spans = itertools.pairwise([0, *itertools.accumulate(map(len, texts))])
  return [any(start < b and a < end for a, b in matches) for start, end in spans]
