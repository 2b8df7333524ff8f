"""This module keeps compiled programs on disk, so that a later launch need not compile them.

JAX makes the keys and serializes the programs, and this module stores the files. JAX's own store
writes in place, has no checksum under zstd, and never replaces a damaged file. With a size limit,
it also takes a lock and reads the whole folder for each write.
"""

import contextlib
import hashlib
import os
import platform
import re
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any

import jax
import jaxlib

MAX_BYTES = 2 << 30  # This is for all machines and versions together.
_HASH_BYTES = 32
# These lines of /proc/cpuinfo give an x86 or Arm processor's model and features.
_PROCESSOR = r"(?m)^(?:vendor_id|cpu family|model|model name|flags|Features|CPU \w+)\s*:.*"


def enable() -> None:
  """This turns the cache on for the process, unless the user has set up or turned off JAX's own.

  Several hosts get none. JAX writes only on the first, and on GPUs a host that compiles can wait
  for the autotuning results of one that found the program in its cache.
  """
  config: Any = jax.config
  jax_cache: Any = sys.modules.get("jax._src.compilation_cache")  # It is private, and may move.
  is_set = config.jax_compilation_cache_dir is not None or not config.jax_enable_compilation_cache
  if is_set or jax.distributed.is_initialized() or not hasattr(jax_cache, "get_file_cache"):
    return
  try:
    given = Path(os.environ.get("XDG_CACHE_HOME", ""))
    root = (given if given.is_absolute() else Path.home() / ".cache") / "agentrl_jax" / "compiled"
    folder = root / f"jaxlib-{jaxlib.__version__}-{machine()}"
  except (OSError, RuntimeError):  # There is no home, or the processor is unknown.
    return
  limit, jax_store = config.jax_compilation_cache_max_size, jax_cache.get_file_cache
  store = Store(folder, MAX_BYTES if limit < 0 else limit)
  # JAX has no public way to choose the store. Any other folder still gets JAX's.
  vars(jax_cache)["get_file_cache"] = lambda at: (store, at) if at == str(folder) else jax_store(at)
  config.update("jax_compilation_cache_dir", str(folder))
  for name, jax_default, value in (
    ("jax_persistent_cache_min_compile_time_secs", 1.0, 0.0),  # Most programs take less.
    # XLA writes these files by itself, with no checksum.
    ("jax_persistent_cache_enable_xla_caches", "xla_gpu_per_fusion_autotune_cache_dir", "none"),
  ):
    if name.upper() not in os.environ and getattr(config, name) == jax_default:
      config.update(name, value)


def machine() -> str:
  """This returns a name for the processor's model and features, and the cores that may be used.

  XLA compiles for the processor's instructions, and splits loops by the number of cores.
  """
  if platform.system() == "Darwin":
    processor = subprocess.run(["sysctl", "machdep.cpu"], capture_output=True, text=True).stdout
  else:
    processor = str(sorted(set(re.findall(_PROCESSOR, Path("/proc/cpuinfo").read_text()))))
  cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
  return f"{platform.machine()}-{hashlib.sha256(processor.encode()).hexdigest()[:12]}-{cores}"


class Store:
  """A store keeps each program in a file, behind a SHA-256 hash of its key and its bytes.

  A file that is damaged or unreadable is a miss, after which JAX compiles the program and stores it
  again. A write that fails is dropped.
  """

  def __init__(self, folder: Path, max_bytes: int) -> None:
    self._path, self._max_bytes = folder, max_bytes  # JAX reads `_path`.
    self._room = 0  # This many bytes may be written before the next eviction.

  def get(self, key: str) -> bytes | None:
    """This returns the bytes that were stored under a key, or None."""
    content = b""
    with contextlib.suppress(OSError):
      content = (self._path / key).read_bytes()
      os.utime(self._path / key)  # Eviction goes by this time.
    value = content[_HASH_BYTES:]
    return value if content[:_HASH_BYTES] == _hash(key, value) else None

  def put(self, key: str, value: bytes) -> None:
    """This stores bytes by renaming a whole file, so processes share the folder without a lock."""
    if (size := _HASH_BYTES + len(value)) > self._max_bytes:
      return
    partial = self._path / f"{uuid.uuid4().hex}.partial"
    with contextlib.suppress(OSError):
      self._path.parent.mkdir(0o700, parents=True, exist_ok=True)  # The files hold code that runs.
      self._path.mkdir(exist_ok=True)
      if size > self._room:
        self._room = max(size, self._max_bytes // 16)
        self._evict(down_to=self._max_bytes - self._room)
      self._room -= size
      try:
        partial.write_bytes(_hash(key, value) + value)
        partial.replace(self._path / key)
      finally:
        partial.unlink(missing_ok=True)

  def _evict(self, down_to: int) -> None:
    """This deletes the least recently used files, of any machine and version."""
    files = []
    for path in self._path.parent.glob("jaxlib-*/*"):
      with contextlib.suppress(OSError):  # Another process may be evicting too.
        status = path.stat()
        files.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
      if (down_to := down_to - size) < 0:
        with contextlib.suppress(OSError):
          path.unlink()


def _hash(key: str, value: bytes) -> bytes:
  return hashlib.sha256(key.encode() + value).digest()
