"""This module takes the images out of a file's row, and leaves a mark in the text for each."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import IMAGE_MARK, ImageFile, bytes_of_data_url
from agentrl_jax.core.paths import path_of
from agentrl_jax.data.fields import Row, column_name
from agentrl_jax.data.messages import warn_once
from agentrl_jax.data.rows import BinaryText
from agentrl_jax.data.tables import structured

Sees = Callable[[], bool]  # It says whether the policy sees. Only a row with images asks.
COLUMNS = ("images", "image", "image_path", "image_paths", "image_url", "img", "file_name")
_IMAGE_PATH = re.compile(r"(?is)data:image/.*|[^\n?]{1,200}\.(png|jpe?g|webp|gif|bmp|tiff?)")
_TAG = "<image>"  # LLaVA's, LLaMA-Factory's and verl's files mark an image's place with this.
_PARTS = ("image", "image_url", "input_image")
_TEXTS = ["messages", "conversations", "conversation", "question", "problem", "prompt", "query"]
_TEXTS += ["instruction", "completion", "chosen", "rejected"]


class ImageReader(NamedTuple):
  """An image reader acts if the policy `sees`, or if `data.columns` names the image column."""

  columns: Mapping[str, str]
  sees: Sees

  def split(self, place: str, row: Row) -> tuple[Row, tuple[ImageFile, ...]]:
    """This returns a row without its images, and those in the order of their marks.

    A column's images fill the parts and tags that have none, or else come before the question.
    """
    named, names = self.columns.get("image"), {column_name(name): name for name in row}
    columns = [names[x] for x in ([column_name(named)] if named else COLUMNS) if x in names]
    texts = [names[x] for x in (*_TEXTS, column_name(self.columns.get("question"))) if x in names]
    texts = [name for name in dict.fromkeys(texts) if "image" in str(row[name])]
    chats = [name for name in texts if _has_parts(row[name])]
    has_tag = any(_TAG in str(row[name]) for name in texts)
    if not (columns or chats or has_tag) or not (named or self.sees()):
      _warn_of_unread(place, row)
      return row, ()
    row, inline, rejected = dict(row), list[Any](), list[Any]()
    cells = next(filter(None, [_listed(row.pop(column)) for column in columns]), [])
    for name in chats:  # A pair's two conversations each have the same images.
      row[name] = _marked(
        structured(row[name]), rejected if name == names.get("rejected") else inline
      )
    if rejected and rejected != inline[-len(rejected) :]:
      raise InputError(f"{place}: chosen and rejected have different images. Give both the same.")
    if any(inline) and cells:
      raise InputError(f"{place}: it has images both in a column and in its messages. Keep one.")
    sources = inline if any(inline) else cells
    if (inline or has_tag) and not (sources and all(sources)):
      raise InputError(
        f"{place}: its text has a place for an image that it lacks. Give the images in a column "
        "called images, or name yours with data.columns.image."
      )
    row = row if inline else {name: _with_marks(cell) for name, cell in row.items()}
    return row, tuple(_file(place, source) for source in sources)


def check_marks(place: str, texts: Iterable[str], files: Sequence[ImageFile]) -> None:
  """This refuses a row whose texts mark the places of some of its images, but not of all."""
  if files and (count := sum(text.count(IMAGE_MARK) for text in texts)) not in (0, len(files)):
    raise InputError(
      f"{place}: it has {count} place(s) for {len(files)} image(s). Write one {_TAG} or image part "
      "for each, or none."
    )


def folder_of(place: str) -> Path:
  """This returns the folder of the file that a row is from."""
  return path_of(re.split(r", (?:line|row) \d", place)[0]).parent


def _warn_of_unread(place: str, row: Row) -> None:
  for name, cell in row.items():
    first = cell[0] if isinstance(cell, list) and cell else cell
    is_text = column_name(name) in (*_TEXTS, "answer", "answers")
    if not is_text and isinstance(first, str) and _IMAGE_PATH.fullmatch(first):
      warn_once(
        place,
        f"the column {name} looks like images, and they are not read. They need a policy that "
        f"sees, as with model.image_size=32 from scratch, and data.columns.image={name}. For "
        f"agentrl data, add --images --column image={name}.",
      )


def _listed(cell: Any) -> list[Any]:
  items = listed if isinstance(listed := structured(cell), list) else [listed]
  return [x for x in items if x not in (None, "") and x == x]  # pandas writes NaN for a blank.


def _is_part(value: Any) -> bool:
  return isinstance(value, dict) and value.get("type") in _PARTS


def _has_parts(cell: Any) -> bool:
  if not isinstance(messages := structured(cell), list):
    return False
  contents = (each.get("content") for each in messages if isinstance(each, dict))
  return any(_is_part(part) for parts in contents if isinstance(parts, list) for part in parts)


def _marked(value: Any, sources: list[Any]) -> Any:
  """This turns each image part into a mark, and appends its source, or None if it has none."""
  if _is_part(value):
    source = next(filter(None, map(value.get, ("image", "image_url", "url", "path"))), None)
    sources.append(source.get("url") or source if isinstance(source, dict) else source)
    return {"type": "text", "text": IMAGE_MARK}
  if isinstance(value, dict):
    return {key: _marked(each, sources) for key, each in value.items()}
  return [_marked(each, sources) for each in value] if isinstance(value, list) else value


def _with_marks(value: Any) -> Any:
  """This turns each tag in a cell's texts into a mark."""
  if isinstance(value, dict):
    return {key: _with_marks(each) for key, each in value.items()}
  if isinstance(value, list):
    return [_with_marks(each) for each in value]
  return value.replace(_TAG, IMAGE_MARK) if isinstance(value, str) and _TAG in value else value


def _file(place: str, source: Any) -> ImageFile:
  """This checks one image: a path from the data file's folder, a data URL, or a file's bytes."""
  try:
    match source:
      case {"bytes": str(content)} if content:  # Hugging Face's `Image` feature
        return ImageFile.checked(getattr(content, "content", None) or content.encode())
      case {"path": str(inner)} | {"image": inner}:
        return _file(place, inner)
      case BinaryText():
        return ImageFile.checked(source.content)
      case str() if source.startswith("data:"):
        return ImageFile.checked(bytes_of_data_url(source))
      case str() if re.match("https?://", source):
        raise ValueError(f"{source:.80} is an address, which is not fetched. Give a file's path")
      case str() if re.fullmatch(r"[\w+/=\s]{256,}", source):
        raise ValueError("the image looks like base64. Put data:image/png;base64, before it")
      case str():
        name = source.strip().removeprefix("file://").replace("\\", "/")
        return ImageFile.checked(path_of(name) if "://" in name else folder_of(place) / name)
  except ValueError as error:
    raise InputError(f"{place}: {error}.") from None
  raise InputError(f"{place}: an image must be a path or a file's bytes, not {source!r:.60}.")
