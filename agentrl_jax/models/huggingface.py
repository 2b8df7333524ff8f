"""Reads Llama-architecture checkpoints from a folder or the Hugging Face Hub."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors

from agentrl_jax.errors import InputError
from agentrl_jax.models.architecture import Architecture, Rotary
from agentrl_jax.models.transformer import Decoder, Params, abstract_params
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.text.tokenizer import HuggingFaceTokenizer

_DESCRIPTION_FILES = ("*config.json", "tokenizer.json", "special_tokens_map.json", "*.jinja")
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
_TENSORS = {
  "embedding": "model.embed_tokens.weight",
  "unembedding": "lm_head.weight",
  "final_norm": "model.norm.weight",
  "attention_norm": "model.layers.{}.input_layernorm.weight",
  "query": "model.layers.{}.self_attn.q_proj.weight",
  "key": "model.layers.{}.self_attn.k_proj.weight",
  "value": "model.layers.{}.self_attn.v_proj.weight",
  "output": "model.layers.{}.self_attn.o_proj.weight",
  "mlp_norm": "model.layers.{}.post_attention_layernorm.weight",
  "gate": "model.layers.{}.mlp.gate_proj.weight",
  "up": "model.layers.{}.mlp.up_proj.weight",
  "down": "model.layers.{}.mlp.down_proj.weight",
}


def describe(source: str) -> tuple[Architecture, ChatFormat]:
  """Everything but the weights, which it does not download."""
  folder = _folder(source, _DESCRIPTION_FILES)
  config = _read_json(folder / "config.json")
  if config.get("model_type") != "llama":
    raise InputError(
      f"model.source: {source} is a {config.get('model_type')!r} model; only 'llama' is supported."
    )
  chat = _chat_format(folder, config)
  return _architecture(config, len(chat.tokenizer.pieces)), chat


def load_params(source: str, decoder: Decoder) -> Params:
  """Float32 weights, placed on the decoder's mesh one at a time. The value head starts at 0."""
  folder = _folder(source, _WEIGHT_FILES)
  with contextlib.ExitStack() as stack:
    files: dict[str, Any] = {}
    for path in _weight_files(folder):
      try:
        file = stack.enter_context(safetensors.safe_open(path, "numpy"))
      except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"model.source: cannot read {path} ({error}). Fetch it again.") from error
      files |= dict.fromkeys(file.keys(), file)

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
      if name not in files:
        raise InputError(f"model.source: {source} has no tensor {name}.")
      tensor = files[name].get_tensor(name)
      if tensor.shape != shape:
        raise InputError(f"model.source: {name} is {tensor.shape}, but config.json says {shape}.")
      return tensor

    def load(path: jax.tree_util.KeyPath, weight: jax.ShapeDtypeStruct) -> jax.Array:
      array = np.zeros(weight.shape, np.float32)
      name = _TENSORS.get(path[-1].key, "")
      if "{}" in name:
        for layer in range(len(array)):
          array[layer] = read(name.format(layer), weight.shape[1:])
      elif name:
        array[...] = read(name, weight.shape)
      return jax.device_put(array, weight.sharding)

    return jax.tree.map_with_path(load, abstract_params(decoder))


def _weight_files(folder: Path) -> list[Path]:
  index = folder / "model.safetensors.index.json"
  if not index.exists():
    return [folder / "model.safetensors"]
  return sorted({folder / name for name in _read_json(index)["weight_map"].values()})


def _folder(source: str, patterns: Sequence[str]) -> Path:
  if (folder := Path(source).expanduser()).is_dir():
    return folder
  try:
    return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(patterns)))
  except Exception as error:
    raise InputError(
      f"model.source: {source!r} is not a folder, and the Hugging Face Hub did not provide it "
      f"({type(error).__name__}). Check the name, the network and, for gated models, HF_TOKEN."
    ) from error


def _read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
  if optional and not path.exists():
    return {}
  try:
    return json.loads(path.read_bytes())
  except (OSError, ValueError) as error:
    raise InputError(f"model.source: cannot read {path}: {error}") from error


def _architecture(config: dict[str, Any], token_count: int) -> Architecture:
  for key, supported in (("hidden_act", "silu"), ("attention_bias", False), ("mlp_bias", False)):
    if config.get(key, supported) != supported:
      raise InputError(f"model.source: {key}={config[key]!r} in config.json is not supported.")
  if config.get("quantization_config"):
    raise InputError("model.source: quantized checkpoints are not supported. Use the original.")
  try:
    if token_count > config["vocab_size"]:
      raise InputError("model.source: the tokenizer has more tokens than the embedding has rows.")
    heads = config["num_attention_heads"]
    return Architecture(
      vocab_size=config["vocab_size"],
      token_count=token_count,
      layers=config["num_hidden_layers"],
      width=config["hidden_size"],
      heads=heads,
      kv_heads=config.get("num_key_value_heads") or heads,
      head_dim=config.get("head_dim") or config["hidden_size"] // heads,
      mlp_width=config["intermediate_size"],
      rotary=_rotary(config),
      norm_eps=config.get("rms_norm_eps", 1e-6),
      tied_embeddings=config.get("tie_word_embeddings", False),
    )
  except KeyError as error:
    raise InputError(f"model.source: config.json lacks {error}.") from None


def _rotary(config: dict[str, Any]) -> Rotary:
  settings = config.get("rope_parameters") or config.get("rope_scaling") or {}
  theta = settings.get("rope_theta") or config.get("rope_theta", 10_000.0)
  match settings.get("rope_type", settings.get("type", "default")):
    case "default":
      return Rotary(theta)
    case "linear":
      return Rotary(theta, settings["factor"])
    case "llama3":
      context = settings["original_max_position_embeddings"]
      ramp = (context, settings["low_freq_factor"], settings["high_freq_factor"])
      return Rotary(theta, settings["factor"], ramp)
    case other:
      raise InputError(f"model.source: rotary scaling {other!r} is not supported.")


def _chat_format(folder: Path, config: dict[str, Any]) -> ChatFormat:
  tokenizer = HuggingFaceTokenizer(json.dumps(_read_json(folder / "tokenizer.json")))
  settings = _read_json(folder / "special_tokens_map.json", optional=True)
  settings |= _read_json(folder / "tokenizer_config.json", optional=True)
  template = settings.get("chat_template")
  if (folder / "chat_template.jinja").exists():
    template = (folder / "chat_template.jinja").read_text("utf-8")
  elif isinstance(template, list):
    template = {entry["name"]: entry["template"] for entry in template}.get("default")
  if not template:
    raise InputError(
      f"model.source: {folder} has no chat template. Use an instruction-tuned checkpoint, or put "
      "a chat_template.jinja in a copy of the folder."
    )
  variables = {
    key: value["content"] if isinstance(value, dict) else value
    for key, value in settings.items()
    if key.endswith("_token") and isinstance(value, str | dict)
  }
  generation = _read_json(folder / "generation_config.json", optional=True)
  declared = [
    config.get("eos_token_id"),
    generation.get("eos_token_id"),
    tokenizer.specials.get(variables.get("eos_token", "")),
  ]
  ends = [int(token) for ids in declared if ids is not None for token in np.ravel(ids)]
  return ChatFormat(tokenizer, template, variables, ends)
