"""This module makes a user's own environment, and gives it the tasks of the config's data files."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Task
from agentrl_jax.envs import Environment

Splits = Mapping[str, Sequence[Task]]  # It maps "train" and "eval" to their tasks.


def create_own(target: Any, options: Mapping[str, Any], splits: Splits | None) -> Environment[Any]:
  """This makes a user's environment from a class, a function or an instance.

  Given `splits`, its `tasks` method returns them. A class gets that method before it is
  instantiated, because its constructor may call it. An instance is copied, and never changed.
  """
  keys = "env.options and curriculum.levels"
  if splits and isinstance(target, type) and issubclass(target, Environment):
    target, splits = _with_tasks(target, splits), None
  if callable(target):
    try:
      inspect.signature(target).bind(**options)
    except TypeError as error:
      hint = " Set data.train and data.eval." * ("'splits'" in str(error))
      raise InputError(f"{keys} do not suit {plugins.name_of(target)}: {error}.{hint}") from None
    target = target(**options)
  elif not {*options} <= {*plugins.keywords_of(target, 0, ())}:
    raise InputError(f"{keys} need a class in env.name, or a dataclass with those fields.")
  elif options:
    target = dataclasses.replace(target, **options)
  if not isinstance(target, Environment):
    raise InputError(f"env.name must give an agentrl_jax.envs.Environment, not {target!r}.")
  if splits:
    target = copy.copy(target)
    object.__setattr__(target, "__class__", _with_tasks(type(target), splits))  # It may be frozen.
  return target


def _with_tasks(kind: type[Environment[Any]], splits: Splits) -> type[Environment[Any]]:
  """This returns a subclass, with the same name, whose `tasks` method returns the splits."""
  if kind.tasks is not Environment.tasks:
    raise InputError(
      f"{kind.__name__} has its own `tasks` method, so it would ignore data.train and data.eval. "
      "Give a class whose constructor takes `splits`, remove the method, or leave those keys empty."
    )
  members = {"tasks": lambda self, split: splits[split], "__module__": kind.__module__}
  return type(kind.__name__, (kind,), members)
