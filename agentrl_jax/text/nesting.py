"""Nested values from a file, a flag or a policy, with one limit on their depth."""

import ast
import json
import math
import warnings
from typing import Any

MAX_DEPTH = 64  # Far below where writing, copying or pickling a value would overflow the stack.
_TOO_DEEP = f"nested over {MAX_DEPTH} levels deep"


class TooDeepError(ValueError):
  pass


def _check_depth(value: Any) -> None:
  level = [value]
  for _ in range(MAX_DEPTH + 1):
    if not (containers := [item for item in level if isinstance(item, dict | list | tuple)]):
      return
    level = [x for item in containers for x in (item.values() if isinstance(item, dict) else item)]
  raise TooDeepError(_TOO_DEEP)


def _finite(text: str) -> float:
  if not math.isfinite(number := float(text)):
    raise ValueError(f"{text:.20} is not a finite number")
  return number


STRICT = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
LENIENT = json.JSONDecoder(strict=False)  # Files have NaN, and line breaks inside strings.


def decode_at(decoder: json.JSONDecoder, text: str, start: int) -> tuple[Any, int]:
  """The value that starts there, and its end. Raises only `ValueError`."""
  try:
    value, end = decoder.raw_decode(text, start)
  except RecursionError:
    raise TooDeepError(_TOO_DEEP) from None
  if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
    _check_depth(value)
  return value, end


def loads(text: str, decoder: json.JSONDecoder = STRICT) -> Any:
  """By default standard JSON and nothing else, so that it can be written again as such."""
  value, end = decode_at(decoder, text := text.strip(), 0)
  if end < len(text):
    raise json.JSONDecodeError("Extra data", text, end)
  return value


def python_literal(text: str) -> Any:
  """Raises only `ValueError`."""
  try:
    with warnings.catch_warnings(action="ignore"):  # Of odd escapes, as in LaTeX.
      value = ast.literal_eval(text)
  except (SyntaxError, TypeError, OverflowError, RecursionError, MemoryError) as error:
    raise ValueError(error) from None
  _check_depth(value)
  return value
