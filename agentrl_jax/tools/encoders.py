"""This module runs embedding models and cross-encoders from their ONNX files, on the CPU."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agentrl_jax.core import plugins
from agentrl_jax.core.errors import InputError
from agentrl_jax.text.tokenizer import well_formed

MAX_TOKENS = 512  # The rest of a longer text is not read.
_BATCH = 32
_MODELS = "onnx/model.onnx", "model.onnx"
_TOKENIZER, _POOLING = "tokenizer.json", "1_Pooling/config.json"
_INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class _OnnxModel:
  """This is a model in a folder or on the Hugging Face Hub, with its tokenizer."""

  def __init__(self, source: str) -> None:
    import tokenizers

    runtime, self.source = plugins.optional("onnxruntime", "dense"), source
    self.folder = _folder(source)
    model = next((path for name in _MODELS if (path := self.folder / name).is_file()), None)
    if not model or not (self.folder / _TOKENIZER).is_file():
      raise InputError(
        f"{source} needs {_MODELS[0]} and {_TOKENIZER}. Choose a model with an ONNX export, "
        "such as Xenova/all-MiniLM-L6-v2."
      )
    try:
      self._tokenizer = tokenizers.Tokenizer.from_file(str(self.folder / _TOKENIZER))
      self._session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    except Exception as error:  # Neither library has a narrower class for a damaged file.
      raise InputError(f"{source} cannot be loaded ({error!s:.200}). Download it again.") from error
    padding = self._tokenizer.padding or {}
    self._tokenizer.enable_padding(pad_id=padding.get("pad_id", 0))
    self._tokenizer.enable_truncation(MAX_TOKENS)

  def outputs(self, inputs: Sequence[Any]) -> list[tuple[np.ndarray, np.ndarray]]:
    """This returns the first output [B, ...] and the mask [B, T] of each batch of inputs."""
    results = []
    for start in range(0, len(inputs), _BATCH):
      rows = self._tokenizer.encode_batch(inputs[start : start + _BATCH])
      feed = {
        name: np.array([getattr(x, own) for x in rows], np.int64) for name, own in _INPUTS.items()
      }
      wanted = {each.name: feed[each.name] for each in self._session.get_inputs()}
      results.append((self._session.run(None, wanted)[0], feed["attention_mask"]))
    return results


class Encoder(_OnnxModel):
  """An encoder averages a text's hidden states, or takes the first if its config says so."""

  def embed(self, texts: Sequence[str]) -> np.ndarray:
    """This returns a unit vector for each of one or more texts, [n, width]."""
    vectors = np.concatenate(
      [self._pooled(*x) for x in self.outputs(list(map(well_formed, texts)))]
    )
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)

  def _pooled(self, states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    if states.ndim != 3:
      raise InputError(
        f"{self.source} gives no hidden states. If it is a reranker, name it as one."
      )
    return states[:, 0] if self._takes_first else (states * mask[..., None].astype("f4")).sum(1)

  @functools.cached_property
  def _takes_first(self) -> bool:
    path = self.folder / _POOLING
    config = json.loads(path.read_bytes()) if path.is_file() else {}
    modes = {name for name, is_on in config.items() if name.startswith("pooling_mode") and is_on}
    if other := modes - {"pooling_mode_cls_token", "pooling_mode_mean_tokens"}:
      raise InputError(f"{self.source} has {min(other)}. Choose a model with mean or CLS pooling.")
    return "pooling_mode_cls_token" in modes


class Reranker(_OnnxModel):
  """A reranker reads a query and a text together, and gives the pair one score."""

  def scores(self, query: str, texts: Sequence[str]) -> np.ndarray:
    """This returns the score of each of one or more texts, [n]."""
    batches = [x for x, _ in self.outputs([(well_formed(query), well_formed(x)) for x in texts])]
    if batches[0].shape[1:] != (1,):
      raise InputError(f"{self.source} does not give one score for a pair. Choose a cross-encoder.")
    return np.concatenate(batches)[:, 0]


@functools.cache
def load_encoder(source: str) -> Encoder:
  """This loads an embedding model once, and tries it."""
  (encoder := Encoder(source)).embed(["text"])
  return encoder


@functools.cache
def load_reranker(source: str) -> Reranker:
  """This loads a cross-encoder once, and tries it."""
  (reranker := Reranker(source)).scores("query", ["text"])
  return reranker


def _folder(source: str) -> Path:
  if Path(source).is_dir():
    return Path(source)
  import huggingface_hub

  try:
    files = [*_MODELS, *(f"{name}_data" for name in _MODELS), _TOKENIZER, _POOLING]
    return Path(huggingface_hub.snapshot_download(source, allow_patterns=files))
  except Exception as error:
    raise InputError(
      f"{source!r} is not bm25, words or a folder, and the Hugging Face Hub did not provide it "
      f"({type(error).__name__}). Check the name and the network."
    ) from error
