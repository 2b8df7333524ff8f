"""This lists all that a program may rely on, a line for each.

`python -m tests.surface` prints the list. It leaves out the old names in `core/aliases.py`, which
the frozen list of their release holds.
"""

import argparse
import dataclasses
import enum
import functools
import importlib
import inspect

import agentrl_jax
from agentrl_jax.ablation.plan import STUDIES
from agentrl_jax.analysis import metrics
from agentrl_jax.cli import arguments
from agentrl_jax.config.loading import bundled
from agentrl_jax.config.schema import SETTINGS
from agentrl_jax.core import aliases
from agentrl_jax.parts.rewards import TERMS

RESUMES = ", may change on resuming"
_BARE = {"annotation": inspect.Parameter.empty}


def parameters(function):
  """This writes a function's parameters, with "..." for a default whose text would vary."""

  def plain(parameter):
    is_plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
    default = parameter.default if is_plain or parameter.default is parameter.empty else ...
    return parameter.replace(default=default, **_BARE)

  own = inspect.signature(function).parameters.values()
  shown = [plain(each) for each in own if each.name != "self" and not each.name.startswith("_")]
  return str(inspect.Signature(shown)).replace("=Ellipsis", "=...")


def members(name, kind):
  ours = [base for base in kind.__mro__ if base.__module__.startswith("agentrl_jax")]
  fields = (
    {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else ()
  )
  for member in sorted(
    {m for base in ours for m in vars(base) if not m.startswith("_")} | {*fields}
  ):
    if (new := aliases.current(member)) != member and (new in fields or hasattr(kind, new)):
      continue
    value = inspect.getattr_static(kind, member, None)
    if inspect.isfunction(value) or isinstance(value, staticmethod | classmethod):
      yield f"{name}.{member}{parameters(getattr(kind, member))}"
    elif not member.startswith("_") and member not in fields:
      yield f"{name}.{member}"


def names():
  for module in ("", *(f".{name}" for name in agentrl_jax._PUBLIC_MODULES)):
    loaded = importlib.import_module(f"agentrl_jax{module}")
    for name in (name for name in loaded.__all__ if name not in aliases.CLASSES):
      value, path = getattr(loaded, name), f"agentrl_jax{module}.{name}"
      if not inspect.isclass(value):
        yield path + (parameters(value) if inspect.isfunction(value) else "")
      elif issubclass(value, Exception):
        yield path
      elif issubclass(value, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value}" for member in value)
      else:
        yield path + parameters(value)
        yield from members(path, value) if module == ".records" or not is_record(value) else ()


def is_record(kind):
  return kind.__module__ == "agentrl_jax.core.records"


def commands():
  [subparsers] = [
    a for a in arguments._parser()._actions if isinstance(a, argparse._SubParsersAction)
  ]
  for command, parser in subparsers.choices.items():
    for action in parser._actions[1:]:
      yield f"agentrl {command} {(action.option_strings or [action.dest.upper()])[0]}"


def config_tables():
  """This returns each key's default and whether it may change on resuming, and each key's names."""
  keys = {key: (each.default, each.resumable) for key, each in SETTINGS.items()}
  names = {key: each.rule.choices or getattr(each, "parts", ()) for key, each in SETTINGS.items()}
  built_in = {key: list(filter(None, own)) for key, own in names.items()}
  return keys, built_in | {"reward.weights": [*TERMS, "judge"]}


@functools.cache
def lines():
  settings, built_in = config_tables()
  keys = (
    f"config.{key} = {default!r}" + RESUMES * resumable
    for key, (default, resumable) in settings.items()
  )
  built_in |= {"metric": metrics.names()}
  built_in |= {"--config": bundled("configs"), "--study": bundled(STUDIES)}
  named = (f"{kind}: {name}" for kind, own in built_in.items() for name in own)
  return [*names(), *commands(), *sorted(keys), *sorted(named)]


if __name__ == "__main__":
  print(*lines(), sep="\n")
