"""This module keeps a process that makes many runs below Linux's limit on memory mappings.

JAX keeps the programs that it has compiled, and on a CPU each of them holds dozens of mappings.
At the limit, which is often 65,530, the next compilation ends the process with SIGSEGV.
"""

from pathlib import Path

import jax

_LIMIT = Path("/proc/sys/vm/max_map_count")
_MAPPINGS = Path("/proc/self/maps")


def free_programs(above: float = 0.5) -> None:
  """This drops all compiled programs, if the process uses more than this share of the limit.

  Several hosts keep theirs, since on GPUs a host that compiles can wait for one that does not.
  """
  try:
    used, limit = _MAPPINGS.read_bytes().count(b"\n"), int(_LIMIT.read_text())
  except OSError:  # Only Linux has these files.
    return
  if used > above * limit and not jax.distributed.is_initialized():
    jax.clear_caches()
