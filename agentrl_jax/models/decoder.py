"""This module defines `Decoder`, the description of a model without its weights."""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from agentrl_jax.models.architecture import Architecture

Params = dict[str, Any]  # The weights under "layers" are stacked on a leading axis.


@dataclasses.dataclass(frozen=True)
class Decoder:
  """A decoder holds a model's architecture and says how and where the model is computed.

  It has no weights and is hashable, so jitted functions take it as a static argument.

  Matrix products in the layers run in `dtype`. The residual stream, norms, rotary angles, softmaxes
  and heads stay in float32, at the device's default precision.
  """

  architecture: Architecture
  dtype: str
  mesh: Mesh
  attention: str = "xla"  # The kernel for packed trees, or in a sampler for the KV cache.
  remat: str = "elementwise"  # What the backward pass recomputes: a key of `transformer.KEPT`.
  lora_rank: int = 0  # 0 trains every weight.
  lora_scale: float = 1.0  # alpha / rank
  quantization: str = "none"  # The format of the frozen matrices: see `models.quantization`.
  train_tower: bool = False  # A pretrained vision encoder is trained too, with its connector.

  @property
  def trains_tower(self) -> bool:
    """This says whether the model has a vision encoder that is not frozen."""
    tower = self.architecture.tower
    return tower is not None and (self.train_tower or not tower.is_pretrained)
