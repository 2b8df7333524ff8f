"""This module gives the paged engine's sequences their images."""

from collections.abc import Mapping, Sequence

import numpy as np

from agentrl_jax.core.images import Media, Tile
from agentrl_jax.core.records import Segment
from agentrl_jax.models.decoder import Decoder
from agentrl_jax.models.vision import encoders
from agentrl_jax.models.vision.inputs import ImageInputs, spatial_positions

Chunk = tuple[Sequence[Media], int, int]  # These are a sequence's media, and a span of its tokens.


def appended(
  tokens: Sequence[int], media: Sequence[Media], segments: Sequence[Segment]
) -> tuple[list[int], list[Media]]:
  """This returns a sequence's tokens and media after further segments.

  The cache finds pages by their tokens, so a tile's placeholders get a negative id from its hash.
  """
  tokens, media = list(tokens), list(media)
  for segment in segments:
    first = len(tokens)
    tokens += segment.tokens
    for tile, start, length in segment.media:
      media.append(Media(tile, start := first + start, length))
      tokens[start : start + length] = [~int(f"{tile.number:x}{tile.image.sha256}", 16)] * length
  return tokens, media


def image_inputs(
  decoder: Decoder,
  features: Mapping[Tile, np.ndarray],
  chunks: Sequence[Chunk],
  shape: Sequence[int],
) -> ImageInputs:
  """This lays out the inputs of a prefill's batch [B, T], whose first rows hold these chunks."""
  a, index = decoder.architecture, np.full(shape, -1, np.int32)
  filled = np.zeros((*shape, a.width), np.float32)
  positions = np.zeros((*shape, 3), np.int32) if a.rotary.sections else None
  for row, (media, start, end) in enumerate(chunks):
    for tile, first, length in overlapping(media, start, end):
      low, high = max(first, start), min(first + length, end)
      index[row, low - start : high - start] = 0
      filled[row, low - start : high - start] = features[tile][low - first : high - first]
    if positions is not None:
      count = max(end, *(each.start + each.length for each in media)) if media else end
      depths, ends = np.arange(count), np.full(count, count)
      whole = spatial_positions(encoders.tower_of(decoder), depths, ends, media)
      positions[row, : end - start] = whole[start:end]
  return ImageInputs(index, filled, None, positions)


def overlapping(media: Sequence[Media], start: int, end: int) -> list[Media]:
  """This returns those of a sequence's media that have a token in a span."""
  return [each for each in media if each.start < end and start < each.start + each.length]
