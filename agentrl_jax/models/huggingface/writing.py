"""This module exports a policy as a folder that transformers can load."""

import dataclasses
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from agentrl_jax.core.errors import InputError
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.families import FAMILIES
from agentrl_jax.models.families.family import Json
from agentrl_jax.models.huggingface import configs, reading, rope, towers
from agentrl_jax.models.huggingface.names import nested, stored_tensors, weights_by_tensor
from agentrl_jax.models.vision.tower import TOWER, Tower
from agentrl_jax.text.chat import ChatFormat

SHARD_BYTES = 4 << 30
_COPIED_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_PROCESSOR_FILES = ("processor_config.json", "video_preprocessor_config.json")


def write_model(
  folder: Path,
  decoder: Decoder,
  params: Params,
  chat: ChatFormat,
  source: str | None,
  dtype: str,
  *,
  as_classifier: bool = False,
) -> None:
  """This writes the weights, config, tokenizer and chat template into an existing folder.

  `source` is the pretrained model that training began from, if any. LoRA adapters are merged.
  `as_classifier` writes a sequence classifier, whose one score is the value head without its bias.
  """
  a, end_tokens = decoder.architecture, sorted(chat.end_tokens)
  is_ours = {"sink_kv": a.sink_kv, "task_experts": a.task_experts}
  for key, is_used in (is_ours | {"image_size": a.tower and source is None}).items():
    if is_used:
      raise InputError(
        f"transformers has no model with model.{key}, so this one cannot be written for it. Use "
        "the run itself, as with `agentrl serve` or model.source, or train without that key."
      )
  if a.tower and as_classifier:
    raise InputError("transformers has no classifier of this kind that sees. Export with --prm.")
  if source is None:
    a = dataclasses.replace(a, vocab_size=a.token_count)  # Spare rows were only for sharding.
    params = params | {"embedding": params["embedding"][: a.token_count]}
    config, generation = configs.llama_config(a), {}
    (folder / "tokenizer.json").write_text(chat.tokenizer.to_json(), "utf-8")
    end = next(name for name, token in chat.tokenizer.specials.items() if token == chat.end_token)
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
    write_json(folder / "tokenizer_config.json", tokenizer)
  else:
    original = reading.description_folder(source)
    config = reading.read_config(original)
    generation = reading.read_json(original / "generation_config.json", optional=True)
    for name in _COPIED_FILES + _PROCESSOR_FILES * bool(a.tower):
      if (original / name).exists():
        shutil.copyfile(original / name, folder / name)
  config |= rope.keys_for(config, a)
  head = "ForSequenceClassification" if as_classifier else "ForCausalLM"
  config |= {"architectures": [FAMILIES[config["model_type"]].class_name + head]}
  if a.tower:
    config = _with_tower(folder, original, a.tower, dtype)
  if as_classifier:
    # transformers scores the last token that is no padding, so padding must not end a conversation.
    pad = _pad_token(folder, chat)
    config |= {"id2label": {"0": "reward"}, "label2id": {"reward": 0}, "pad_token_id": pad}
  config |= {"dtype": dtype, "torch_dtype": dtype, "eos_token_id": end_tokens}
  write_json(folder / "config.json", config)
  spare = {"suppress_tokens": list(range(a.token_count, a.vocab_size))}  # We never trained these.
  generation |= {"eos_token_id": end_tokens, **(spare if a.token_count < a.vocab_size else {})}
  if not as_classifier:
    write_json(folder / "generation_config.json", generation)
  (folder / "chat_template.jinja").write_text(chat.template, "utf-8")
  named = ((nested(a, name), x) for name, x in _tensors(decoder, params, dtype))
  tensors: Iterator[tuple[str, np.ndarray]] = named
  if as_classifier:
    trunk = (each for each in tensors if not each[0].startswith("lm_head."))
    tensors = itertools.chain(trunk, [(reading.SCORE, stored(params["value_head"][None], dtype))])
  _write_tensors(folder, tensors)


def _with_tower(folder: Path, original: Path, tower: Tower, dtype: str) -> Json:
  """This writes the image preprocessor of a model that sees, and returns its whole config."""
  preprocessor = reading.read_json(original / towers.PREPROCESSOR)
  write_json(folder / towers.PREPROCESSOR, preprocessor | towers.preprocessor_keys(tower))
  config = reading.read_json(original / "config.json")
  types = {"dtype": dtype, "torch_dtype": dtype}
  return config | {x: config[x] | types for x in ("text_config", "vision_config") if x in config}


def _pad_token(folder: Path, chat: ChatFormat) -> int:
  """This gives the folder's tokenizer a pad token that ends no conversation, and returns it."""
  specials, settings = chat.tokenizer.specials, reading.read_json(folder / "tokenizer_config.json")
  usable = [name for name, token in specials.items() if token != chat.closing[-1]]
  pad = own if (own := settings.get("pad_token")) in usable else usable[0]
  write_json(folder / "tokenizer_config.json", settings | {"pad_token": pad})
  if (older := folder / "special_tokens_map.json").exists():
    write_json(older, reading.read_json(older) | {"pad_token": pad})
  return specials[pad]


def stored(array: np.ndarray, dtype: str) -> np.ndarray:
  """This converts an array to the type and the memory layout in which it is written."""
  return np.ascontiguousarray(array, jnp.dtype(dtype))  # safetensors scrambles other layouts.


def _tensors(decoder: Decoder, params: Params, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
  for theirs, ours in weights_by_tensor(decoder.architecture).items():
    if ours[0] in params:
      yield theirs, stored(params[ours[0]], dtype)
      continue
    if ours[0].startswith(TOWER):
      stack = np.asarray(flatten_dict(params, sep="/")[ours[0]])
      for place, name in stored_tensors(decoder.architecture, ours[0], theirs).items():
        yield name, stored(stack[place], dtype)
      continue
    names = [name.removeprefix("layers/") for name in ours]
    tensors = stored_tensors(decoder.architecture, ours[0], theirs)
    for index, places in itertools.groupby(tensors, key=lambda place: place[0]):
      weights = [lora.merged(decoder, params["layers"], name, index) for name in names]
      for place in places:
        yield tensors[place], stored(np.concatenate([x[place[1:]] for x in weights]), dtype)


def _write_tensors(folder: Path, tensors: Iterator[tuple[str, np.ndarray]]) -> None:
  """This writes safetensors files, holding only one file's tensors in memory at a time."""
  files: dict[str, str] = {}
  pending: dict[str, np.ndarray] = {}

  def flush() -> None:
    name = f"model-{len(set(files.values())) + 1:05d}.safetensors"
    safetensors.numpy.save_file(pending, folder / name, metadata={"format": "pt"})
    files.update(dict.fromkeys(pending, name))
    pending.clear()

  for name, tensor in tensors:
    if pending and sum(x.nbytes for x in pending.values()) + tensor.nbytes > SHARD_BYTES:
      flush()
    pending[name] = tensor
  flush()
  paths = [folder / name for name in set(files.values())]
  if len(paths) == 1:
    paths[0].rename(folder / "model.safetensors")
  else:
    metadata = {"total_size": sum(path.stat().st_size for path in paths)}
    write_json(folder / reading.INDEX, {"metadata": metadata, "weight_map": files})


def write_json(path: Path, value: Json) -> None:
  """This writes one of a model's JSON files."""
  path.write_text(json.dumps(value, indent=2) + "\n")
