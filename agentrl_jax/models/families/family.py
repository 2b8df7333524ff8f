"""This module defines what a family of models declares, and how configs place sliding windows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

Json = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Family:
  """A family says how its models differ from Llama, given their config.json."""

  class_name: str  # Transformers' class has this name, followed by `ForCausalLM`.
  # Transformers uses these values for keys that config.json leaves out.
  defaults: Json = dataclasses.field(default_factory=dict)
  differences: Callable[[Json], Json] = lambda config: {}  # It returns fields of `Architecture`.
  local_theta: str = ""  # If local layers have their own RoPE, transformers 4 gives its base here.
  rotates_in_part: bool = False  # It reads `partial_rotary_factor`.
  rope_aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)


def windows(config: Json, is_local: Callable[[int], Any], *, by_type: bool = True) -> Json:
  """This returns the fields for a sliding window in the layers whose index passes `is_local`.

  With `by_type`, the config's `layer_types` decide instead, if it has them.
  """
  layers, types = range(config["num_hidden_layers"]), by_type and config.get("layer_types")
  local = tuple(n for n in layers if (types[n] == "sliding_attention" if types else is_local(n)))
  if not local or not config.get("sliding_window"):
    return {}
  return {"window": config["sliding_window"], "local_layers": local}
