"""Turns a config value into a part: a built-in name, "module:attribute", or the object itself."""

import importlib
import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.errors import InputError


def resolve(key: str, value: Any, built_in: Mapping[str, Any]) -> Any:
  if not isinstance(value, str):
    return value
  if value in built_in:
    return built_in[value]
  if ":" not in value:
    choices = f"one of {', '.join(built_in)}, or " if built_in else ""
    raise InputError(f"{key}: unknown name {value!r}. Use {choices}your own as module:attribute.")
  try:
    return pkgutil.resolve_name(value)
  except (ImportError, AttributeError, ValueError) as error:
    raise InputError(
      f"{key}: cannot import {value!r} ({error}). Check its spelling and PYTHONPATH."
    ) from error


def resolve_function(
  key: str, value: Any, built_in: Mapping[str, Any], takes: Sequence[str] = ()
) -> Any:
  """`takes` names the arguments that it will be given, if those are fixed."""
  function = resolve(key, value, built_in)
  if not callable(function):
    raise InputError(f"{key}: {value!r} is not a function.")
  try:
    if takes:
      inspect.signature(function).bind(*takes)
  except TypeError as error:
    raise InputError(f"{key} must be a function of ({', '.join(takes)}): {error}.") from None
  except ValueError:  # Some built-in functions have no signature.
    pass
  return function


def optional(module: str, extra: str) -> Any:
  """A module that an extra installs."""
  try:
    return importlib.import_module(module)
  except ImportError as error:
    raise InputError(
      f'Cannot import {module} ({error}). In your clone of agentrl_jax: pip install ".[{extra}]"'
    ) from None


def name_of(part: Any) -> str:
  """A name for a function, class or instance that is the same in every process."""
  part = getattr(part, "func", part)  # functools.partial
  return getattr(part, "__name__", type(part).__name__)
