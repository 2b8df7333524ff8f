"""This module reads checkpoints from a folder or the Hugging Face Hub."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.paths import BucketPath, path_of
from agentrl_jax.core.transfers import local_copy
from agentrl_jax.models import quantization
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.families.family import Json
from agentrl_jax.models.huggingface import configs, towers
from agentrl_jax.models.huggingface.names import (
  stored_tensors,
  tensor_names,
  unnested,
  weights_by_tensor,
)
from agentrl_jax.models.transformer import abstract_params
from agentrl_jax.text.chat import ChatFormat, with_variables
from agentrl_jax.text.image_formats import ImageFormat
from agentrl_jax.text.tokenizer import HuggingFaceTokenizer

INDEX, SCORE = "model.safetensors.index.json", "score.weight"
_DESCRIPTION_FILES = (
  "*config.json",
  "tokenizer.json",
  "special_tokens_map.json",
  "chat_template.*",
)
_HEAD = "lm_head.weight"
# These are RoPE's constants, towers that are not supported, and Qwen3.5's multi-token head.
_NEVER_READ = re.compile(r"inv_freq$|vision_tower\.|multi_modal_projector\.|^visual\.|^mtp\.")

_log = logging.getLogger(__name__)


def description_folder(source: str) -> Path:
  """This returns a local folder with the model's config and tokenizer. It downloads no weights."""
  return _folder(source, _DESCRIPTION_FILES)


def read_config(folder: Path) -> Json:
  """This returns the language model's settings from the folder's config.json, with defaults."""
  return configs.text_config(read_json(folder / "config.json"))


def shape_of(source: str) -> Architecture:
  """This returns the architecture from config.json alone, without loading the tokenizer."""
  return configs.whole_architecture(read_json(_folder(source, ["config.json"]) / "config.json"), {})


def describe(
  source: str, variables: Json | None = None, image_size: int = 0
) -> tuple[Architecture, ChatFormat]:
  """This returns a pretrained model's architecture and chat format, without its weights.

  `variables` are passed to the chat template, and `image_size` is the setting of that name.
  """
  folder = description_folder(source)
  config = read_json(folder / "config.json")
  sees = config.get("model_type") in towers.TYPES
  preprocessor = read_json(folder / towers.PREPROCESSOR) if sees else {}
  architecture = configs.whole_architecture(config, preprocessor, image_size)
  images = architecture.tower.images if architecture.tower else None
  chat = _chat_format(folder, configs.text_config(config), variables or {}, images)
  pieces = chat.tokenizer.pieces
  if any(pieces[architecture.vocab_size :]):  # Gemma has a special image token past the last row.
    raise InputError("model.source: the tokenizer has more tokens than the embedding has rows.")
  token_count = min(len(pieces), architecture.vocab_size)
  return dataclasses.replace(architecture, token_count=token_count), chat


