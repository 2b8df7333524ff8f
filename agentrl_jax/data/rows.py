"""Rows of a JSON Lines file, a JSON array or a TFDS split, each with its place for messages."""

import codecs
import contextlib
import importlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentrl_jax.errors import InputError

MAX_FILE_BYTES = 1 << 31
_TFDS_PREFIX = "tfds:"
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")

Row = dict[str, Any]


def read_rows(source: str) -> Iterator[tuple[str, Row]]:
  """(place, row) pairs. Keys are lower-cased, and null values are left out."""
  rows = _tfds_rows(source) if source.startswith(_TFDS_PREFIX) else _file_rows(source)
  empty = True
  for place, row in rows:
    if not isinstance(row, dict):
      raise InputError(f"{place}: expected a JSON object, found {str(row)[:60]!r}.")
    empty = False
    yield place, {key.strip().lower(): value for key, value in row.items() if value is not None}
  if empty:
    raise InputError(f"{source} has no rows.")


def _file_rows(source: str) -> Iterator[tuple[str, Any]]:
  text = _read_text(source).rstrip()
  position, end = _skip(text, 0), len(text)
  if text.startswith("[", position) and text.endswith("]"):
    position, end = position + 1, end - 1
  decoder = json.JSONDecoder(strict=False)
  line, counted = 1, 0
  while (position := _skip(text, position)) < end:
    line, counted = line + text.count("\n", counted, position), position
    place = f"{source}, line {line}"
    try:
      row, position = decoder.raw_decode(text, position)
    except RecursionError:
      raise InputError(f"{place}: nested too deeply. Flatten the row.") from None
    except ValueError as error:
      raise InputError(f"{place}: invalid JSON ({error}). Write one JSON object a line.") from None
    yield place, row


def _skip(text: str, position: int) -> int:
  gap = _BETWEEN_ROWS.match(text, position)
  return gap.end() if gap else position


def _read_text(source: str) -> str:
  path = Path(source).expanduser()
  try:
    if path.stat().st_size > MAX_FILE_BYTES:
      raise InputError(f"{source} is larger than {MAX_FILE_BYTES >> 30} GiB. Use a part of it.")
    raw = path.read_bytes()
  except OSError as error:
    raise InputError(
      f"Cannot read {source}: {error.strerror}. Give a JSON Lines file or tfds:NAME:SPLIT."
    ) from None
  utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
  try:
    text = raw.decode("utf-16" if utf16 else "utf-8")
  except UnicodeDecodeError as error:
    line = raw.count(b"\n", 0, error.start) + 1
    raise InputError(f"{source}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
  return text.replace("\r\n", "\n").replace("\r", "\n")


def _tfds_rows(source: str) -> Iterator[tuple[str, Any]]:
  name, _, split = source.removeprefix(_TFDS_PREFIX).partition(":")
  if not name or not split:
    raise InputError(f"{source}: write a TFDS source as tfds:NAME:SPLIT, such as tfds:gsm8k:test.")
  import tensorflow_datasets as tfds  # Slow to import.

  # Otherwise TFDS asks Google Cloud Storage for metadata, even about a prepared dataset.
  tfds.core.utils.gcs_utils._is_gcs_disabled = True
  try:
    # TFDS 4.9.10 does not find its older builders, gsm8k among them, until they are imported.
    for collection in ("text", "question_answering"):
      importlib.import_module(f"tensorflow_datasets.{collection}")
    with contextlib.redirect_stdout(sys.stderr):  # It prints its progress.
      examples = tfds.data_source(name, split=split)
  except Exception as error:
    reason = str(error).partition("\n")[0][:300]
    raise InputError(
      f"Cannot load {source} ({reason}). Its first use needs the network; without one, give "
      "JSON Lines files instead."
    ) from error
  for index in range(len(examples)):
    yield f"{source}, row {index + 1}", _plain(examples[index])


def _plain(value: Any) -> Any:
  """TFDS gives bytes and NumPy values."""
  value = value.tolist() if hasattr(value, "tolist") else value
  if isinstance(value, dict):
    return {key: _plain(item) for key, item in value.items()}
  if isinstance(value, list):
    return [_plain(item) for item in value]
  return value.decode(errors="replace") if isinstance(value, bytes) else value
