"""This module imports the user's code and optional packages, and reads their signatures."""

import dataclasses
import functools
import importlib
import inspect
import operator
import pkgutil
import runpy
import types
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.core.errors import InputError


def resolve(key: str, value: Any, built_in: Iterable[str] = ()) -> Any:
  """This imports what "module:attribute" or "file.py:attribute" names. An object stays as it is.

  A message for any other text offers the `built_in` names, which the caller has tried.
  """
  if not isinstance(value, str):
    return value
  if ":" not in value:
    choices = f"one of {names}, or " if (names := ", ".join(built_in)) else ""
    like = ", such as optax:lion" * (key == "optimizer.name")
    raise InputError(
      f"{key}: unknown name {value!r}. Use {choices}your own as module:attribute{like}."
    )
  module, _, name = value.rpartition(":")
  file = Path(module).resolve() if module.endswith(".py") else None
  try:
    if file and file.is_file():
      return operator.attrgetter(name)(_module_in(file, file.read_bytes()))
    return pkgutil.resolve_name(value)
  except (ImportError, AttributeError, ValueError) as error:
    cause = str(error).replace("'types.SimpleNamespace' object", module)
    cause = f"there is no file {file}" if file and not file.is_file() else cause
    fix = "Check its spelling" + " and PYTHONPATH" * (not file)
    raise InputError(f"{key}: cannot import {value!r} ({cause}). {fix}.") from error


def run_file(path: Path) -> types.SimpleNamespace:
  """This runs a Python file as a module that is named by its path, and returns its names."""
  try:
    return types.SimpleNamespace(**runpy.run_path(str(path), run_name=str(path.resolve())))
  except ModuleNotFoundError as error:
    # The folder is not put on the path, since a config is often named after a package that it uses.
    beside = path.resolve().with_name(error.name or path.stem)
    if beside.name == path.stem or not (beside.is_dir() or beside.with_suffix(".py").is_file()):
      raise
    raise InputError(
      f"{path} imports {error.name}, which is beside it but not on Python's path. Run the command "
      f"in {beside.parent}, or add that folder to PYTHONPATH."
    ) from error


# A config's parts are chosen many times, and must be the same objects while their file is the same.
_module_in = functools.cache(lambda path, content: run_file(path))


def checked_function(key: str, function: Any, takes: Sequence[str]) -> Any:
  """This returns the function if it can be called with the arguments that `takes` names."""
  if not callable(function):
    raise InputError(f"{key}: {function!r} is not a function.")
  try:
    if takes:
      inspect.signature(function).bind(*takes)
  except TypeError as error:
    raise InputError(f"{key} must be a function of ({', '.join(takes)}): {error}.") from None
  except ValueError:  # Some built-in functions have no signature.
    pass
  return function


def keywords_of(target: Any, skip: int, given: Iterable[str]) -> list[str]:
  """This lists the keywords that a dataclass takes, or that a function does after `skip` arguments.

  One with `**kwargs` also takes all those that are `given`.
  """
  if dataclasses.is_dataclass(target) and not isinstance(target, type):
    return [field.name for field in dataclasses.fields(target) if field.init]
  try:
    parameters = list(inspect.signature(target).parameters.values())
  except (TypeError, ValueError):  # It is not callable, or is built in.
    return []
  named = [p.name for p in parameters[skip:] if p.kind is p.POSITIONAL_OR_KEYWORD]
  named += [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
  return named + list(given) * any(p.kind is p.VAR_KEYWORD for p in parameters)


def optional(module: str, extra: str) -> Any:
  """This imports a module that an extra installs, or says how to install it."""
  try:
    return importlib.import_module(module)
  except ImportError as error:
    raise InputError(
      f'Cannot import {module} ({error}). In your clone of agentrl_jax: pip install ".[{extra}]"'
    ) from None


def name_of(part: Any) -> str:
  """This returns a name for a function, class or instance that is the same in every process."""
  part = getattr(part, "func", part)  # functools.partial
  return getattr(part, "__name__", type(part).__name__)
