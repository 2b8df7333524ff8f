"""This module writes TensorBoard's event files.

It does not use tensorboardX's writer, whose thread leaves the run waiting when the disk is full.
"""

import struct
import time
from collections.abc import Mapping

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from agentrl_jax.core.store import RunStore


class EventWriter:
  """An event writer appends scalars to a new event file in one folder of a store.

  The file starts with a restart event, which makes TensorBoard discard what earlier files hold of
  the steps after `resumed_step`.
  """

  def __init__(self, store: RunStore, folder: str, resumed_step: int) -> None:
    self._store, self._file = store, f"{folder}/events.out.tfevents.{time.time_ns()}"
    self._append(Event(file_version="brain.Event:2"))
    self._append(Event(step=resumed_step + 1, session_log=SessionLog(status=SessionLog.START)))

  def write(self, step: int, scalars: Mapping[str, float]) -> None:
    """This appends one step's scalars as one event."""
    values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
    self._append(Event(step=step, summary=Summary(value=values)))

  def _append(self, event: Event) -> None:
    event.wall_time = time.time()
    body = event.SerializeToString()
    parts = struct.pack("<Q", len(body)), body
    record = b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
    self._store.append(self._file, record)
