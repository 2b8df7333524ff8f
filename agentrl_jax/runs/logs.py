"""This module writes a run's metrics and transcripts. Every host calls it, and the first writes."""

import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.core import storage
from agentrl_jax.core.images import Image, stored_name
from agentrl_jax.core.store import RunStore, read_rows
from agentrl_jax.distributed import hosts
from agentrl_jax.runs.board import EventWriter

Row = dict[str, Any]


class MetricsLog:
  """A metrics log writes one row per step to `NAME.jsonl` and to TensorBoard.

  Opening it drops the rows after `resumed_step`, which the run is about to write again. `first`
  and `last` are the log's first and last rows, and are empty while it has none.
  """

  def __init__(self, store: RunStore, name: str, resumed_step: int) -> None:
    self._store, self._file = store, f"{name}.jsonl"

    def begin() -> tuple[Row, Row]:
      ends = _truncate(store, self._file, resumed_step)
      self._events = EventWriter(store, f"tensorboard/{name}", resumed_step)
      return ends

    self.first, self.last = hosts.on_first(begin)

  def write(self, step: int, metrics: Mapping[str, float]) -> None:
    """This appends a row. A value that is not finite is null there, and absent in TensorBoard."""
    finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
    row = {"step": step, **{name: finite.get(name) for name in metrics}}

    def append() -> None:
      self._store.append(self._file, storage.json_line(row))
      self._events.write(step, finite)

    hosts.on_first(append)
    self.first, self.last = self.first or row, row

  def make_durable(self) -> None:
    """This flushes the log to disk, so that a power cut cannot leave a checkpoint ahead of it."""
    hosts.on_first(lambda: self._store.append(self._file, b"", durable=True))


def _truncate(store: RunStore, name: str, step: int) -> tuple[Row, Row]:
  """This drops a log's rows after `step`, and returns the first and last that stay.

  A damaged line is an error only if a row that stays comes after it.
  """
  first, last, end, damaged = Row(), Row(), 0, 0
  lines = io.BytesIO((content := store.read(name)) or b"")
  for number, line in enumerate(lines, 1):
    try:
      stays = (row := json.loads(line))["step"] <= step and line.endswith(b"\n")
    except (ValueError, LookupError, TypeError):
      stays, damaged = False, damaged or number * bool(line.strip())
    if stays and damaged:
      raise storage.damaged_line(store.root / name, damaged)
    if stays:
      first, last, end = first or row, row, lines.tell()
  if (kept := lines.getvalue()[:end]) != content:
    store.write_atomic(name, kept)
  return first, last


class EpisodeLog:
  """An episode log writes transcripts to `episodes/SPLIT-STEP.jsonl`, and images by their hashes.

  Of each split it keeps the first file and the newest `keep`. Opening it deletes the files after
  `resumed_step`.
  """

  def __init__(self, store: RunStore, resumed_step: int, keep: int) -> None:
    self._store, self._keep = store, keep

    def begin() -> None:
      later = [name for name in self._files("*") if int(name[-14:-6]) > resumed_step]
      store.delete(*later)
      for folder in ("episodes", "images"):
        store.delete(*store.list(f"{folder}/{storage.TEMPORARY_FILES}"))

    hosts.on_first(begin)

  def write(
    self, split: str, step: int, transcripts: Sequence[Row], images: Sequence[Image] = ()
  ) -> None:
    """This writes the transcripts of one step, and deletes the files that are no longer kept.

    Of the `images`, it stores those that the transcripts name.
    """

    def replace_oldest() -> None:
      content = b"".join(map(storage.json_line, transcripts))
      stored = set(self._store.list("images/*.png")) if images else set()
      new = _images_in(content) - stored if images else ()
      for name, image in {stored_name(image.sha256): image for image in images}.items():
        if name in new:
          self._store.write_atomic(name, image.to_png())
      self._store.write_atomic(_name(split, step), content)
      self._store.delete(*(old := self._files(split)[1 : -self._keep]))
      if old and stored:
        kept = (_images_in(self._store.read(name) or b"") for name in self._files("*"))
        self._store.delete(*stored.difference(*kept))

    hosts.on_first(replace_oldest)

  def read(self, split: str, step: int) -> list[Row]:
    """This returns the transcripts of one step, or none if they were not kept."""
    return read_rows(self._store, _name(split, step))

  def _files(self, split: str) -> Sequence[str]:
    return self._store.list(f"episodes/{split}-{'[0-9]' * 8}.jsonl")


def _images_in(content: bytes) -> set[str]:
  return {stored_name(name.decode()) for name in re.findall(b'"([0-9a-f]{64})"', content)}


def _name(split: str, step: int) -> str:
  return f"episodes/{split}-{step:08d}.jsonl"
