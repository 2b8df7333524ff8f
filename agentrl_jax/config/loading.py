"""This module builds configs from the defaults, a config file and the command line's overrides."""

import copy
import difflib
import re
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ml_collections import ConfigDict, FieldReference

from agentrl_jax.config import variants
from agentrl_jax.config.schema import SETTINGS
from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.settings import Scope
from agentrl_jax.text import nesting

Result = TypeVar("Result")

_PACKAGE = Path(__file__).parents[1]
# These are verl's and TRL's names for some of our keys.
_ELSEWHERE = {
  **dict.fromkeys(("n", "num_generations"), "rollout.group_size"),
  **dict.fromkeys(("beta", "kl_loss_coef"), "loss.kl_coef"),
  "adv_estimator": "advantage.name",
}
_WORDS = {"true": True, "false": False, "null": None}


def default_config() -> ConfigDict:
  """This returns a locked ConfigDict with every key. Those that a method may set are None."""
  settings = SETTINGS.items()
  return nest({k: None if s.scope is Scope.METHOD else copy.copy(s.default) for k, s in settings})


def nest(values: Mapping[str, Any]) -> ConfigDict:
  """This turns values by dotted key into a locked ConfigDict."""
  config = ConfigDict()
  for key, value in values.items():
    # The field has no type, so that `resolve` reports a mistake under its whole key.
    _parent(config, key)[key.rpartition(".")[2]] = FieldReference(value, field_type=object)
  return config.lock()


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
  """This returns a nested config's values by dotted key."""
  values: dict[str, Any] = {}
  for name, value in config.items():
    key = f"{prefix}{name}"
    if isinstance(value, Mapping | ConfigDict) and key not in SETTINGS:
      values |= flatten(value, f"{key}.")
    else:
      values[key] = value.to_dict() if isinstance(value, ConfigDict) else value
  return values


def unknown_key(key: str, also: Iterable[str] = ()) -> InputError:
  """This returns the error for a key that does not exist, with the keys that were likely meant."""
  inside = [known for known in SETTINGS if known.startswith(f"{key}.")]
  same_name = [known for known in SETTINGS if known.endswith(f".{key.rpartition('.')[2]}")]
  short_for = [known for known in SETTINGS if known.replace("learning_rate", "lr") == key]
  short_for += [_ELSEWHERE[name]] if (name := key.rpartition(".")[2]) in _ELSEWHERE else []
  near = difflib.get_close_matches(key, also, n=1, cutoff=0.8)
  close = (
    near or inside[:3] or short_for or same_name or difflib.get_close_matches(key, SETTINGS, n=2)
  )
  if not short_for and (options := f"{key.rpartition('.')[0]}.options") in SETTINGS:
    close = [*close, f"{options}.{name}, for a part of your own"]
  hint = f"Did you mean {' or '.join(close)}?" if close else "See docs/configuration.md."
  return InputError(f"Unknown config key {key}. {hint}")


def bundled(folder: str) -> dict[str, Path]:
  """This returns the files of "configs" or "experiments/studies", by name."""
  installed = _PACKAGE / Path(folder).name  # In a checkout they are beside the package.
  place = installed if installed.is_dir() else _PACKAGE.parent / folder
  return {path.stem: path for path in sorted(place.glob("*.py"))}


def locate(kind: str, source: str | Path, known: Mapping[str, Path]) -> Path:
  """This returns the path of a config or a study, which is given by a bundled name or its file."""
  path = known.get(str(source), Path(source).expanduser())
  if not path.is_file():
    raise InputError(f"No {kind} {source}. Give a Python file, or one of {', '.join(known)}.")
  return path


def load_config(source: str | Path) -> ConfigDict:
  """This returns the `get_config()` of a Python file, or of a bundled config such as "smoke"."""
  return call_in_file(config_file(source), "get_config", ConfigDict)


def config_file(source: str | Path) -> Path:
  """This returns the file of a config, which is given by a bundled name or its path."""
  return locate("config", source, bundled("configs"))


