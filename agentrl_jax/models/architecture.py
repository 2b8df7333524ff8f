"""This module describes the sizes and options of a decoder-only transformer."""

import dataclasses
from typing import Self

from agentrl_jax.models.rotary import Rotary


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

  def for_context(self, tokens: float) -> Self:
    """This returns the architecture with LongRoPE's long factors, if so many tokens need them."""
    if self.long_rotary is None or tokens <= self.short_context:
      return self
    return dataclasses.replace(self, rotary=self.long_rotary, short_context=0, long_rotary=None)
