"""This module loads the policy of a run, or a pretrained one, by default onto one device."""

import logging
from pathlib import Path
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from agentrl_jax.config.loading import flatten
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Chooser
from agentrl_jax.core.records import POLICY
from agentrl_jax.core.saved_steps import players_at, split_name, split_player, step_of
from agentrl_jax.core.store import RunStore
from agentrl_jax.distributed import hosts
from agentrl_jax.learner.optimizer import abstract_trained
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.huggingface import reading
from agentrl_jax.models.sharding import check_divides, make_mesh
from agentrl_jax.parts.model import Model
from agentrl_jax.runs import directory
from agentrl_jax.runs.checkpoints import Checkpoints
from agentrl_jax.text.chat import ChatFormat


class SavedPolicy(NamedTuple):
  """This is a loaded policy, with its weights and its chat format."""

  source: str  # This is "scratch", or the Hugging Face model that it comes from.
  decoder: Decoder
  params: Params
  chat: ChatFormat


def load_pretrained(model: Model) -> SavedPolicy:
  """This loads the Hugging Face model that `model.source` names."""
  architecture, chat = model.describe(None)
  decoder = model.decoder(architecture, make_mesh())
  return SavedPolicy(model.source, decoder, reading.load_params(model.source, decoder), chat)


def load_named(name: str, mesh: Mesh) -> SavedPolicy:
  """This loads a run's newest checkpoint, RUN@STEP, RUN@best, or a Hugging Face name or folder.

  After a run's name, #PLAYER chooses one of its own players in the policy's place.
  """
  if run := run_and_step(name):
    return load_policy(*run, mesh, split_player(name)[1] or POLICY)
  try:
    architecture, chat = reading.describe(name)
  except InputError as error:  # The caller knows which key or argument gave the name.
    raise InputError(str(error).removeprefix("model.source: ")) from error
  check_divides(mesh, architecture)
  decoder = Decoder(architecture, "float32", mesh)
  return SavedPolicy(name, decoder, reading.load_params(name, decoder), chat)


def run_and_step(name: str) -> tuple[Path, int] | None:
  """This returns the directory and the step that a name stands for, or None if it is no run."""
  run = split_name(split_player(name)[0])
  return run and (run[0], hosts.on_first(lambda: step_of(*run)))


def host_mesh() -> Mesh:
  """This returns a mesh on the CPU, for work that must leave the accelerator alone."""
  return make_mesh(devices=jax.devices("cpu"))


def model_of(workdir: Path) -> Model:
  """This returns the settings of a run's model."""
  return Chooser(flatten(directory.read_config(workdir))).fill(Model)


def load_policy(
  workdir: Path, step: int, mesh: Mesh | None = None, player: str = POLICY
) -> SavedPolicy:
  """This loads the policy, or another trained player, that a run saved at a step."""
  if directory.read_config(workdir).rollout.endpoint:
    raise InputError(
      f"A server's model played in {workdir}, so it has no weights. What it learnt is in notes.txt."
    )
  model = model_of(workdir)
  checkpoints = Checkpoints(workdir / "checkpoints")
  architecture, chat = model.describe(directory.saved_tokenizer(RunStore(workdir)))
  directory.check_tokens(RunStore(workdir), chat)
  decoder = model.decoder(architecture, mesh or make_mesh())
  check_divides(decoder.mesh, architecture)
  frozen = model.frozen_params(decoder)
  checkpoints.check_frozen(step, frozen)
  params = lora.join(_trained(workdir, step, decoder, player), frozen)
  return SavedPolicy(model.source, decoder, params, chat)


def warn_of_notes(workdir: Path) -> None:
  """This warns that a run's weights come without the notes of its memory, if it has one."""
  if directory.read_config(workdir).memory.name != "none":
    logging.getLogger(__name__).warning(
      f"These are only the weights. The run also learnt {workdir / 'notes.txt'}, so put those "
      "notes in your prompts."
    )


def load_beside(policy: SavedPolicy, workdir: Path, step: int, player: str) -> SavedPolicy:
  """This loads another player or step of the run that `policy` is from. They share LoRA's base."""
  base = lora.split(policy.decoder, policy.params)[1]
  return policy._replace(params=lora.join(_trained(workdir, step, policy.decoder, player), base))


def _trained(workdir: Path, step: int, decoder: Decoder, player: str) -> Params:
  known = [POLICY] if player == POLICY else hosts.on_first(lambda: players_at(workdir, step))
  if player not in known:
    raise InputError(
      f"{workdir} has no trained player {player} at step {step}. It has {', '.join(known)}."
    )
  item = "params" if player == POLICY else f"{player}_params"
  return Checkpoints(workdir / "checkpoints").restore_params(step, abstract_trained(decoder), item)


def params_to_go_on_from(name: str, decoder: Decoder, chat: ChatFormat) -> Params:
  """This loads the weights of RUN@STEP for a new run. If that has no adapters, any are merged."""
  try:
    if not run_and_step(name := hosts.on_first(lambda: name)):
      raise InputError(f"There is no run in {name}.")
    policy = load_named(name, decoder.mesh)
  except InputError as error:
    raise InputError(f"model.source: {error}") from error
  if policy.decoder.trains_tower and not decoder.trains_tower:
    raise InputError(
      f"model.source: {name} trained its tower, which a run that freezes it would not save. Set "
      "model.train_tower=true, or start from the folder that `agentrl export` writes."
    )
  same = len({(d.lora_rank, d.lora_scale, d.quantization) for d in (policy.decoder, decoder)}) == 1
  fits = policy.decoder.architecture == decoder.architecture and (same or not decoder.lora_rank)
  if not fits or not policy.chat.has_tokens_of(chat):
    raise InputError(f"model.checkpoint: {name} is of another model. Give it as model.source.")
  return policy.params if same else lora.without_adapters(policy.decoder, policy.params)
