"""This module turns an episode into text that a checkpoint can hold, and back."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from agentrl_jax.core.images import Image, Media, Tile, bytes_of_data_url, data_url
from agentrl_jax.core.records import (
  CallStatus,
  Episode,
  Feedback,
  Message,
  Origin,
  Segment,
  Source,
  StopReason,
  Task,
  ToolCall,
  Turn,
)
from agentrl_jax.core.step import to_json

IMAGES = "_images"  # `Step.memory` holds each image of the stored episodes here, once, by its hash.
ImageSource = Callable[[str], Image]  # It returns the image with a hash.


def hashes_of(shown: Message | Feedback | ToolCall) -> dict[str, list[str]]:
  """This returns a record's images as stored, which is nothing at all if it has none."""
  return {"images": [image.sha256 for image in shown.images]} if shown.images else {}


def with_pixels(fields: Mapping[str, Any], image_of: ImageSource) -> Any:
  """This reverses `hashes_of` among a record's stored fields."""
  return {**fields, "images": list(map(image_of, fields.get("images", ())))}


def message_to_json(message: Message) -> dict[str, Any]:
  """This returns a message's role and content, and those of its other fields that are not empty."""
  fields = {key: x for key, x in vars(message).items() if x or key in ("role", "content")}
  return fields | hashes_of(message)


def message_from_json(saved: Any, image_of: ImageSource) -> Message:
  """This rebuilds a message that was stored as an object, or as a list of its fields."""
  message = Message(**with_pixels(saved, image_of)) if isinstance(saved, dict) else Message(*saved)
  return dataclasses.replace(
    message, tool_calls=tuple(message.tool_calls), tools=tuple(message.tools)
  )


def episode_to_json(episode: Episode, memory: dict[str, Any] | None = None) -> str:
  """This serializes an episode as JSON, without its task or anything that a PRM added.

  The text has only the hashes of images, and a step's `memory` gets their pixels.
  """
  for image in [*episode.images, *(image for call in episode.calls for image in call.images)]:
    if memory is not None and image.sha256 not in memory.setdefault(IMAGES, {}):
      memory[IMAGES][image.sha256] = data_url(image)
  segments = list(dict.fromkeys(s for turn in episode.turns for s in turn.action.path()))
  indices = {segment: index for index, segment in enumerate(segments)}

  def feedback_json(feedback: Feedback) -> dict[str, Any]:
    context = feedback.context and list(map(message_to_json, feedback.context))
    nested = {"reward": dict(feedback.reward_parts), "calls": list(map(_fields, feedback.calls))}
    return _fields(feedback) | nested | {"context": context}

  def segment_json(segment: Segment) -> list[Any]:
    media = [(tile.image.sha256, tile.number, *span) for tile, *span in segment.media]
    return [segment.tokens, segment.origin, segment.parent and indices[segment.parent], *media]

  def prompt_json(message: Message) -> Any:
    return list(fields.values()) if len(fields := message_to_json(message)) == 2 else fields

  return to_json(
    {
      "prompt": list(map(prompt_json, episode.prompt)),
      "segments": list(map(segment_json, segments)),
      "turns": [[indices[t.action], t.text, feedback_json(t.feedback)] for t in episode.turns],
      "stop": episode.stop,
      **({"masked": masked} if any(masked := [turn.masked for turn in episode.turns]) else {}),
      "final_rewards": dict(episode.final_rewards),
      **({"agent": episode.agent, "player": episode.player} if episode.agent else {}),
    }
  )


def _fields(record: Feedback | ToolCall) -> dict[str, Any]:
  names = (field.name for field in dataclasses.fields(record) if field.name != "images")
  return {name: getattr(record, name) for name in names} | hashes_of(record)


def forget_unused_images(memory: dict[str, Any]) -> None:
  """This drops from a step's memory the images that none of its stored episodes shows any more."""
  if kept := memory.pop(IMAGES, None):
    used = set(re.findall("[0-9a-f]{64}", to_json(memory)))
    memory[IMAGES] = {name: url for name, url in kept.items() if name in used}


@functools.lru_cache(256)
def _decoded(url: str) -> Image:
  return Image.decode(bytes_of_data_url(url))


def episode_from_json(text: str, task: Task, memory: Mapping[str, Any] = {}) -> Episode:
  """This rebuilds an episode from the text that `episode_to_json` made, and marks it as replayed.

  It has no sampling log-probabilities, so no importance weight corrects for its age.
  """

  def image_of(name: str) -> Image:
    return _decoded(memory[IMAGES][name])

  def messages(stored: list[Any]) -> tuple[Message, ...]:
    return tuple(message_from_json(each, image_of) for each in stored)

  saved, segments = json.loads(text), list[Segment]()
  for tokens, origin, index, *tiles in saved["segments"]:
    parent = None if index is None else segments[index]
    media = tuple(Media(Tile(image_of(name), number), *span) for name, number, *span in tiles)
    segments.append(Segment(tuple(tokens), Origin(origin), parent, media=media))

  def call_of(fields: dict[str, Any]) -> ToolCall:
    return ToolCall(**with_pixels(fields, image_of) | {"status": CallStatus(fields["status"])})

  def feedback_of(fields: dict[str, Any]) -> Feedback:
    nested = {"calls": tuple(map(call_of, fields["calls"]))}
    context = fields["context"] and messages(fields["context"])
    return Feedback(**with_pixels(fields, image_of) | nested | {"context": context})

  masks = saved.get("masked") or [()] * len(saved["turns"])
  turns = (
    Turn(segments[at], text, feedback_of(fields), masked=tuple(masked))
    for (at, text, fields), masked in zip(saved["turns"], masks, strict=True)
  )
  prompt, stop = messages(saved["prompt"]), StopReason(saved["stop"])
  rewards, seat = saved["final_rewards"], {x: saved[x] for x in ("agent", "player") if x in saved}
  return Episode(task, prompt, tuple(turns), stop, rewards, source=Source.REPLAY, **seat)
