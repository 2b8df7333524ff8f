"""What a single setting may hold."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Rule:
  type: type  # `object` if several types will do.
  description: str
  accepts: Callable[[Any], bool] = lambda _: True

  def allows(self, value: Any) -> bool:
    if isinstance(value, bool) and self.type in (int, float):
      return False
    types = (int, float) if self.type is float else self.type
    return isinstance(value, types) and self.accepts(value)


@dataclasses.dataclass(frozen=True)
class Setting:
  default: Any
  rule: Rule
  meaning: str


def integer(low: int, high: float = math.inf) -> Rule:
  limits = f"{low} or more" if high == math.inf else f"from {low} to {high}"
  return Rule(int, f"an integer, {limits}", lambda value: low <= value <= high)


def one_of(*choices: str) -> Rule:
  return Rule(str, f"one of {', '.join(choices)}", lambda value: value in choices)


def listed(names: Sequence[str]) -> str:
  return ", ".join(f"`{name}`" for name in names)


TEXT = Rule(str, "text")
FLAG = Rule(bool, "true or false")
POSITIVE = Rule(float, "a number above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = Rule(float, "a number, 0 or more", lambda value: 0 <= value < math.inf)
FRACTION = Rule(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
DECAY = Rule(float, "a number from 0 to below 1", lambda value: 0 <= value < 1)
MASS = Rule(float, "a number above 0, up to 1", lambda value: 0 < value <= 1)
MESH_SIZE = Rule(int, "a positive integer or -1", lambda value: value > 0 or value == -1)
PART = Rule(object, "a name, module:attribute or an object", lambda value: value is not None)
PARTS = Rule(list, "a list of names, module:attribute strings or functions")
WORDS = Rule(list, "a list of strings", lambda value: all(isinstance(x, str) for x in value))
OPTIONS = Rule(dict, "a dict")
LEVELS = Rule(
  dict,
  "a dict of equally long lists, such as {'clauses': [2, 4, 8]}",
  lambda levels: (
    all(isinstance(values, list | tuple) and values for values in levels.values())
    and len({len(values) for values in levels.values()}) <= 1
  ),
)
