"""This module describes the sizes and options of a decoder-only transformer."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple, Self

from agentrl_jax.models.rotary import Rotary
from agentrl_jax.models.vision.tower import Tower


class LayerKind(NamedTuple):
  """A layer's kind says which weights it has."""

  delta: bool = False  # A gated delta net takes the place of attention.
  sparse: bool = False  # A mixture of experts takes the place of the MLP.

  def has(self, weight: str) -> bool:
    """This says whether such a layer has a weight, which other layers may lack, or its adapters."""
    match weight.partition("_")[0]:
      case "query" | "key" | "value" | "output" | "sink":
        return not self.delta
      case "delta":
        return self.delta
      case "gate" | "up" | "down":
        return not self.sparse
      case "router" | "expert":
        return self.sparse
    return True


class DeltaSizes(NamedTuple):
  """These are the sizes of a gated delta net. Several value heads may share a key head."""

  key_heads: int = 0
  value_heads: int = 0
  key_dim: int = 0
  value_dim: int = 0
  taps: int = 0  # The width of the causal convolution.

  @property
  def projections(self) -> dict[str, tuple[int, int]]:
    """These are the heads, and each one's size, of what the convolution is applied to."""
    key = self.key_heads, self.key_dim
    return {"query": key, "key": key, "value": (self.value_heads, self.value_dim)}


@dataclasses.dataclass(frozen=True)
class Architecture:
  """An architecture gives a transformer's sizes and the ways in which it differs from Llama."""

  vocab_size: int  # Rows of the embedding.
  token_count: int  # Ids that the tokenizer knows. Any rows past these are never predicted.
  layers: int
  width: int
  heads: int
  kv_heads: int
  head_dim: int
  mlp_width: int
  rotary: Rotary = dataclasses.field(default_factory=Rotary)
  norm_eps: float = 1e-5
  tied_embeddings: bool = True
  # The defaults of the remaining fields are Llama's.
  query_key_value_bias: bool = False
  query_key_norms: bool = False
  norms_span_heads: bool = False  # The queries' and keys' norms cover all heads at once.
  input_norms: bool = True  # Normalizes the inputs of attention and the MLP.
  output_norms: bool = False  # Normalizes the outputs of attention and the MLP before the residual.
  norm_offset: float = 0.0  # Added to each norm's weight.
  scaled_embedding: bool = False  # Multiplies the embeddings by sqrt(width).
  activation: str = "silu"  # Or "gelu", in its tanh form.
  score_size: float | None = None  # Attention logits are divided by sqrt(score_size or head_dim).
  window: int = 0  # The sliding window of a local layer, counting the token's own position.
  local_layers: tuple[int, ...] = ()  # They have the window and `local_rotary`, if those are set.
  local_rotary: Rotary | None = None  # Set if the local layers have their own RoPE settings.
  # Under LongRoPE, `rotary` is meant for up to `short_context` tokens, and `long_rotary` for more.
  short_context: int = 0
  long_rotary: Rotary | None = None
  fused_tensors: bool = False  # A checkpoint stacks query, key and value, and also gate and up.
  gated_attention: bool = False  # Each query comes with a sigmoid gate for its head's output.
  sink_kv: bool = False  # Each key-value head has a learned key and value that all queries see.
  delta_layers: tuple[int, ...] = ()
  delta: DeltaSizes = dataclasses.field(default_factory=DeltaSizes)
  sparse_layers: tuple[int, ...] = ()
  experts: int = 0
  active_experts: int = 0  # Each token is given to this many.
  expert_width: int = 0  # The hidden size of one expert.
  normalized_gates: bool = False  # The weights of a token's experts are rescaled to sum to 1.
  # The last so many experts form a second mixture (T2MIR). Each of the two picks half of the active
  # experts, and writes half of the output.
  task_experts: int = 0
  tower: Tower | None = None  # A model that sees has this vision encoder.

  @functools.cached_property
  def kinds(self) -> tuple[LayerKind, ...]:
    """These are the kinds of the layers, in order."""
    layers = range(self.layers)
    return tuple(LayerKind(n in self.delta_layers, n in self.sparse_layers) for n in layers)

  def layers_with(self, weight: str) -> list[int]:
    """This lists the layers that have a weight. Its stack has an entry for each of them."""
    return [layer for layer, kind in enumerate(self.kinds) if kind.has(weight)]

  def stack_indices(self, weights: Iterable[str], layer: int) -> dict[str, int]:
    """This returns those of the weights that a layer has, each with its index in their stack."""
    own = filter(self.kinds[layer].has, weights)
    return {name: sum(kind.has(name) for kind in self.kinds[:layer]) for name in own}

  @property
  def tensor_sizes(self) -> dict[str, int]:
    """These are the sizes that tensor parallelism splits, by the words for them in a message."""
    sizes = {"key-value heads": self.kv_heads, "MLP width": self.mlp_width}
    sizes |= {"experts' width": self.expert_width, "delta net's key heads": self.delta.key_heads}
    return {name: size for name, size in sizes.items() if size}

  @property
  def mixtures(self) -> list[slice]:
    """These are the experts of each mixture in a sparse layer."""
    split = self.experts - self.task_experts
    return [slice(0, split), *[slice(split, self.experts)] * bool(self.task_experts)]

  @property
  def expert_dtype(self) -> str:
    """This is the type in which a `Segment` records the numbers of experts."""
    return "uint8" if self.experts <= 256 else "<u2"

  def for_context(self, tokens: float) -> Self:
    """This returns the architecture with LongRoPE's long factors, if so many tokens need them."""
    if self.long_rotary is None or tokens <= self.short_context:
      return self
    return dataclasses.replace(self, rotary=self.long_rotary, short_context=0, long_rotary=None)