def load_params(
  source: str, decoder: Decoder, *, check: bool = True, only: str = "", with_score: bool = False
) -> Params:
  """This loads a pretrained model's weights, reading each device's shard separately.

  Weights that a checkpoint never has, such as the value head, are 0. With `check`, a tensor
  that would be lost is refused. `only` names one weight to load alone, such as "layers/up", or a
  group of them. `with_score` reads a sequence classifier's `score` as the value head.
  """
  folder = _folder(source, ("model*.safetensors", INDEX))
  if (folder / "adapter_config.json").exists():
    _log.warning(f"model.source: the adapter in {source} is left out. Merge it in with PEFT first.")
  names, stacks = tensor_names(decoder.architecture), weights_by_tensor(decoder.architecture)
  abstract = flatten_dict(abstract_params(decoder), sep="/")
  with contextlib.ExitStack() as stack:
    tensors: dict[str, Any] = {}
    for path in _weight_files(folder):
      try:
        file = stack.enter_context(safetensors.safe_open(path, "numpy"))
      except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"model.source: cannot read {path} ({error}). Fetch it again.") from error
      tensors |= {unnested(name): file.get_slice(name) for name in list(file.keys())}
    score = _score_weights(tensors, decoder.architecture.width) if with_score else None
    if check:
      _check_unread(tensors, decoder.architecture)

    def read(name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> np.ndarray:
      if name not in tensors:
        raise InputError(f"model.source: {source} has no tensor {name}.")
      if (found := tuple(tensors[name].get_shape())) != shape:
        raise InputError(f"model.source: {name} is {found}, but config.json says {shape}.")
      return tensors[name][index]

    def read_part(ours: str, name: str, depth: int, index: tuple[slice, ...]) -> np.ndarray:
      """A tensor may stack several weights' rows. `depth` counts our stack's leading axes."""
      rows = [abstract[each].shape[depth] for each in stacks[names[ours]]]
      place = stacks[names[ours]].index(ours)
      start, stop = (sum(rows[:place]) + row for row in index[0].indices(rows[place])[:2])
      shape = (sum(rows), *abstract[ours].shape[depth + 1 :])
      return read(name, shape, (slice(start, stop), *index[1:]))

    def load(ours: str, like: Any) -> quantization.Weight:
      is_quantized = isinstance(like, quantization.Quantized)
      stored = stored_tensors(decoder.architecture, ours, names[ours]) if ours in names else {}

      def shard(index: Any) -> np.ndarray:
        spans = [range(size)[each] for size, each in zip(like.shape, index, strict=True)]
        array = np.zeros(tuple(map(len, spans)), np.float32 if is_quantized else like.dtype)
        if ours == "value_head" and score is not None:
          array[:] = score[index]
        if stored:
          depth = len(next(iter(stored)))
          for place in np.ndindex(array.shape[:depth]):
            name = stored[tuple(span[n] for span, n in zip(spans, place, strict=False))]
            array[place] = read_part(ours, name, depth, index[depth:])
        return array

      if is_quantized:
        return quantization.load(like, shard)
      return jax.make_array_from_callback(like.shape, like.sharding, shard)

    wanted = [ours for ours in abstract if not only or f"{ours}/".startswith(f"{only}/")]
    return unflatten_dict({ours: load(ours, abstract[ours]) for ours in wanted}, sep="/")


def _score_weights(tensors: dict[str, Any], width: int) -> np.ndarray:
  """This takes a classifier's head out of the tensors, and returns it as [width]."""
  shapes = {name: list(x.get_shape()) for name, x in tensors.items() if name.startswith("score.")}
  if shapes != {SCORE: [1, width]}:
    raise InputError(
      f"A reward model needs one label, and so only {SCORE} of {[1, width]}, but the file has "
      f"{shapes or 'no score'}. Choose a classifier with num_labels=1."
    )
  return tensors.pop(SCORE)[:][0]


def _check_unread(tensors: dict[str, Any], a: Architecture) -> None:
  """This refuses an unread tensor that would change the model's output, and warns of any other."""
  names = tensor_names(a)
  read = {name for entry in names.items() for name in stored_tensors(a, *entry).values()}
  unread = sorted(name for name in tensors.keys() - read if not _NEVER_READ.search(name))
  if _HEAD in unread and (embedding := tensors.get(names["embedding"])) is not None:
    unread.remove(_HEAD)
    if not _are_equal(tensors[_HEAD], embedding):
      raise InputError(
        f"model.source: config.json ties {_HEAD} to the embedding, but the file holds a different "
        'one. To keep it, set "tie_word_embeddings": false in a copy of the folder.'
      )
  used = (*(f"model.layers.{layer}." for layer in range(a.layers)), "model.norm.", "lm_head.bias")
  if lost := [name for name in unread if name.startswith(used)]:
    raise InputError(
      f"model.source: the file has {lost[0]}, which the model in config.json has no place for. "
      "Check that its model_type is right."
    )
  if unread:
    _log.warning(
      f"model.source: {len(unread)} tensor(s) are not part of the model in config.json, and are "
      f"left out: {', '.join(unread[:3])}{', ...' * (len(unread) > 3)}"
    )


def _are_equal(a: Any, b: Any) -> bool:
  """This compares two stored matrices a few rows at a time, in bfloat16 if their types differ."""
  if (shape := a.get_shape()) != b.get_shape():
    return False
  dtype = "float32" if a.get_dtype() == b.get_dtype() else "bfloat16"
  chunks = (slice(start, min(start + 4096, shape[0])) for start in range(0, shape[0], 4096))
  return all(np.array_equal(a[rows].astype(dtype), b[rows].astype(dtype)) for rows in chunks)


def _weight_files(folder: Path) -> list[Path]:
  index = folder / INDEX
  if not index.exists():
    return [folder / "model.safetensors"]
  return sorted({folder / name for name in read_json(index)["weight_map"].values()})


def _folder(source: str, patterns: Sequence[str]) -> Path:
  if isinstance(folder := path_of(source), BucketPath):
    return local_copy(folder, patterns)
  if folder.is_dir():
    return folder
  try:
    return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(patterns)))
  except Exception as error:
    raise InputError(
      f"model.source: {source!r} is not a folder, and the Hugging Face Hub did not provide it "
      f"({type(error).__name__}). Check the name, the network and, for gated models, HF_TOKEN."
    ) from error


def read_json(path: Path, *, optional: bool = False) -> Json:
  """This reads one of a model's JSON files. A missing `optional` file gives an empty dict."""
  if optional and not path.exists():
    return {}
  try:
    return json.loads(path.read_bytes())
  except (OSError, ValueError) as error:
    raise InputError(f"model.source: cannot read {path}: {error}") from error


def _chat_format(
  folder: Path, config: Json, chosen: Json, images: ImageFormat | None
) -> ChatFormat:
  tokenizer = HuggingFaceTokenizer(json.dumps(read_json(folder / "tokenizer.json")))
  settings = read_json(folder / "special_tokens_map.json", optional=True)
  settings |= read_json(folder / "tokenizer_config.json", optional=True)
  if images:  # The processor's template is the one that shows images.
    settings |= read_json(folder / "chat_template.json", optional=True)
  template = settings.get("chat_template")
  if (folder / "chat_template.jinja").exists():
    template = (folder / "chat_template.jinja").read_text("utf-8")
  elif isinstance(template, list):
    named = {entry["name"]: entry["template"].removesuffix("\n") for entry in template}
    if (template := named.get("default")) and "tool_use" in named:  # As transformers chooses.
      branches = "{% if tools %}", named["tool_use"], "{% else %}", template, "{% endif %}"
      template = "{}\n{}{}\n{}{}".format(*branches)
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
  generation = read_json(folder / "generation_config.json", optional=True)
  declared = [
    config.get("eos_token_id"),
    generation.get("eos_token_id"),
    tokenizer.specials.get(variables.get("eos_token", "")),
  ]
  end_tokens = [int(token) for ids in declared if ids is not None for token in np.ravel(ids)]
  return ChatFormat(tokenizer, with_variables(template, chosen), variables, end_tokens, images)
