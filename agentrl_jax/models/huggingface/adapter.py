"""This module exports LoRA's adapters alone, as a folder that PEFT can load."""

import logging
import re
from pathlib import Path

import numpy as np
import safetensors.numpy
import scipy.linalg

from agentrl_jax.core.errors import InputError
from agentrl_jax.models import lora
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.huggingface import reading
from agentrl_jax.models.huggingface.names import nested, stored_tensors, weights_by_tensor
from agentrl_jax.models.huggingface.writing import stored, write_json

_log = logging.getLogger(__name__)


def write_adapter(folder: Path, decoder: Decoder, params: Params, source: str, dtype: str) -> None:
  """This writes the adapters of the base model `source` into an existing folder.

  Where a checkpoint stacks several matrices, their adapters become one whose rank is their sum.
  """
  if not decoder.lora_rank:
    raise InputError("The run has no adapters, since its lora.rank is 0. Leave out --adapter.")
  if (
    reading.read_json(reading.description_folder(source) / "config.json")["model_type"] == "gemma3"
  ):
    raise InputError(f"PEFT would load {source} with its vision encoder. Leave out --adapter.")
  if decoder.trains_tower:
    raise InputError("The run trained its tower, which no adapter holds. Leave out --adapter.")
  if decoder.architecture.query_key_value_bias:
    _check_bias(decoder, params, source)
  if decoder.quantization != "none":
    _log.warning(
      f"The adapter was trained on an {decoder.quantization} copy of {source}, so on the original "
      "it is only close to the run's policy. An export without --adapter has the rounded base."
    )
  tensors, ranks = {}, {}
  for theirs, ours in weights_by_tensor(decoder.architecture).items():
    names, module = [name.removeprefix("layers/") for name in ours], theirs.removesuffix(".weight")
    if f"{names[0]}_lora_a" not in params["layers"]:
      continue
    ranks[module.rpartition(".")[2]] = decoder.lora_rank * len(names)
    sides = [[np.asarray(params["layers"][f"{x}_lora_{side}"]) for x in names] for side in "ab"]
    for index, own in stored_tensors(decoder.architecture, ours[0], module).items():
      a, b = ([stack[index] for stack in stacks] for stacks in sides)
      prefix = f"base_model.model.{_module_name(decoder.architecture, own)}"
      tensors[f"{prefix}.lora_A.weight"] = stored(np.concatenate(a), dtype)
      tensors[f"{prefix}.lora_B.weight"] = stored(scipy.linalg.block_diag(*b), dtype)
  safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
  stacked = {module: rank for module, rank in ranks.items() if rank != decoder.lora_rank}
  config = {
    "peft_type": "LORA",
    "task_type": "CAUSAL_LM",
    "base_model_name_or_path": source,
    "target_modules": list(ranks),
    "r": decoder.lora_rank,
    "lora_alpha": decoder.lora_scale * decoder.lora_rank,
    "rank_pattern": stacked,
    "alpha_pattern": {module: decoder.lora_scale * rank for module, rank in stacked.items()},
  }
  if decoder.architecture.tower:  # Its layers have modules of the same names, without adapters.
    layers = _module_name(decoder.architecture, "model.layers.")
    config["target_modules"] = rf"{re.escape(layers)}.*\.({'|'.join(ranks)})"
  write_json(folder / "adapter_config.json", config)


def _module_name(a: Architecture, name: str) -> str:
  """This returns a module's name in transformers, which for Qwen2.5-VL is not its tensors'."""
  if a.tower and a.tower.kind == "qwen":
    return name.replace("model.", "model.language_model.", 1)
  return nested(a, name)


def _check_bias(decoder: Decoder, params: Params, source: str) -> None:
  """This refuses a run of the first release, which changed a bias that an adapter cannot hold."""
  group, name = lora.STORED_BASE_WEIGHT
  base = reading.load_params(source, decoder, check=False, only=f"{group}/{name}")
  if not np.array_equal(base[group][name], params[group][name]):
    raise InputError(
      f"The run's attention has other value biases than {source}, and an adapter cannot hold "
      "them. Leave out --adapter."
    )
