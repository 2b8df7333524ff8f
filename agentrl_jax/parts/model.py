"""This module declares the policy's model."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Part, nested, when
from agentrl_jax.core.settings import (
  FLAG,
  OPTIONS,
  POSITIVE,
  TEXT,
  Rule,
  Setting,
  integer,
  one_of,
  setting,
)
from agentrl_jax.text import native_calls
from agentrl_jax.text.chat import ChatFormat, scratch_chat
from agentrl_jax.text.image_formats import FixedSize

_VOCAB_MULTIPLE = 64  # Spare rows let the embedding split evenly over devices.
_ACTIVE_EXPERTS = 4  # Each of T2MIR's two mixtures picks two.
_EXPERTS = Rule(int, "0, or an integer of 3 or more", lambda value: value == 0 or value >= 3)
_TOKEN_EXPERTS = Setting(6, integer(3), "The experts of the first of those mixtures.").when(
  "model.task_experts", lambda values: values["model.task_experts"]
)
_PATCH_SIZE = Setting(
  8, integer(1), "The pixels along a side of a patch, which is one token."
).when("model.image_size", lambda values: values["model.image_size"])
_TRAIN_TOWER = Setting(
  False, FLAG, "A pretrained vision encoder and its connector are trained, in full even with LoRA."
).when("a pretrained model.source", lambda values: values["model.source"] != "scratch")
SOURCE = Setting(
  "scratch",
  TEXT,
  "`scratch`, a Hugging Face name or folder, `RUN`, `RUN@STEP` or `RUN@best`.",
  "model.source",
)
IMAGE_SIZE = Setting(
  0,
  integer(0, 4096),
  "The [size of images](images.md#policies-that-see), in pixels along a side. 0 is a pretrained "
  "model's own, and gives a policy from scratch no vision encoder.",
  "model.image_size",
)


@functools.cache
def sees(source: str, image_size: int) -> bool:
  """This says whether a policy has a vision encoder. It reads a pretrained one's config.json."""
  if source == "scratch" or image_size:
    return bool(image_size)
  from agentrl_jax.models.huggingface import reading

  return reading.shape_of(source).tower is not None


