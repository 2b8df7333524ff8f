"""This module reads and writes the RoPE settings of a config.json, of transformers 4 or 5."""

import dataclasses
import math

from agentrl_jax.core.errors import InputError
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.families import FAMILIES
from agentrl_jax.models.families.family import Json
from agentrl_jax.models.rotary import Rotary, yarn_factors

_FULL, _LOCAL = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"


def fields_of(config: Json, head_dim: int) -> Json:
  """This returns the fields of an `Architecture` that define its RoPE."""
  by_kind = _settings(config)
  fields: Json = {"rotary": _rotary(config, full := by_kind[_FULL], head_dim)}
  if _LOCAL in by_kind:
    fields["local_rotary"] = _rotary(config, by_kind[_LOCAL], head_dim)
  if full["rope_type"] == "longrope":
    long = _rotary(config, full | {"short_factor": full["long_factor"]}, head_dim)
    fields |= {"short_context": full[_ORIGINAL], "long_rotary": long}
  return fields


def keys_for(config: Json, a: Architecture) -> Json:
  """This returns the settings with which `a` was computed, under the keys of both versions.

  Version 4 reads `rope_theta` and `rope_scaling`, and version 5 reads `rope_parameters`.
  """
  by_kind, local_theta = _settings(config), FAMILIES[config["model_type"]].local_theta
  full, local = by_kind[_FULL], by_kind.get(_LOCAL)
  scaling = None if full["rope_type"] == "default" else full
  if full["rope_type"] == "longrope" and not a.long_rotary:  # Short texts had the long factors too.
    full["short_factor"] = full["long_factor"]
  return {
    **({local_theta: local["rope_theta"]} if local else {}),
    **{key: full[key] for key in ("rope_theta", "partial_rotary_factor") if key in full},
    "rope_parameters": by_kind if local else full,
    "rope_scaling": scaling,
  }


def _settings(config: Json) -> dict[str, Json]:
  """This returns the settings for each type of layer, in the form of transformers 5."""
  family = FAMILIES[config["model_type"]]
  given = config.get("rope_parameters") or config.get("rope_scaling") or {}
  by_kind = given if _FULL in given else {_FULL: given}
  thetas = {_FULL: config.get("rope_theta", 10_000.0), _LOCAL: config.get(family.local_theta)}

  def complete(own: Json, theta: float) -> Json:
    name = own.get("rope_type") or own.get("type") or "default"
    own = {"rope_theta": theta, **own, "rope_type": family.rope_aliases.get(name, name)}
    if config.get("partial_rotary_factor") is not None:
      own.setdefault("partial_rotary_factor", config["partial_rotary_factor"])
    if own["rope_type"] in ("yarn", "longrope"):
      original = config.get(_ORIGINAL) or own.get(_ORIGINAL)
      own[_ORIGINAL] = original or config["max_position_embeddings"]
    return own

  return {kind: complete(by_kind.get(kind) or {}, x) for kind, x in thetas.items() if x}


def _rotary(config: Json, own: Json, head_dim: int) -> Rotary:
  plain = Rotary(own["rope_theta"], fraction=own.get("partial_rotary_factor", 1.0))
  if plain.fraction != 1 and not FAMILIES[config["model_type"]].rotates_in_part:
    raise InputError(f"model.source: partial_rotary_factor={plain.fraction} is not supported.")
  size = int(head_dim * plain.fraction)
  match own["rope_type"]:
    case "default":
      return plain
    case "linear":
      return dataclasses.replace(plain, factor=own["factor"])
    case "llama3":
      ramp = (own[_ORIGINAL], own["low_freq_factor"], own["high_freq_factor"])
      return dataclasses.replace(plain, factor=own["factor"], ramp=ramp)
    case "yarn":
      factors, amplitude = _yarn(own, _extension(config, own), size)
    case "longrope":
      factors, growth = tuple(own["short_factor"]), max(math.log(_extension(config, own)), 0)
      amplitude = math.sqrt(1 + growth / math.log(own[_ORIGINAL]))
    case other:
      raise InputError(f"model.source: rotary scaling {other!r} is not supported.")
  if len(factors) != size // 2:
    raise InputError(f"model.source: LongRoPE needs {size // 2} factors, not {len(factors)}.")
  amplitude = own.get("attention_factor") or amplitude
  return dataclasses.replace(plain, factor=factors, amplitude=amplitude)


def _extension(config: Json, own: Json) -> float:
  """This returns how many times as long as the original one the context is."""
  return own.get("factor") or config["max_position_embeddings"] / own[_ORIGINAL]


def _yarn(own: Json, factor: float, size: int) -> tuple[tuple[float, ...], float]:
  """This returns YaRN's divisors of the frequencies, and its default amplitude."""
  periods, rounds = (
    (own.get("beta_fast") or 32, own.get("beta_slow") or 1),
    own.get("truncate", True),
  )
  growth = max(0.1 * math.log(factor), 0)
  has_weights = own.get("mscale") and own.get("mscale_all_dim")
  above, below = (own["mscale"], own["mscale_all_dim"]) if has_weights else (1, 0)
  factors = yarn_factors(own["rope_theta"], size, factor, own[_ORIGINAL], periods, rounds)
  return factors, (1 + above * growth) / (1 + below * growth)
