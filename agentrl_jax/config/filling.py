"""This module gives every key of a config, and of its variants, a checked and final value."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from agentrl_jax.config import variants
from agentrl_jax.config.inheriting import inherited
from agentrl_jax.config.loading import flatten, setting_key, unknown_key, whole_value
from agentrl_jax.config.schema import METHOD, SETTINGS
from agentrl_jax.config.variants import MEMBERS, PHASES, SETS, WEIGHTS, Values
from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.paths import check_url
from agentrl_jax.core.settings import Rule, Scope
from agentrl_jax.envs import ENVIRONMENTS, mixture
from agentrl_jax.methods import METHODS, Method
from agentrl_jax.parts import phases
from agentrl_jax.parts.prms import PRMS

_LOCAL_KEYS = "env.sql.databases", "tools.sql.database"  # SQLite opens only local files.
_PATH_KEYS = (
  *("data.train", "data.eval", "cold_start.data", "prm.data", "tools.search.corpus"),
  *("model.source", "prm.source", "distill.teacher", "offline.data", "offline.eval"),
  *("prm.classifier", "prm.eval", *_LOCAL_KEYS),
)


def filled(unfilled: Values, *, stored: bool) -> dict[str, Any]:
  """This fills the keys that are None from the method and the defaults.

  Each variant then overrides exactly the keys that it names or in which it differs, as it does by
  having another method. Filling the result again therefore changes nothing.
  """
  given = {key: _checked(key, value) for key, value in unfilled.items() if value is not None}
  recipe = recipe_of(given, stored=stored)
  merged = (key for key in given if SETTINGS[key].rule.type is dict)
  values = {**recipe, **given, **{key: {**recipe[key], **given[key]} for key in merged}}
  values |= {} if stored else inherited(values)
  values |= {key: derived(key, values) for key in values if values[key] is None}
  for outer in variants.KEYS:
    found = {}
    for name, overrides in variants.named(values[outer]).items():
      with naming(f"{outer}.{name}"):
        mixture.check_name(name)
        found[name] = _variant(outer, overrides, given, values, stored=stored)
    values[outer] = variants.stored(outer, found)
  _check_lengths(values[PHASES], values["steps"])
  return values


def recipe_of(given: Values, *, stored: bool = False) -> dict[str, Any]:
  """This returns each key's value before the user's: the method's, the PRM's or the default."""
  method = _method(given.get("method", METHOD.default), stored=stored)
  prm = given.get("prm.name", method.get("prm.name"))
  values = {key: setting.default for key, setting in SETTINGS.items()}
  values |= getattr(isinstance(prm, str) and PRMS.parts.get(prm), "recipe", {}) | method
  return {key: copy.copy(x) if isinstance(x, list | dict) else x for key, x in values.items()}


def derived(key: str, values: Values) -> Any:
  """This returns the value that an unset key takes from the others, or None if it takes none."""
  return derive(values) if (derive := SETTINGS[key].derive) else None


def _variant(
  outer: str, overrides: Values, given: Values, base: Values, *, stored: bool
) -> dict[str, Any]:
  """This returns a variant's final overrides. `base` is what `given` was filled to."""
  options, changes = {}, dict[str, Any]()
  for key, value in _dotted(overrides):
    if outer == PHASES and key in phases.OPTIONS:
      options[key] = _allowed(key, phases.OPTIONS[key], value)
      continue
    variants.check_allowed(outer, key)
    changes[setting_key(key)] = whole_value({**given, **changes}, key, value)
  changes = _implied(outer, changes, base) | changes
  own = filled(variants.applied(given, outer, changes), stored=stored)
  unchanged = variants.applied(base, outer, {})
  # The run in model.source may have saved another step since the base config was filled.
  keys = (key for key in own if not key.startswith("model."))
  return options | {k: own[k] for k in keys if k in changes or [own[k]] != [unchanged[k]]}


def _implied(outer: str, changes: Values, base: Values) -> dict[str, Any]:
  """This returns the overrides that a variant needs, since it cannot inherit those values."""
  implied: dict[str, Any] = {}
  if outer != MEMBERS and base[MEMBERS] and {"env.name", "data.train", "data.eval"} & {*changes}:
    implied[MEMBERS] = {}
  if outer == PHASES and isinstance(members := {**implied, **changes}.get(MEMBERS), Mapping):
    implied[WEIGHTS] = {name: x for name, x in base[WEIGHTS].items() if name in members}
  if "env.name" in changes and changes["env.name"] not in list(ENVIRONMENTS):
    implied |= {"env.syntax": None, "env.instructions": None}
  if outer == SETS and changes.get("data.eval") and not base["data.train"]:
    implied["data.train"] = changes["data.eval"]  # An environment is built with both splits.
  return implied


def _dotted(overrides: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
  """This reads {"env": {"name": "sat"}} as {"env.name": "sat"}."""
  for name, value in overrides.items():
    key = f"{prefix}{name}"
    if key in phases.OPTIONS or setting_key(key) in SETTINGS:
      yield key, value
    elif isinstance(value, Mapping) and any(known.startswith(f"{key}.") for known in SETTINGS):
      yield from _dotted(value, f"{key}.")
    else:
      raise unknown_key(key, also=phases.OPTIONS)


def _check_lengths(stated: list[dict[str, Any]], steps: int) -> None:
  """This also drops the last phase's `steps`, so that the run's identity does not hold them."""
  for index, phase in enumerate(stated[:-1]):
    if "steps" not in phase:
      raise InputError(f"phases.{index} needs `steps`. Only the last phase may leave it out.")
  if stated and "steps" in stated[-1]:
    if (total := sum(phase["steps"] for phase in stated)) != steps:
      raise InputError(
        f"The phases have {total} steps in all, but steps={steps}. Set steps={total}, or leave out "
        "the last phase's `steps`, so that it goes on until the run ends."
      )
    del stated[-1]["steps"]


def _method(name: Any, *, stored: bool) -> dict[str, Any]:
  if isinstance(name, str) and (name in METHODS or stored):
    return dict(METHODS[name].settings) if name in METHODS else {}  # A stored config is filled.
  if not isinstance(method := plugins.resolve("method", name, METHODS), Method):
    raise InputError(f"method must be a name or an agentrl_jax.methods.Method, not {method!r:.80}.")
  settings = {key: _checked(key, value) for key, value in flatten(method.settings).items()}
  if fixed := [key for key in settings if SETTINGS[key].scope is not Scope.METHOD]:
    raise InputError(
      f"A method cannot set {fixed[0]}, only keys that are None in default_config(). Set it in the "
      "config."
    )
  return settings


def _checked(key: str, value: Any) -> Any:
  if key not in SETTINGS:
    raise unknown_key(key)
  value = _allowed(key, SETTINGS[key].rule, value)
  if key in _PATH_KEYS:
    check_url(key, value, local=key in _LOCAL_KEYS)
  return value


def _allowed(key: str, rule: Rule, value: Any) -> Any:
  if not rule.allows(value := rule.plain(value)):
    raise InputError(f"{key} must be {rule.description}, not {value!r}.")
  return float(value) if rule.type is float else value
