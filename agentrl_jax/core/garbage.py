"""This module makes Python's garbage collector run less often during training."""

import contextlib
import gc
from collections.abc import Iterator

# At Python's default of 700 or 2,000, a step's records reach the oldest generation before they die.
# That sets off full collections, which visit every object that the imports made.
_NEW_OBJECTS = 50_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
  """This context raises the number of new objects that starts a collection, unless that is off."""
  young, *older = gc.get_threshold()
  gc.set_threshold(young and max(young, _NEW_OBJECTS), *older)
  try:
    yield
  finally:
    gc.set_threshold(young, *older)
