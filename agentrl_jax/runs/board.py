"""This module writes TensorBoard's event files.

It encodes their few protobuf fields itself. Importing tensorboardX takes seconds where PyTorch is
installed, and its writer's thread leaves the run waiting when the disk is full.
"""

import ctypes
import functools
import struct
import time
from collections.abc import Mapping

from agentrl_jax.core.store import RunStore

# These are the numbers of fields in TensorBoard's event.proto and summary.proto.
_FILE_VERSION, _SUMMARY, _SESSION_LOG, _VALUE, _TAG = 3, 5, 7, 1, 1
# These are the keys of three numeric fields, and a `SessionLog` whose status is `START`.
_WALL_TIME, _STEP, _SIMPLE_VALUE, _START = b"\x09", b"\x10", b"\x15", b"\x08\x01"
_CRC32C = [
  functools.reduce(lambda crc, _: crc >> 1 ^ (crc & 1) * 0x82F63B78, range(8), byte)
  for byte in range(256)
]


class EventWriter:
  """An event writer appends scalars to a new event file in one folder of a store.

  The file starts with a restart event, which makes TensorBoard discard what earlier files hold of
  the steps after `resumed_step`.
  """

  def __init__(self, store: RunStore, folder: str, resumed_step: int) -> None:
    self._store, self._file = store, f"{folder}/events.out.tfevents.{time.time_ns()}"
    self._append(0, _field(_FILE_VERSION, b"brain.Event:2"))
    self._append(resumed_step + 1, _field(_SESSION_LOG, _START))

  def write(self, step: int, scalars: Mapping[str, float]) -> None:
    """This appends one step's scalars as one event."""
    values = (
      # The cast makes a value beyond float32 infinite, where `pack` would raise.
      _field(_TAG, name.encode()) + _SIMPLE_VALUE + struct.pack("<f", ctypes.c_float(value).value)
      for name, value in scalars.items()
    )
    self._append(step, _field(_SUMMARY, b"".join(_field(_VALUE, value) for value in values)))

  def _append(self, step: int, content: bytes) -> None:
    event = _WALL_TIME + struct.pack("<d", time.time()) + _STEP + _varint(step) + content
    parts = struct.pack("<Q", len(event)), event
    self._store.append(self._file, b"".join(part + _checksum(part) for part in parts))


def _field(number: int, content: bytes) -> bytes:
  """This encodes a field that holds a string or a message."""
  return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
  return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _checksum(content: bytes) -> bytes:
  """This returns the masked CRC-32C that follows each part of a TFRecord."""
  crc = 0xFFFFFFFF
  for byte in content:
    crc = _CRC32C[(crc ^ byte) & 255] ^ crc >> 8
  crc ^= 0xFFFFFFFF
  return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
