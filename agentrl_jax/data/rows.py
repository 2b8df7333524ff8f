"""This module reads the rows of files or a TFDS split, each with its place for error messages."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.data import files
from agentrl_jax.data.fields import Fields, Row, column_name
from agentrl_jax.data.shards import shards_of
from agentrl_jax.data.tables import table_rows, workbook_rows
from agentrl_jax.text import nesting

_TFDS_PREFIX = "tfds:"
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


class BinaryText(str):
  """This is a cell of bytes that are not UTF-8, as text. They may be an image file's."""

  content: bytes


def read_rows(source: str, fields: Fields) -> Iterator[tuple[str, Row]]:
  """This yields each row with its place, and raises `InputError` if one lacks a needed field.

  Columns go by their `column_name`, and nulls are left out.
  """
  empty = True
  for place, row in _checked(itertools.chain.from_iterable(_raw_shards(source, fields)), fields):
    empty = False
    yield place, row
  if empty:
    raise InputError(f"{source} has no rows.")


def read_any_rows(source: str, fields: Fields) -> list[tuple[str, Row]]:
  """This returns each row with its place, whatever its columns, which keep their own names."""
  rows: list[tuple[str, Any]] = []
  for shard in _raw_shards(source, dataclasses.replace(fields, optional=True)):
    match own := list(shard):
      case [(place, dict(row))] if len(row) == 1 and (lists := _lists_of_rows(row)):
        own = list(_items(place, lists[0]))
    rows += own
  if not (rows := [(place, row) for place, raw in rows if (row := _without_nulls(place, raw))]):
    raise InputError(f"{source} has no rows.")
  return rows


def _raw_shards(source: str, fields: Fields) -> Iterator[Iterator[tuple[str, Any]]]:
  if source.startswith(_TFDS_PREFIX):
    return iter([_tfds_rows(source)])
  return (_file_rows(file, fields) for file in shards_of(source))


def _without_nulls(place: str, raw: Any) -> Row:
  if not isinstance(raw, dict):
    raise InputError(f"{place}: expected a JSON object, found {str(raw)[:60]!r}.")
  return {key: value for key, value in raw.items() if value is not None}


def _lists_of_rows(row: Row) -> list[list[Any]]:
  """This returns the values that may be the real rows, as in {"data": [...]}."""
  return [x for x in row.values() if isinstance(x, list) and x and isinstance(x[0], dict)]


def _items(place: str, items: list[Any]) -> Iterator[tuple[str, Any]]:
  return ((f"{place}, item {number}", item) for number, item in enumerate(items, 1))


def _checked(rows: Iterator[tuple[str, Any]], fields: Fields) -> Iterator[tuple[str, Row]]:
  fits = functools.lru_cache(fields.needed_among)  # Most rows have the same columns.
  for place, raw in rows:
    row = {column_name(key): value for key, value in _without_nulls(place, raw).items()}
    if fits(tuple(row)):
      yield place, row
      continue
    if inner := _inner_rows(row, fields):
      shared = (
        {"context": row["context"]} if "context" in row else {}
      )  # SQuAD's questions share it.
      yield from ((at, shared | each) for at, each in _checked(_items(place, inner), fields))
    elif row:
      raise fields.missing(place, row)


def _inner_rows(row: Row, fields: Fields) -> list[Any]:
  """This returns the row's only list of rows, if they or the rows inside them have the fields."""
  if len(lists := _lists_of_rows(row)) != 1:
    return []
  first = lists[0][0]
  fits = fields.needed_among(list(map(column_name, first))) or _inner_rows(first, fields)
  return lists[0] if fits else []


def _file_rows(source: str, fields: Fields) -> Iterator[tuple[str, Any]]:
  raw, suffix = files.read_bytes(source), files.format_of(source)
  if raw.startswith(files.COLUMNAR_MAGIC) or suffix in files.COLUMNAR:
    is_parquet = raw.startswith(b"PAR1") or suffix == ".parquet"
    return _columnar_rows(source, raw, "Parquet" if is_parquet else "Arrow")
  if suffix in files.WORKBOOKS:
    return workbook_rows(source, raw, fields)
  text = files.decode(source, raw)
  is_json = suffix.startswith(".json") or text.startswith(("[", "{"), _skip(text, 0))
  if is_json and suffix not in (".csv", ".tsv"):
    return _json_rows(source, text.rstrip())
  return table_rows(source, text, fields)


def _columnar_rows(source: str, raw: bytearray, kind: str) -> Iterator[tuple[str, Any]]:
  import pyarrow.parquet  # It is slow to import.

  size, numbers, buffer = 0, itertools.count(1), pyarrow.BufferReader(raw)
  try:
    if kind == "Parquet":
      batches = pyarrow.parquet.ParquetFile(buffer).iter_batches(64)
    elif raw.startswith(b"ARROW1"):
      file = pyarrow.ipc.open_file(buffer)
      batches = map(file.get_batch, range(file.num_record_batches))
    else:
      batches = pyarrow.ipc.open_stream(buffer)
    for batch in batches:
      batch.validate(full=True)  # Arrow trusts a file's offsets, and a wrong one would crash it.
      if (size := size + batch.nbytes) > files.MAX_FILE_BYTES:
        raise InputError(f"{source} unpacks to over {files.MAX_FILE_BYTES >> 30} GiB. Use a part.")
      for row in batch.to_pylist():
        yield f"{source}, row {next(numbers)}", _plain(row)
  except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
    raise InputError(f"{source} is not a whole {kind} file ({error}). Fetch it again.") from None


def _json_rows(source: str, text: str) -> Iterator[tuple[str, Any]]:
  position, end = _skip(text, 0), len(text)
  if text.startswith("[", position) and text.endswith("]"):
    position, end = position + 1, end - 1
  line, counted = 1, 0
  while (position := _skip(text, position)) < end:
    line, counted = line + text.count("\n", counted, position), position
    place = f"{source}, line {line}"
    try:
      row, position = nesting.decode_at(nesting.LENIENT, text, position)
    except nesting.TooDeepError as error:
      raise InputError(f"{place}: {error}. Flatten the row.") from None
    except ValueError as error:
      raise InputError(f"{place}: invalid JSON ({error}). Write one JSON object a line.") from None
    yield place, row


def _skip(text: str, position: int) -> int:
  gap = _BETWEEN_ROWS.match(text, position)
  return gap.end() if gap else position


def _tfds_rows(source: str) -> Iterator[tuple[str, Any]]:
  name, _, split = source.removeprefix(_TFDS_PREFIX).partition(":")
  if not name or not split:
    raise InputError(f"{source}: write a TFDS source as tfds:NAME:SPLIT, such as tfds:gsm8k:test.")
  import tensorflow_datasets as tfds  # It is slow to import.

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
  """This converts the bytes of TFDS and Parquet, and TFDS's NumPy values, to plain Python."""
  value = value.tolist() if hasattr(value, "tolist") else value
  if isinstance(value, dict):
    return {key: _plain(item) for key, item in value.items()}
  if isinstance(value, list):
    return [_plain(item) for item in value]
  if not isinstance(value, bytes):
    return value
  try:
    return value.decode()
  except UnicodeDecodeError:
    text = BinaryText(value.decode(errors="replace"))
    text.content = value
    return text
