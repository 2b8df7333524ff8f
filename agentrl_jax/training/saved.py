"""The policy in a run directory, or a pretrained one, loaded on one device."""

from pathlib import Path
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from agentrl_jax.errors import InputError
from agentrl_jax.learner.optimizer import abstract_trained
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.huggingface import reading
from agentrl_jax.models.sharding import make_mesh
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.training import directory
from agentrl_jax.training.checkpoints import Checkpoints
from agentrl_jax.training.placement import decoder_for
from agentrl_jax.training.policy import describe, frozen_params


class SavedPolicy(NamedTuple):
  source: str
  decoder: Decoder
  params: Params
  chat: ChatFormat


def step_of(workdir: Path, step: int | None) -> int:
  """`step` if it was saved, or for None the newest."""
  directory.read_config(workdir)
  saved = Checkpoints(workdir / "checkpoints", keep=1).steps()
  if not saved:
    raise InputError(f"{workdir} has no checkpoint yet. The first comes after the cold start.")
  if step is not None and step not in saved:
    raise InputError(f"{workdir} has no checkpoint of step {step}. Choose from {saved}.")
  return saved[-1] if step is None else step


def load_pretrained(config: ConfigDict) -> SavedPolicy:
  architecture, chat = describe(config.model, None)
  decoder, source = decoder_for(config, architecture, make_mesh()), config.model.source
  return SavedPolicy(source, decoder, reading.load_params(source, decoder), chat)


def load_policy(workdir: Path, step: int, platform: str | None = None) -> SavedPolicy:
  config, checkpoints = directory.read_config(workdir), Checkpoints(workdir / "checkpoints", keep=1)
  architecture, chat = describe(config.model, directory.saved_tokenizer(workdir))
  decoder = decoder_for(config, architecture, make_mesh(devices=jax.devices(platform)))
  frozen = frozen_params(config.model.source, decoder)
  checkpoints.check_frozen(step, frozen)
  params = lora.join(checkpoints.restore_params(step, abstract_trained(decoder)), frozen)
  return SavedPolicy(config.model.source, decoder, params, chat)
