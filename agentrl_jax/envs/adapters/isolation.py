"""This module keeps a library of games from sharing global state among episodes and the host.

TextArena and GEM draw from the global generators of `random` and NumPy, download word lists when a
game is made, and change the settings of logging and warnings when they are imported.
"""

import contextlib
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from agentrl_jax.core.errors import InputError, describe

_LOCK = threading.Lock()
_MAX_ACTION_CHARACTERS = 4000  # Games pass any digits to `int`, which raises beyond 4,300.


@contextlib.contextmanager
def isolated(seed: int) -> Iterator[None]:
  """This context seeds the global generators and turns NLTK's downloads off, and then undoes both.

  Only one thread is inside it at a time.
  """
  import nltk

  with _LOCK:
    states, download = (random.getstate(), np.random.get_state()), nltk.download
    try:
      random.seed(seed)
      np.random.seed(seed % 2**32)
      nltk.download = lambda *args, **options: False
      yield
    finally:
      nltk.download = download
      random.setstate(states[0])
      np.random.set_state(states[1])


@contextlib.contextmanager
def importing() -> Iterator[None]:
  """This context undoes any `logging.basicConfig` and any new filter of warnings."""
  root = logging.getLogger()
  level, handlers = root.level, list(root.handlers)
  try:
    with warnings.catch_warnings():
      yield
  finally:
    root.setLevel(level)
    root.handlers[:] = handlers


def try_out(key: str, name: str, start: Callable[[], Any]) -> Any:
  """This starts a first game, and raises `InputError` with the reason if that fails."""
  try:
    return start()
  except InputError:
    raise
  except Exception as error:
    if isinstance(error, LookupError) and "nltk" in str(error).lower():
      raise InputError(
        f"{key}: {name} needs NLTK's word lists. To download them, run: "
        "python -m nltk.downloader words averaged_perceptron_tagger_eng"
      ) from None
    raise InputError(f"{key}: cannot start {name}: {describe(error)}") from None


def clipped(action: str) -> str:
  """This returns the end of a long action, which is where its move usually is."""
  return action[-_MAX_ACTION_CHARACTERS:]
