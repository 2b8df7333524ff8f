"""This module lets the arms of one study start from different bundled configs."""

from typing import Any

from agentrl_jax import default_config, load_config
from agentrl_jax.config.loading import flatten


def settings_of(name: str) -> dict[str, Any]:
  """This returns the keys in which a bundled config differs from the defaults, and their values."""
  default, own = flatten(default_config()), flatten(load_config(name))
  return {key: value for key, value in own.items() if value != default[key]}
