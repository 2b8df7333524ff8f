"""This module reads a sequence classifier with one label, whose `score` becomes the value head."""

import dataclasses

from jax.sharding import Mesh

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.paths import path_of
from agentrl_jax.core.saved_steps import split_name
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.huggingface import reading
from agentrl_jax.models.sharding import check_divides
from agentrl_jax.text.chat import ChatFormat


def describe(source: str) -> tuple[Architecture, ChatFormat]:
  """This returns a classifier's architecture and chat format. It downloads no weights."""
  if split_name(source) or (path_of(source) / "prm.json").exists():
    raise InputError(
      f"{source} is a run's. `agentrl export RUN --classifier` writes its classifier."
    )
  try:
    config = reading.read_json(reading.description_folder(source) / "config.json")
    architecture, chat = reading.describe(source)
  except InputError as error:  # The caller knows which key or argument gave the name.
    raise InputError(str(error).removeprefix("model.source: ")) from error
  if not any(
    name.endswith("ForSequenceClassification") for name in config.get("architectures", ())
  ):
    raise InputError(
      f"{source} is {config.get('architectures')}, which has no score. Give a model whose "
      "config.json names a class ending in ForSequenceClassification."
    )
  # It has no output embedding.
  return dataclasses.replace(architecture, tied_embeddings=True), chat


def load(source: str, mesh: Mesh, dtype: str = "float32") -> tuple[Decoder, Params, ChatFormat]:
  """This loads a classifier onto a mesh."""
  architecture, chat = describe(source)
  check_divides(mesh, architecture)
  decoder = Decoder(architecture, dtype, mesh)
  try:
    return decoder, reading.load_params(source, decoder, with_score=True), chat
  except InputError as error:
    raise InputError(str(error).removeprefix("model.source: ")) from error
