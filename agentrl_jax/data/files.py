"""A user's file as text."""

import codecs
from pathlib import Path

from agentrl_jax.errors import InputError

MAX_FILE_BYTES = 1 << 31
FORMATS = "JSON Lines, JSON, CSV, TSV, Parquet or tfds:NAME:SPLIT"


def read_bytes(source: str) -> bytes:
  path = Path(source).expanduser()
  try:
    if path.stat().st_size > MAX_FILE_BYTES:
      raise InputError(f"{source} is larger than {MAX_FILE_BYTES >> 30} GiB. Use a part of it.")
    return path.read_bytes()
  except OSError as error:
    raise InputError(f"Cannot read {source}: {error.strerror}. Give {FORMATS}.") from None


def decode(source: str, raw: bytes) -> str:
  if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
    raise InputError(f"{source} is a workbook or an archive. Unpack it, or save it as CSV.")
  utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
  try:
    text = raw.decode("utf-16" if utf16 else "utf-8")
  except UnicodeDecodeError as error:
    line = raw.count(b"\n", 0, error.start) + 1
    raise InputError(f"{source}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
  return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
