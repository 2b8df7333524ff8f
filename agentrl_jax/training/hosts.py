"""Several hosts run the same program. These calls keep them in step, so all must make them."""

import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from agentrl_jax import storage
from agentrl_jax.errors import InputError, StorageError, describe
from agentrl_jax.training.interrupts import Interrupted

Result = TypeVar("Result")


def connect(*, distributed: bool, timeout_seconds: int) -> None:
  """Joins the other hosts if the config or the environment asks. JAX must not have started."""
  asked = distributed or os.environ.get("JAX_COORDINATOR_ADDRESS")
  if not asked or jax.distributed.is_initialized():
    return
  try:
    count, index = (os.environ.get(name) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
    jax.distributed.initialize(
      num_processes=int(count) if count else None,
      process_id=int(index) if index else None,
      heartbeat_timeout_seconds=timeout_seconds,
    )
  except (RuntimeError, ValueError) as error:
    raise InputError(
      f"Cannot join the other hosts: {error} Outside a TPU pod or a cluster that JAX knows, set "
      "JAX_COORDINATOR_ADDRESS (host:port), JAX_NUM_PROCESSES and JAX_PROCESS_ID on each."
    ) from error


def is_first() -> bool:
  """The first host writes the run directory."""
  return jax.process_index() == 0


def own(count: int) -> range:
  """This host's share of `count` items."""
  index, hosts = jax.process_index(), jax.process_count()
  return range(count * index // hosts, count * (index + 1) // hosts)


def each(work: Callable[[], Result]) -> list[Result]:
  """Every host's result, in order. If one raises, they all do."""
  if jax.process_count() == 1:
    return [work()]
  raised: BaseException | None = None
  try:
    message = pickle.dumps((work(), None))
  except (Exception, Interrupted) as error:
    raised, message = error, pickle.dumps((None, _for_others(error)))
  replies = [pickle.loads(reply) for reply in _exchange(message)]
  for host, (_, failure) in enumerate(replies):
    if failure:
      raise raised if raised and host == jax.process_index() else failure
  return [result for result, _ in replies]


def joined(work: Callable[[], Sequence[Result]]) -> list[Result]:
  """Puts together what each host made of its `own` share."""
  return [item for share in each(work) for item in share]


def on_first(work: Callable[[], Result]) -> Result:
  """Only the first host does the work, and all get its result."""
  results: list[Any] = each(lambda: work() if is_first() else None)
  return results[0]


def write(path: Path, work: Callable[[], Result]) -> Result:
  """`on_first`, for work that writes there."""
  return on_first(storage.writing_to(path)(work))


def _for_others(error: BaseException) -> BaseException:
  if isinstance(error, Interrupted):
    return error
  host = f"On host {jax.process_index()}"
  if isinstance(error, InputError):
    return (StorageError if isinstance(error, StorageError) else InputError)(f"{host}: {error}")
  return RuntimeError(f"{host}: {describe(error)}")


def _exchange(message: bytes) -> list[bytes]:
  lengths = multihost_utils.process_allgather(np.int32(len(message)))
  size = max(1 << int(lengths.max()).bit_length(), 1 << 12)  # Few shapes, so few compilations.
  rows = multihost_utils.process_allgather(np.frombuffer(message.ljust(size), np.uint8))
  return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
