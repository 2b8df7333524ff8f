"""This module defines the package's exceptions, and formats any exception for the user."""

import contextlib
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

_MAX_CHARACTERS = 1000


class InputError(ValueError):
  """This error means that a config, file or run directory cannot be used.

  The message names the cause and the fix.
  """


class StorageError(InputError):
  """This error means that a disk is full or cannot be written to."""


class StoppedError(InputError):
  """This error means that training had begun, and stopped because it kept failing.

  A later try may do better, as after an outage.
  """


class DivergedError(StoppedError):
  """This error means that training stopped because its gradients were not finite."""


class ToolUnavailableError(RuntimeError):
  """A tool raises this error when its backend is down.

  The episode then counts as failed, and not as answered wrongly.
  """


class OverdueError(RuntimeError):
  """This error means that a call into the user's code timed out."""


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
  """This starts the message of an `InputError` with the place that it comes from, if any."""
  try:
    yield
  except InputError as error:
    if not place:
      raise
    raise type(error)(f"In {place}: {error}") from error


def describe(error: BaseException) -> str:
  """This returns an error's type and message, and the line of the user's code that it came from."""
  frames = [] if isinstance(error, OverdueError) else traceback.extract_tb(error.__traceback__)
  return f"{type(error).__name__}: {str(error)[:_MAX_CHARACTERS]}{place_of(frames)}"


def place_of(frames: Sequence[traceback.FrameSummary]) -> str:
  """This returns " at FILE:LINE" for the innermost frame of the user's code, or "" if it has none.

  That is any code outside this package and the standard library. An installed library, such as
  the client that raised the error, is named only if there is no other.
  """
  package, standard = str(Path(__file__).parents[1]), sysconfig.get_path("stdlib")

  def is_user_code(file: str) -> bool:
    is_standard = file.startswith((standard, "<frozen", "<string>")) and "site-packages" not in file
    return not is_standard and not file.startswith(package)

  places = [f" at {f.filename}:{f.lineno}" for f in reversed(frames) if is_user_code(f.filename)]
  return min(places, key=lambda place: "site-packages" in place, default="")
