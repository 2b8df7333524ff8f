"""This module reads what is written about each built-in method, and what its runs have shown."""

import functools
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

NOTES = Path(__file__).with_name("notes.toml")
EVIDENCE = Path(__file__).with_name("evidence.json")  # `experiments.document` writes this.


@functools.cache
def notes() -> Mapping[str, Mapping[str, str]]:
  """This returns each method's `summary`, `departures`, `source` and any further `needs`."""
  return tomllib.loads(NOTES.read_text("utf-8"))


@functools.cache
def evidence() -> Mapping[str, Mapping[str, Any]]:
  """This returns each method's `command`, the result of that `run`, and its `studies`' outcomes."""
  found: Mapping[str, Mapping[str, Any]] = json.loads(EVIDENCE.read_bytes())
  return found
