"""The policy that a run starts from: a new one, or a pretrained one."""

import dataclasses
from collections.abc import Callable, Iterable

import jax
from ml_collections import ConfigDict

from agentrl_jax.errors import InputError
from agentrl_jax.models import huggingface, sharding
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.transformer import Decoder, Params, init_params
from agentrl_jax.seeding import seed_at
from agentrl_jax.text.chat import SCRATCH_SPECIALS, ChatFormat, scratch_chat
from agentrl_jax.text.tokenizer import train_sentencepiece

_VOCAB_MULTIPLE = 64  # Spare rows let the embedding split evenly over devices.


@dataclasses.dataclass(frozen=True)
class Policy:
  decoder: Decoder
  chat: ChatFormat
  initial_params: Callable[[], Params]  # Not called when a run resumes.
  sentencepiece_model: bytes | None = None  # From scratch only.


def choose_policy(config: ConfigDict, saved_tokenizer: bytes | None, text: Iterable[str]) -> Policy:
  """`text` is only read if a tokenizer has to be trained."""
  model, mesh = config.model, sharding.make_mesh(**config.mesh)
  if model.source != "scratch":
    architecture, chat = huggingface.describe(model.source)
    sharding.check_divides(mesh, architecture)
    decoder = Decoder(architecture, model.dtype, mesh)
    return Policy(decoder, chat, lambda: huggingface.load_params(model.source, decoder))

  tokenizer = saved_tokenizer or _train_tokenizer(list(text), model.vocab_size)
  chat = scratch_chat(tokenizer)
  token_count = len(chat.tokenizer.pieces)
  architecture = Architecture(
    vocab_size=token_count + -token_count % _VOCAB_MULTIPLE,
    token_count=token_count,
    layers=model.layers,
    width=model.width,
    heads=model.heads,
    kv_heads=model.kv_heads,
    head_dim=model.width // model.heads,
    mlp_width=model.mlp_width,
  )
  sharding.check_divides(mesh, architecture)
  decoder, seed = Decoder(architecture, model.dtype, mesh), seed_at(config.seed, "weights") >> 33
  return Policy(decoder, chat, lambda: init_params(decoder, jax.random.key(seed)), tokenizer)


def _train_tokenizer(text: list[str], vocab_size: int) -> bytes:
  try:
    return train_sentencepiece(text, vocab_size, SCRATCH_SPECIALS)
  except (RuntimeError, ValueError) as error:
    raise InputError(
      f"Cannot train a tokenizer on the tasks' text. If it has many different characters, raise "
      f"model.vocab_size={vocab_size}. SentencePiece says: {error}"
    ) from error
