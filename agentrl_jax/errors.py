"""Errors that the user can fix, and how they are shown."""

import traceback
from pathlib import Path


class InputError(ValueError):
  """A config, file or run directory cannot be used. The message names the cause and the fix."""


def describe(error: BaseException) -> str:
  """One line, with the innermost place outside this package that the error passed through."""
  package = str(Path(__file__).parent)
  frames = traceback.extract_tb(error.__traceback__)
  theirs = [
    f for f in frames if not f.filename.startswith(package) and "contextlib" not in f.filename
  ]
  place = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
  return f"{type(error).__name__}: {error}{place}"
