"""The process behind `math_equal`: reads [answer, gold] lines and prints True or False."""

import contextlib
import json
import logging
import sys
import warnings
from typing import Any

import math_verify

_MAX_MEMORY_BYTES = 2 << 30


def _parse(text: str) -> list[Any]:
  # LaTeX only: the default also fishes a last number out of prose, which rewards guess lists.
  return math_verify.parse(
    rf"\boxed{{{text}}}",
    [math_verify.LatexExtractionConfig()],
    extraction_mode="first_match",
    parsing_timeout=None,
  )


def _equal(answer: str, gold: str) -> bool:
  return math_verify.verify(_parse(gold), _parse(answer), timeout_seconds=None)


def main() -> None:
  logging.disable()
  warnings.simplefilter("ignore")
  _equal(r"\frac{x}{2} + \sqrt{2}", "x")  # Lazy imports must not count against the deadline.
  with contextlib.suppress(ImportError, ValueError, OSError):
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
  print("ready", flush=True)
  for line in sys.stdin:
    print(_equal(*json.loads(line)), flush=True)


if __name__ == "__main__":
  main()
