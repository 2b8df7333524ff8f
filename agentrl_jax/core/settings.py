"""This module defines a setting, which is one config key as the part that reads it declares it."""

import copy
import dataclasses
import enum
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Self

from agentrl_jax.core.errors import InputError


@dataclasses.dataclass(frozen=True)
class Rule:
  """A rule says which values a setting accepts. Its description completes "KEY must be ..."."""

  type: type  # It is `object` if several types will do.
  description: str
  accepts: Callable[[Any], bool] = lambda _: True
  choices: tuple[str, ...] = ()  # The config's reference lists these.

  def allows(self, value: Any) -> bool:
    """This returns whether the value has the rule's type and passes its test."""
    if isinstance(value, bool) and self.type in (int, float):
      return False
    types = (int, float) if self.type is float else self.type
    return isinstance(value, types) and self.accepts(value)

  def plain(self, value: Any) -> Any:
    """This converts a path, a tuple or a NumPy scalar to the type that the rule expects."""
    if isinstance(value, os.PathLike):
      return os.fspath(value)
    if isinstance(value, tuple) and self.type is list:
      return list(value)
    return value.item() if getattr(value, "shape", None) == () else value


class Scope(enum.Enum):
  """A scope says which stages of a run a setting affects, and whether a method may set it."""

  RUN = enum.auto()  # It can affect the cold start.
  RL = enum.auto()  # It affects only RL, so runs that differ in it can share a cold start.
  METHOD = enum.auto()  # It affects only RL, and a config holds None until it or a method sets it.


@dataclasses.dataclass(frozen=True)
class Setting:
  """A setting is a config key with its default, its rule and its meaning.

  A part declares one as a dataclass field, with `setting(...)`. Parts that share a key define it
  once as a `Setting`, and each calls its `field` method.
  """

  default: Any
  rule: Rule
  meaning: str
  key: str = ""  # By default it is the part's section, a dot and the field's name.
  scope: Scope | None = None  # By default it is the part's.
  resumable: bool = False  # It may change when a run is resumed.
  switch: bool = False  # It enables its part, which is off while all such have their defaults.
  strict: bool = False  # A value that no chosen part reads is an error, and not just a warning.
  derive: Callable[[Mapping[str, Any]], Any] | None = None  # It fills None from the other keys.
  readers: tuple[str, ...] = ()  # The schema lists here the choices under which it is read.
  is_on: Callable[[Mapping[str, Any]], Any] = lambda values: True  # If not, it keeps its default.

  def but(self, **changes: Any) -> Self:
    """This returns a copy of the setting with some attributes changed."""
    return dataclasses.replace(self, **changes)

  def when(self, choice: str, is_on: Callable[[Mapping[str, Any]], Any]) -> Self:
    """This returns a copy that is read only if a config passes a test, which `choice` names."""
    return self.but(readers=(choice,), is_on=is_on)

  def field(self, **changes: Any) -> Any:
    """This returns a dataclass field that takes the setting's value."""
    own = self.but(**changes)
    if isinstance(own.default, list | dict):
      return dataclasses.field(default_factory=lambda: copy.copy(own.default), metadata={_KEY: own})
    return dataclasses.field(default=own.default, metadata={_KEY: own})

  def argument(self, **options: Any) -> Any:
    """This is like `field`, but the constructor's default is in `options`, or there is none."""
    return dataclasses.field(metadata={_KEY: self}, **options)


_KEY = "setting"


def setting(default: Any, rule: Rule, meaning: str, key: str = "", **options: Any) -> Any:
  """This declares a dataclass field as a setting, whose value a config can give.

  `rule` checks the value, and `meaning` describes it in a sentence. With a `key`, the field reads a
  built-in key such as "advantage.gamma", and has that key's default. With `resumable=True`, the
  value may change when a run is resumed.
  """
  return Setting(default, rule, meaning, key, **options).field()


def declared(kind: Any) -> dict[str, Setting]:
  """This returns the settings that a class declares, by the names of their fields."""
  if isinstance(kind, type) and any(isinstance(x, dataclasses.Field) for x in vars(kind).values()):
    raise InputError(f"{kind.__name__} has settings, so decorate it with @dataclasses.dataclass.")
  fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
  return {field.name: field.metadata[_KEY] for field in fields if _KEY in field.metadata}


def integer(low: int, high: float = math.inf) -> Rule:
  """This returns the rule for an integer from `low` to `high`, both included."""
  limits = f"{low} or more" if high == math.inf else f"from {low} to {high}"
  return Rule(int, f"an integer, {limits}", lambda value: low <= value <= high)


def one_of(*choices: str) -> Rule:
  """This returns the rule for one of some names."""
  return Rule(str, f"one of {', '.join(choices)}", choices.__contains__, choices)


def dict_of(rule: Rule) -> Rule:
  """This returns the rule for a dict whose values all follow another rule."""
  description = f"a dict in which each value is {rule.description}"
  return Rule(dict, description, lambda values: all(map(rule.allows, values.values())))


TEXT = Rule(str, "text")
FLAG = Rule(bool, "true or false")
NUMBER = Rule(float, "a number", math.isfinite)
POSITIVE = Rule(float, "a number above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = Rule(float, "a number, 0 or more", lambda value: 0 <= value < math.inf)
FRACTION = Rule(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
DECAY = Rule(float, "a number from 0 to below 1", lambda value: 0 <= value < 1)
POSITIVE_FRACTION = Rule(float, "a number above 0, up to 1", lambda value: 0 < value <= 1)
PART = Rule(object, "a name, module:attribute or an object", lambda value: value is not None)
PARTS = Rule(list, "a list of names, module:attribute strings or functions")
WORDS = Rule(list, "a list of strings", lambda value: all(isinstance(x, str) for x in value))
OPTIONS = Rule(dict, "a dict")
VARIANTS = dict_of(Rule(dict, "a dict of config keys"))
LEVELS = Rule(
  dict,
  "a dict of equally long lists, such as {'clauses': [2, 4, 8]}",
  lambda levels: (
    all(isinstance(values, list | tuple) and values for values in levels.values())
    and len({len(values) for values in levels.values()}) <= 1
  ),
)
