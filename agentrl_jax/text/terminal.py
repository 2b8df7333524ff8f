"""Lines of an episode, for a terminal."""

import re


def printable(text: str) -> str:
  """Control characters from a model or a tool must not reach a terminal or a page."""
  return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda c: ascii(c[0])[1:-1], text)


def spoken(speaker: str, text: str) -> str:
  text = printable(text)
  body = text.strip("\n").rstrip() if "\n" in text.strip() else text.strip()
  return f"{speaker:>8} | " + body.replace("\n", f"\n{'':>8} | ")


def outcome_line(success: bool, reward: float, stop: str) -> str:
  return spoken("result", f"{'success' if success else 'failure'}, reward {reward:g}, stop: {stop}")
