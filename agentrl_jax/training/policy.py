"""This module sets up the policy that a run starts from, which is new or pretrained."""

import dataclasses
from collections.abc import Callable, Iterable

import jax

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.saved_steps import split_name, split_player
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.core.store import RunStore
from agentrl_jax.distributed import hosts
from agentrl_jax.learner.optimizer import Optimizer, States, abstract_state
from agentrl_jax.models import lora
from agentrl_jax.models.attention.choice import choose_kernel, choose_paged_kernel
from agentrl_jax.models.compiling import Jit
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.huggingface import reading
from agentrl_jax.models.transformer import init_params
from agentrl_jax.parts.mesh import Mesh
from agentrl_jax.parts.model import Model
from agentrl_jax.runs import directory, saved
from agentrl_jax.runs.checkpoints import Checkpoints
from agentrl_jax.text.chat import ChatFormat, scratch_specials
from agentrl_jax.text.tokenizer import train_sentencepiece
from agentrl_jax.training.placement import Decoders, place

_init_params = Jit(init_params, once=True, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class Policy:
  """This holds all of a policy but its weights, which it can initialise or restore."""

  decoders: Decoders
  chat: ChatFormat
  model: Model
  seed: int
  sentencepiece_model: bytes | None = None  # Only a policy from scratch has one.

  def initial_params(self) -> Params:
    """This returns another run's weights, random ones, or pretrained ones with new adapters."""
    decoder, key = self.decoders.learning, jax.random.key(seed_at(self.seed, "weights") >> 33)
    if self.model.checkpoint:
      return saved.params_to_go_on_from(self.model.checkpoint, decoder, self.chat)
    if self.model.scratch:
      return _init_params(decoder, key)
    params = reading.load_params(self.model.source, decoder)
    return lora.join(lora.init_adapters(decoder, key), params) if decoder.lora_rank else params

  def resume(
    self,
    checkpoints: Checkpoints,
    optimizer: Optimizer,
    others: Callable[[int], States] = lambda step: {},
  ) -> tuple[int, States] | None:
    """This returns the newest step that was saved and its train states, or None.

    `others` gives the shapes of the other train states that the run has at a step.
    """
    if not checkpoints.steps():
      return None
    decoder = self.decoders.learning
    like, frozen = abstract_state(decoder, optimizer), self.model.frozen_params(decoder)
    policy = {"policy": dataclasses.replace(like, frozen=frozen)}
    return checkpoints.restore_newest(lambda step: {**policy, **others(step)})


def choose_policy(
  model: Model, mesh: Mesh, seed: int, tokenizer: bytes | None, text: Iterable[str]
) -> Policy:
  """This places the model on the devices, and chooses attention kernels that all hosts can run.

  A policy from scratch takes the saved `tokenizer`, that of the run that it starts from, or else
  trains one on `text`.
  """
  if model.scratch and not tokenizer and (run := split_name(split_player(model.checkpoint)[0])):
    tokenizer = directory.saved_tokenizer(RunStore(run[0]))
  if (scratch := model.scratch) and not tokenizer:
    specials = scratch_specials(sees=bool(model.image_size))
    tokenizer = hosts.on_first(lambda: _train_tokenizer(list(text), scratch.vocab_size, specials))
  architecture, chat = model.describe(tokenizer)
  decoders = place(model, mesh, architecture, jax.devices(), jax.process_index())
  return Policy(with_kernels(decoders, model.attention), chat, model, seed, tokenizer)


def with_kernels(decoders: Decoders, name: str) -> Decoders:
  """This gives each decoder its kernel for the setting `name`. Every host must call it."""

  def chosen(choose: Callable[[Decoder, str], str], decoder: Decoder) -> Decoder:
    kernels = set(hosts.each(lambda: choose(decoder, name)))
    return dataclasses.replace(decoder, attention=kernels.pop() if len(kernels) == 1 else "xla")

  return Decoders(*map(chosen, (choose_kernel, choose_paged_kernel), decoders))


def _train_tokenizer(text: list[str], vocab_size: int, specials: tuple[str, ...]) -> bytes:
  try:
    return train_sentencepiece(text, vocab_size, specials)
  except (RuntimeError, ValueError) as error:
    raise InputError(
      f"Cannot train a tokenizer on the tasks' text. If it has many different characters, raise "
      f"model.vocab_size={vocab_size}. SentencePiece says: {error}"
    ) from error
