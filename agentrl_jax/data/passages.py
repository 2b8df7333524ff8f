"""A corpus to search."""

from typing import NamedTuple

from agentrl_jax.data.fields import Fields
from agentrl_jax.data.rows import read_rows

_FIELDS = Fields(
  {"text": ("contents", "text", "passage", "content", "body", "document")},
  needed=[["text"]],
)


class Passage(NamedTuple):
  title: str
  text: str

  @classmethod
  def of(cls, contents: str) -> "Passage":
    """Search-R1's layout: the first line is the title."""
    title, found, text = contents.strip().partition("\n")
    return cls(title, text) if found else cls("", title)


def read_passages(source: str) -> list[Passage]:
  return [
    Passage.of(str(row["contents"]))
    if "contents" in row and "title" not in row
    else Passage(str(row.get("title", "")).strip(), str(_FIELDS.get("text", row)).strip())
    for _, row in read_rows(source, _FIELDS)
  ]
