"""This module handles the keys that hold variants of a config, each given by its overrides.

The members of a mixture, the evaluation sets and the phases are such variants. Each is checked and
turned into parts as a whole config is. A set or a phase may have members, and nothing else nests.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from agentrl_jax.config.schema import SETTINGS
from agentrl_jax.core.errors import InputError
from agentrl_jax.parts import phases

Values = Mapping[str, Any]  # A config's values, by dotted key.

MEMBERS, SETS, PHASES = KEYS = "mixture.members", "eval.sets", "phases"
WEIGHTS = "mixture.weights"
_ENVIRONMENT = "env.", "tools.", "data.", "curriculum.levels"
_ALLOWED = {
  MEMBERS: _ENVIRONMENT,
  SETS: (
    *_ENVIRONMENT[:3],
    MEMBERS,
    "eval.tasks",
    "eval.players",
    "eval.opponent",
    "rollout.max_",
    "memory.shuffled",
  ),
}
_FIXED = {  # A phase cannot set a key that starts with one of these.
  ("model.", "lora.", "learner.remat", "mesh."): "the policy is built and placed once",
  ("optimizer.name", "optimizer.options"): "a run's checkpoints hold one optimizer's state",
  ("cold_start.", "prm.data", "prm.offline_steps", "prm.source"): "it is used before RL",
  ("eval.", "checkpoint.", "log."): "a run has one record, whose scores must be comparable",
  ("memory.", "rollout.endpoint"): "a run with a memory has no phases",
  ("seed",): "a run has one seed",
  (PHASES,): "phases do not nest",
}


def named(value: Any) -> dict[str, Values]:
  """This returns the variants in one of the `KEYS` by name. A phase's name is its index."""
  return {str(i): x for i, x in enumerate(value)} if isinstance(value, list | tuple) else {**value}


def stored(key: str, variants: Mapping[str, Values]) -> Any:
  """This is the inverse of `named`."""
  return list(variants.values()) if key == PHASES else dict(variants)


def split(key: str) -> tuple[str, str, str] | None:
  """This splits a key like mixture.members.a.env.name into one of `KEYS`, a name and the rest."""
  for outer in KEYS:
    if key.startswith(f"{outer}."):
      name, _, inner = key.removeprefix(f"{outer}.").partition(".")
      return outer, name, inner
  return None


def innermost(key: str) -> str:
  """This returns a key without the names of the variants that it lies in."""
  while (inside := split(key)) and inside[2]:
    key = inside[2]
  return key


def settings_in(outer: str, overrides: Values) -> dict[str, Any]:
  """This returns a variant's config keys, which leaves out a phase's own options."""
  return {k: x for k, x in overrides.items() if outer != PHASES or k not in phases.OPTIONS}


def applied(values: Values, outer: str, overrides: Values) -> dict[str, Any]:
  """This returns the values of one variant, without the other variants of its config."""
  dropped: dict[str, Any] = {SETS: {}, PHASES: [], "checkpoint.best": ""}
  dropped |= {} if outer == PHASES else {WEIGHTS: {}}
  dropped |= {MEMBERS: {}} if outer == MEMBERS else {}
  dropped |= {"curriculum.levels": {}} if outer == SETS else {}  # Only training has levels.
  return {**values, **dropped, **settings_in(outer, overrides)}


def each(values: Values) -> Iterator[tuple[str, str, dict[str, Any]]]:
  """This yields the key, the name and the values of each variant of a resolved config."""
  for outer in KEYS:
    for name, overrides in named(values[outer]).items():
      yield outer, name, applied(values, outer, overrides)


def leaves(values: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
  """This yields every value with its whole key, including those that the variants override."""
  for key, value in values.items():
    if key in KEYS:
      for name, overrides in named(value).items():
        yield from leaves(settings_in(key, overrides), f"{prefix}{key}.{name}.")
    else:
      yield f"{prefix}{key}", value


def mapped(function: Callable[[str, Any], Any], key: str, value: Any) -> Any:
  """This applies a function of a key and a value to a value, or to each one in its variants."""
  if key not in KEYS:
    return function(key, value)

  def inside(overrides: Values) -> dict[str, Any]:
    own = settings_in(key, overrides).items()
    return {**overrides, **{inner: mapped(function, inner, x) for inner, x in own}}

  return stored(key, {name: inside(overrides) for name, overrides in named(value).items()})


def without_resumable(key: str, value: Any) -> Any:
  """This drops, from the variants in one of the `KEYS`, the keys that may change on resuming."""

  def inside(overrides: Values) -> dict[str, Any]:
    free = [k for k in settings_in(key, overrides) if SETTINGS[k].resumable]
    kept = ((k, x) for k, x in overrides.items() if k not in free)
    return {k: without_resumable(k, x) if k in KEYS else x for k, x in kept}

  return stored(key, {name: inside(overrides) for name, overrides in named(value).items()})


def check_allowed(outer: str, key: str) -> None:
  """This refuses a key that a variant of this kind cannot set, and gives the reason."""
  if outer in _ALLOWED and not key.startswith(_ALLOWED[outer]):
    allowed = ", ".join(x + "*" * x.endswith((".", "_")) for x in _ALLOWED[outer])
    raise InputError(f"{key} is the same for the whole run. Here you can set only {allowed}.")
  for prefixes, reason in _FIXED.items() if outer == PHASES else ():
    if key.startswith(prefixes):
      raise InputError(f"A phase cannot change {key}, since {reason}. Set it for the whole run.")


def phase_at(values: Values, step: int) -> int | None:
  """This returns the index of the phase that makes a step. It is None at 0, or without phases."""
  spans = phases.spans_of(values[PHASES], step)
  return max((index for index, span in enumerate(spans) if span.start < step), default=None)