def call_in_file(path: Path, name: str, kind: type[Result]) -> Result:
  """This runs a file and calls its function `name`, which must return a `kind`."""
  try:
    function = getattr(plugins.run_file(path), name, None)
    result = function() if function else None
  except SyntaxError as error:
    raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}.") from error
  except (AttributeError, KeyError) as error:
    # A ConfigDict raises these itself for a key that it does not have.
    frames = traceback.extract_tb(error.__traceback__)
    if "'dict' object has no attribute" in str(error) and "config." in (frames[-1].line or ""):
      raise InputError(
        f"{frames[-1].filename}, line {frames[-1].lineno}: `{frames[-1].line}` sets a dict's item. "
        'Write it like config.env.options["size"] = 4.'
      ) from error
    if "ml_collections" not in frames[-1].filename:
      raise
    line = next(frame for frame in reversed(frames) if "ml_collections" not in frame.filename)
    hint = re.search(r'Did you mean "\w+"', str(error))
    raise InputError(
      f"{line.filename}, line {line.lineno}: unknown config key in `{line.line}`. "
      + (f"{hint[0]}?" if hint else "See docs/configuration.md.")
    ) from error
  if not isinstance(result, kind):
    raise InputError(f"{path} must define {name}(), returning a {kind.__name__}.")
  return result


def override(config: ConfigDict, key: str, text: str) -> None:
  """This sets a key in place, to a value as it is written on a command line."""
  own = SETTINGS.get(variants.innermost(key))
  assign(config, key, _parse(text, own.rule.type) if own else _literal(text))


def assign(config: ConfigDict, key: str, value: Any) -> None:
  """This sets a key in place, so that values derived from it through `config.get_ref` follow."""
  if (whole := setting_key(key)) not in SETTINGS:
    raise unknown_key(key)
  value = value if whole == key else whole_value(flatten(config), key, value)
  with config.unlocked(), config.ignore_type():
    _parent(config, whole)[whole.rpartition(".")[2]] = value


def setting_key(key: str) -> str:
  """This returns the key of the dict or the variants that a key lies in, or else that key."""
  if inside := variants.split(key):
    return inside[0]
  section = key.rpartition(".")[0]
  return section if section in SETTINGS and SETTINGS[section].rule.type is dict else key


def whole_value(values: Mapping[str, Any], key: str, value: Any) -> Any:
  """This returns the value that `setting_key(key)` has once `key` is set. It changes nothing."""
  if (whole := setting_key(key)) == key:
    return value
  old, rule = values.get(whole) or SETTINGS[whole].default, SETTINGS[whole].rule
  if not (inside := variants.split(key)):
    return {**old, key.rpartition(".")[2]: value} if isinstance(old, Mapping) else old
  if not rule.allows(rule.plain(old)):
    return old  # Validation reports it.
  named, (_, name, inner) = variants.named(old), inside
  if whole == variants.PHASES and name not in (*named, str(len(named))):
    raise InputError(f"{key}: phases count from 0, and the next to add is phases.{len(named)}.")
  others = {k: x for k, x in named.get(name, {}).items() if k != inner}  # The last override wins.
  return variants.stored(whole, named | {name: others | {inner: value} if inner else value})


def _parent(config: ConfigDict, key: str) -> ConfigDict:
  """This returns the section that holds a key, and makes it if it is missing."""
  for section in key.split(".")[:-1]:
    if section not in config:
      config[section] = ConfigDict(type_safe=False, convert_dict=False)  # A dict stays a value.
    config = config[section]
  return config


def _parse(text: str, kind: type) -> Any:
  """Text that does not parse stays text, for validation to report."""
  if kind in (str, object):
    return text
  value = _literal(text)
  if kind is bool and value in (0, 1):
    return bool(value)
  if kind is list and type(value) is int:
    return [value]
  if kind is list and isinstance(value, str):
    return [name.strip() for name in value.strip("[]").split(",") if name.strip()]
  return int(value) if kind is int and isinstance(value, float) and value.is_integer() else value


def _literal(text: str) -> Any:
  try:
    return nesting.python_literal(text)
  except ValueError:
    return _WORDS.get(text.lower(), text)
