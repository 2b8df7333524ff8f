"""Runs one trainer on one workload, in a process and an environment of its own."""

import dataclasses
import functools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

OURS = "agentrl"
CHECKOUT = Path(__file__).parents[1]
PEER_PACKAGES = {
  "trl": ("torch==2.13.0", "trl==1.20.0", "pillow"),
  "tunix": ("google-tunix==0.1.7",),
}
# Every side gets the same allocator settings. These keep freed memory, which spares page faults.
ALLOCATORS = {
  "default": {},
  "retain": {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
  },
}


class TrainerFailedError(Exception):
  pass


@dataclasses.dataclass(frozen=True)
class Result:
  version: str
  peak_bytes: int
  steps: list[dict[str, Any]]
  least_seconds: dict[str, float] | None = None  # By phase, at the machine's limits.

  def median(self, key: str = "seconds") -> float:
    """Without the first step, which compiles or warms up."""
    return statistics.median(step[key] for step in self.steps[1:])


def run(
  trainer: str,
  arguments: list[str],
  allocator: str,
  python: str | None,
  checkout: Path = CHECKOUT,
  job: str = "",
) -> Result:
  """This runs the trainer's script for a job, in `checkout`. Ours imports that one's package."""
  python = python or (sys.executable if trainer == OURS else _install(trainer))
  done = _python([python, "-m", f"benchmarks.run_{trainer}{job}", *arguments], checkout, allocator)
  return Result(**json.loads(done.splitlines()[-1]))


def against_trl(ours: Result, peers: list[Result]) -> str:
  """This compares our result with the fastest and the leanest of TRL's settings."""
  fastest, least = min(peers, key=Result.median), min(each.peak_bytes for each in peers)
  return (
    f"Against TRL's fastest settings: {fastest.median() / ours.median():.2f}x the speed in "
    f"{ours.peak_bytes / fastest.peak_bytes:.2f}x the memory. Against its leanest: "
    f"{ours.peak_bytes / least:.2f}x the memory."
  )


def workloads_of(checkout: Path) -> list[str]:
  """This returns the names of another checkout's workloads."""
  script = "from benchmarks.workloads import WORKLOADS; print(*WORKLOADS)"
  return _python([sys.executable, "-c", script], checkout, "default").split()


def _python(command: list[str], checkout: Path, allocator: str) -> str:
  # The checkout comes first on the path, whichever one is installed.
  path = os.pathsep.join(filter(None, (str(checkout.resolve()), os.environ.get("PYTHONPATH"))))
  done = subprocess.run(
    command,
    cwd=checkout,
    env={**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": path, **ALLOCATORS[allocator]},
    capture_output=True,
    text=True,
  )
  if done.returncode:
    cause = "killed, probably for its memory" if done.returncode == -9 else done.stderr[-3000:]
    raise TrainerFailedError(cause)
  return done.stdout


@functools.cache
def _install(peer: str) -> str:
  folder = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "agentrl_jax" / peer
  python = str(folder / "bin" / "python")
  print(f"Installing {peer} in {folder}, unless it is there.", file=sys.stderr)
  subprocess.run([sys.executable, "-m", "venv", folder], check=True)
  subprocess.run([python, "-m", "pip", "install", "-q", *PEER_PACKAGES[peer]], check=True)
  return python
