"""This module is the encoder of a policy from scratch: an MLP on each patch, plus its position."""

import jax

from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.vision.operations import Shapes, linear, linear_shapes, rms_norm
from agentrl_jax.models.vision.tower import Tower

NAMES: dict[str, str] = {}  # No Hugging Face model has these weights.
# With these scales for a patch's pixels, its mean colour and its tile's mean, policies learned to
# find a colour soonest.
_DETAIL, _COLOUR, _SHARED = 0.3, 2.0, 0.25
_EPSILON = 1e-3  # It is large, since all the patches of a plain image equal their mean.


def shapes(tower: Tower, width: int) -> Shapes:
  """This returns the shapes of the weights, for a decoder of this width."""
  places = dict.fromkeys(("row", "column"), (tower.side, width))
  matrices = linear_shapes("patch", width, 3 * tower.patch**2) | {"colour": (width, 3)}
  matrices |= {"output": (width, width)}
  return matrices | places | {"final_norm": (width,)}


def encode(
  decoder: Decoder, tower: Tower, weights: Params, pixels: jax.Array, places: jax.Array
) -> jax.Array:
  """This turns whole tiles' patches [P, 3, patch, patch] into features [P, width].

  A patch's difference from its tile's mean is normalised apart from that mean. Otherwise the first
  updates make all patches alike, since they are only noise to a policy that is learning to write.
  """
  detail = linear(decoder, weights, "patch", _DETAIL * pixels.reshape(len(pixels), -1))
  x = jax.nn.gelu(detail + linear(decoder, weights, "colour", _COLOUR * pixels.mean((2, 3))))
  x = linear(decoder, weights, "output", x).reshape(-1, tower.side**2, len(weights["output"]))
  mean, scale = x.mean(1, keepdims=True), weights["final_norm"] * x.shape[-1] ** -0.5
  x = rms_norm(x - mean, scale, _EPSILON) + rms_norm(mean, scale * _SHARED, _EPSILON)
  positions = (weights["row"][:, None] + weights["column"]).reshape(tower.side**2, -1)
  return (x + positions - positions.mean(0)).reshape(len(pixels), -1)
