"""This module resolves a config, chooses its parts, and finds the keys that none of them reads."""

import dataclasses
import logging
from collections.abc import Container, Iterable, Iterator
from typing import Any

from ml_collections import ConfigDict

from agentrl_jax.config import variants
from agentrl_jax.config.filling import derived, filled, recipe_of
from agentrl_jax.config.loading import flatten, nest
from agentrl_jax.config.schema import METHOD, SETTINGS, readers_of
from agentrl_jax.config.variants import Values
from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.parts import Chooser, Missing
from agentrl_jax.parts import requirements
from agentrl_jax.parts.tree import Parts

_log = logging.getLogger(__name__)


def resolve(config: ConfigDict, *, stored: bool = False) -> ConfigDict:
  """This returns a checked copy of a config, in which every key has its final value.

  It imports none of the user's parts but a method. A `stored` config comes from a run directory,
  which may hold only the names of the user's parts.
  """
  values = filled(flatten(config), stored=stored)
  _checked_parts(values, imports=False, stored=stored)
  return nest(values)


def choose_parts(config: ConfigDict, *, stored: bool = False) -> Parts:
  """This returns the parts that a resolved config chooses, with the user's own ones imported.

  If the config is `stored`, a part that cannot be imported fails only once it is built.
  """
  return _checked_parts(flatten(config), imports=True, stored=stored)


def without_unread(
  values: Values, *, stored: bool = False, keys: Container[str] = SETTINGS
) -> dict[str, Any]:
  """This returns resolved values, with those of `keys` that no chosen part reads set back.

  Such a key gets the value that the method and the defaults give it.
  """
  values, recipe = dict(values), recipe_of(values, stored=stored)
  for key in (key for key in values if key in keys):
    unset = derived(key, values) if recipe[key] is None else recipe[key]
    if values[key] != unset and not is_read(values, key, unset):
      values[key] = unset
  return values


def is_read(values: Values, key: str, other: Any, *, imports: bool = True) -> bool:
  """This returns whether another value for a key would change any of the chosen parts."""
  if key == METHOD.key:
    return True
  changed = {**values, key: other}
  following = (name for name in values if name != key and SETTINGS[name].derive)
  changed |= {n: derived(n, changed) for n in following if values[n] == derived(n, values)}
  try:
    return _trees(values, imports) != _trees(changed, imports)
  except InputError:
    return True


def unread_keys(config: ConfigDict, *, stored: bool = False) -> list[str]:
  """This lists the keys that are set in a resolved config, and that no chosen part reads."""
  return list(_unread(flatten(config), SETTINGS, stored=stored))


def warn_of_unread(keys: Iterable[str], place: str = "") -> None:
  """This logs a warning for each unread key, which names the parts that would read it."""
  inner = {key: variants.innermost(key) for key in keys}
  for key, name in inner.items():
    if (readers := readers_of(name)) in inner.values():  # Its switch is set, and is unread too.
      readers = readers_of(readers)
    cause = f"It is only read with {readers}" if readers else "A mixture's members each set it"
    _log.warning(f"{key} has no effect{place}. {cause}.")


def _unread(values: Values, keys: Container[str], *, stored: bool) -> Iterator[str]:
  read = without_unread(values, stored=stored, keys=keys)
  yield from (key for key, value in read.items() if value is not values[key])
  for outer, name, own in variants.each(values):
    if outer in keys:  # Otherwise these are the members of the config that a phase varies.
      overrides = variants.settings_in(outer, variants.named(values[outer])[name])
      yield from (f"{outer}.{name}.{key}" for key in _unread(own, overrides, stored=stored))


def _trees(values: Values, imports: bool) -> list[Any]:
  """This returns the parts of a config and of its variants, without checking them."""
  others = (_trees(own, imports) for *_, own in variants.each(values))
  return [Chooser(values, imports=imports).fill(Parts), *others]


def _checked_parts(
  values: Values,
  keys: Container[str] = SETTINGS,
  *,
  imports: bool,
  stored: bool,
  trains: bool = True,
) -> Parts:
  """A variant need not read a key that it only inherits, so it passes the `keys` that it sets."""
  chooser = Chooser(values, imports=imports)
  parts = dataclasses.replace(chooser.fill(Parts), chosen=tuple(chooser.chosen))
  missing = [part.problem for _, part in parts.chosen if isinstance(part, Missing) and not stored]
  conflicts = requirements.conflicts(parts, trains=trains)
  _refuse([*missing, *conflicts, *_unread_mistakes(chooser, keys, imports)])
  found: dict[str, dict[str, Parts]] = {outer: {} for outer in variants.KEYS}
  for outer, name, own in variants.each(values):
    with naming(f"{outer}.{name}"):
      overrides = variants.named(values[outer])[name]
      flags = {"imports": imports, "stored": stored, "trains": trains and outer != variants.SETS}
      found[outer][name] = _checked_parts(own, overrides, **flags)
  members, sets, phases = found.values()
  parts = dataclasses.replace(parts, members=members, eval_sets=sets, phases=(*phases.values(),))
  _refuse(requirements.conflicts_of_variants(parts))
  return parts


def _refuse(problems: Iterable[str]) -> None:
  if distinct := dict.fromkeys(filter(None, problems)):
    raise InputError("\n".join(distinct))


def _unread_mistakes(chooser: Chooser, keys: Container[str], imports: bool) -> Iterator[str]:
  """An unread key is an error if its setting is strict, or if it is an option that nobody takes."""
  values = chooser.values
  for section, names in chooser.offered.items():
    for name in (name for name in values[f"{section}.options"] if name not in names):
      offer = f"Yours take {', '.join(sorted(names))}" if names else "Give yours such a parameter"
      yield f"{section}.options.{name} is not a parameter of any part of your own there. {offer}."
  for key, setting in SETTINGS.items():
    is_set = setting.strict and key in keys and values[key] != setting.default
    has_own_part = key.partition(".")[0] in chooser.offered
    if is_set and not has_own_part and not is_read(values, key, setting.default, imports=imports):
      fix = f"Choose that, or set it to {setting.default!r}"
      yield f"{key} is only read with {readers_of(key)}. {fix}."