class Scratch(Part):
  """These settings give the size of a policy that is trained from scratch."""

  section = "model"
  layers: int = setting(3, integer(1), "Transformer layers.")
  width: int = setting(64, integer(2), "The size of the residual stream.")
  heads: int = setting(4, integer(1), "Query heads.")
  kv_heads: int = setting(2, integer(1), "Key-value heads.")
  mlp_width: int = setting(128, integer(1), "The hidden size of the gated MLP.")
  vocab_size: int = setting(1024, integer(400), "The most pieces that the tokenizer learns.")
  sink_kv: bool = setting(
    False,
    FLAG,
    "Each key-value head has a learned key and value that all queries see (ReLIC).",
    strict=True,
  )
  task_experts: int = setting(
    0,
    _EXPERTS,
    "Above 0, the last MLP is T2MIR's two mixtures, and the second has so many experts.",
    strict=True,
  )
  token_experts: int = _TOKEN_EXPERTS.field()
  patch_size: int = _PATCH_SIZE.field()

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.width % (2 * self.heads):
      yield f"model.width={self.width} must be a multiple of twice model.heads={self.heads}."
    if self.heads % self.kv_heads:
      yield f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}."
    if self.sink_kv and parts.model.attention not in ("auto", "xla"):
      yield f"model.attention={parts.model.attention} has no model.sink_kv. Use auto or xla."
    if self.task_experts and self.mlp_width % _ACTIVE_EXPERTS:
      yield f"With model.task_experts, make model.mlp_width a multiple of {_ACTIVE_EXPERTS}."
    if (size := parts.model.image_size) % self.patch_size:
      yield f"model.patch_size={self.patch_size} must divide model.image_size={size}."
    if parts.model.lora:
      yield "lora.rank adapts a pretrained model. Set model.source, or leave lora.rank at 0."
    if parts.model.template_variables:
      yield "model.template_variables are for a pretrained model. Set model.source."
    if parts.model.long_rope:
      yield "model.long_rope is for a pretrained model. Set model.source."

  def architecture(self, token_count: int, image_size: int = 0) -> Any:
    """This returns the `Architecture` for a tokenizer with so many pieces."""
    from agentrl_jax.models.architecture import Architecture
    from agentrl_jax.models.vision.tower import Tower

    sizes: Any = vars(self) | {"vocab_size": token_count + -token_count % _VOCAB_MULTIPLE}
    token_experts, patch = sizes.pop("token_experts"), sizes.pop("patch_size")
    if image_size:
      images = FixedSize(image_size, patch)
      sizes["tower"] = Tower("patches", images, patch, side=image_size // patch)
    if self.task_experts:  # A token's experts have as many hidden units as the MLP would.
      sizes |= {"sparse_layers": (self.layers - 1,), "experts": token_experts + self.task_experts}
      sizes |= {"active_experts": _ACTIVE_EXPERTS, "normalized_gates": True}
      sizes |= {"expert_width": self.mlp_width // _ACTIVE_EXPERTS}
    return Architecture(**sizes, token_count=token_count, head_dim=self.width // self.heads)


class Lora(Part):
  """LoRA trains a low-rank adapter on each matrix of the layers, and freezes the matrices."""

  section = "lora"
  rank: int = setting(0, integer(0), "The rank of each matrix's adapter. 0 is off.", switch=True)
  alpha: float = setting(32.0, POSITIVE, "An adapter's output is scaled by alpha / rank.")


class Model(Part):
  """These settings say which model the policy starts from, and how it is computed."""

  section = "model"
  source: str = SOURCE.field()
  checkpoint: str = setting(
    "", TEXT, "The `RUN@STEP` that the weights start from. A run in `model.source` sets this."
  )
  dtype: str = setting(
    "float32", one_of("float32", "bfloat16"), "The type of matrix products. Weights stay float32."
  )
  quantization: str = setting(
    "none", one_of("none", "int8", "int4"), "The format of the base weights that LoRA freezes."
  )
  template_variables: Mapping[str, Any] = setting(
    {}, OPTIONS, "Variables for a pretrained model's chat template, such as `enable_thinking`."
  )
  long_rope: bool = setting(
    False, FLAG, "A LongRoPE model, such as Phi-4-mini, uses its factors for long contexts."
  )
  image_size: int = IMAGE_SIZE.field()
  train_tower: bool = _TRAIN_TOWER.field()
  attention: str = setting(
    "auto",
    one_of("auto", "xla", "pallas", "cudnn"),
    "The attention kernel. `auto` takes the first that works on the device.",
    resumable=True,
  )
  scratch: Scratch | None = when(
    lambda values: values["model.source"] == "scratch", "model.source=scratch", Scratch
  ).field()
  lora: Lora | None = nested(Lora)
  remat: str = setting(
    "elementwise",
    one_of("elementwise", "products", "everything"),
    "What the backward pass recomputes, to save memory.",
    "learner.remat",
    resumable=True,
  )

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.quantization != "none" and not self.lora:
      yield (
        f"model.quantization={self.quantization} is for frozen weights. Set lora.rank, such as 16, "
        "or model.quantization=none."
      )

  def describe(self, tokenizer: bytes | None) -> tuple[Any, ChatFormat]:
    """This returns the `Architecture` and the chat format, without loading any weights.

    A policy from scratch needs its SentencePiece model as `tokenizer`.
    """
    from agentrl_jax.models.huggingface import reading

    if not self.scratch:
      variables = dict(self.template_variables)
      architecture, chat = reading.describe(self.source, variables, self.image_size)
      if self.train_tower and not architecture.tower:
        raise InputError(f"model.train_tower is set, but {self.source} reads only text. Unset it.")
      if self.long_rope and not architecture.long_rotary:
        raise InputError(f"model.long_rope is set, but {self.source} has no LongRoPE. Unset it.")
      return architecture.for_context(math.inf if self.long_rope else 0), chat
    if tokenizer is None:
      raise InputError(
        "The run has no tokenizer.model. Put back a copy, or launch it to train one."
      )
    size = self.image_size
    chat = scratch_chat(tokenizer, FixedSize(size, self.scratch.patch_size) if size else None)
    return self.scratch.architecture(len(chat.tokenizer.pieces), size), chat

  def call_syntax(self, name: str) -> str:
    """This resolves a value of `env.syntax`, and refuses one that the template cannot render."""
    if name in native_calls.TEMPLATE_FREE:
      return name
    return native_calls.resolve_syntax(name, None if self.scratch else self.describe(None)[1])

  def decoder(self, architecture: Any, mesh: Any) -> Any:
    """This returns the `Decoder` that computes an `Architecture` on a mesh of devices."""
    from agentrl_jax.models.decoder import Decoder

    rank, scale = (self.lora.rank, self.lora.alpha / self.lora.rank) if self.lora else (0, 1.0)
    frozen = self.quantization, self.train_tower
    return Decoder(architecture, self.dtype, mesh, "xla", self.remat, rank, scale, *frozen)

  def frozen_params(self, decoder: Any) -> dict[str, Any]:
    """This loads LoRA's base and any frozen tower, which checkpoints leave out."""
    from agentrl_jax.models import lora
    from agentrl_jax.models.huggingface import reading
    from agentrl_jax.models.vision.tower import TOWER

    if not self.lora and (decoder.trains_tower or not decoder.architecture.tower):
      return {}
    # A saved run opens on the weights that it was trained on, whatever else their file holds.
    params = reading.load_params(self.source, decoder, check=False, only=TOWER * (not self.lora))
    return lora.split(decoder, params)[1]
