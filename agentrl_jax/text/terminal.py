"""This module formats the lines of an episode for a terminal."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agentrl_jax.core.images import IMAGE_MARK, Image, with_marks

_IMAGE_COLUMNS = 64


def printable(text: str) -> str:
  """This escapes control characters, so that no model or tool can corrupt a terminal or page."""
  return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda c: ascii(c[0])[1:-1], text)


def format_message(speaker: str, text: str) -> str:
  """This formats one message of a transcript, with the speaker's name in the left margin."""
  text = printable(text)
  body = text.strip("\n").rstrip() if "\n" in text.strip() else text.strip()
  return f"{speaker:>8} | " + body.replace("\n", f"\n{'':>8} | ")


def outcome_word(success: bool, stop: str, sides: Sequence[bool] = ()) -> str:
  """This names an episode's outcome. In a match, `sides` says which agents succeeded."""
  if success:
    return "success"
  return "nobody succeeded" if sides and not any(sides) and stop == "done" else "failure"


def outcome_line(success: bool, reward: float, stop: str, sides: Sequence[bool] = ()) -> str:
  """This formats a transcript's last line, with the episode's success, reward and stop reason."""
  outcome = outcome_word(success, stop, sides)
  return format_message("result", f"{outcome}, reward {reward:g}, stop: {stop}")


def with_image_words(text: str, fields: Mapping[str, Any]) -> str:
  """This writes [image] in a text, for each of the "images" in a message's or a turn's fields."""
  count = len(fields.get("images", ()))
  return with_marks(text, count).replace(IMAGE_MARK, " [image] ").strip(" ") if count else text


def format_image(image: Image) -> str:
  """This draws an image for a terminal with true colour, with two pixels in each character."""
  (small := image.to_pillow()).thumbnail((_IMAGE_COLUMNS, _IMAGE_COLUMNS))
  rows = np.asarray(small).tolist()
  cell = "\x1b[38;2;{};{};{}m\x1b[48;2;{};{};{}m\u2580"
  pairs = (
    zip(rows[n], rows[min(n + 1, len(rows) - 1)], strict=True) for n in range(0, len(rows), 2)
  )
  lines = ("".join(cell.format(*above, *below) for above, below in each) for each in pairs)
  return "\n".join(f"{'':>8} | {line}\x1b[0m" for line in lines)


def message_text(fields: Mapping[str, Any]) -> str:
  """This returns a message's content, followed by any calls and the names of any tools."""
  content = with_image_words(fields["content"], fields)
  calls = [f"{call['name']}({call.get('arguments', {})})" for call in fields.get("tool_calls", ())]
  names = ", ".join(tool.get("function", tool)["name"] for tool in fields.get("tools", ()))
  return "\n".join(filter(None, [content, *calls, names and f"tools: {names}"]))
