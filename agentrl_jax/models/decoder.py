"""A model without its weights: its shape, and how and where it is computed."""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from agentrl_jax.models.architecture import Architecture

Params = dict[str, Any]  # Those under "layers" are stacked on a leading axis.


@dataclasses.dataclass(frozen=True)
class Decoder:
  """It is hashable, so jitted functions take it as a static argument.

  Matrix products in the layers run in `dtype`. The residual stream, norms, rotary angles,
  softmaxes and heads stay in float32, at the device's default precision.
  """

  architecture: Architecture
  dtype: str
  mesh: Mesh
  attention: str = "xla"  # The kernel for packed trees.
  remat: str = "elementwise"  # What the backward pass computes again.
  lora_rank: int = 0  # 0 trains every weight.
  lora_scale: float = 1.0  # alpha / rank
