"""Times a GRPO step on the CPU beside TRL's GRPOTrainer, one process after another."""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS

_ROOT = Path(__file__).parents[1]
_TRL_PACKAGES = ("torch==2.13.0", "trl==1.20.0")
_TRL_MICRO_BATCHES = (1, 4)  # TRL runs with each, and the faster counts.
# Every side gets the same allocator settings. These keep freed memory, which spares page faults.
_ALLOCATORS = {
  "default": {},
  "retain": {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
  },
}


@dataclasses.dataclass(frozen=True)
class Result:
  version: str
  peak_bytes: int
  steps: list[dict[str, Any]]

  def median(self, key: str = "seconds") -> float:
    """Without the first step, which compiles or warms up."""
    return statistics.median(step[key] for step in self.steps[1:])

  def describe(self) -> str:
    times = ", ".join(f"{step['seconds']:.1f}" for step in self.steps)
    sampling = ""
    if self.steps[0]["sampling_seconds"] is not None:
      sampling = f" ({self.median('sampling_seconds'):.1f} s sampling)"
    return (
      f"{self.median():.1f} s a step{sampling}, {self.peak_bytes / 2**30:.2f} GiB at peak "
      f"[{self.version}; steps took {times}]"
    )


def compare(ours: Result, peers: list[Result]) -> dict[str, float]:
  """Against the fastest peer. It refuses results that did different work."""
  steps = [step for result in (ours, *peers) for step in result.steps]
  work = {(step["prompt_tokens"], step["sampled_tokens"]) for step in steps}
  if len(work) > 1 or any(step["tied_groups"] for step in steps):
    raise SystemExit(f"The trainers did not do the same work, or a group was tied: {steps}")
  fastest = min(peers, key=Result.median)
  return {
    "speedup": round(fastest.median() / ours.median(), 2),
    "memory_ratio": round(ours.peak_bytes / fastest.peak_bytes, 2),
  }


def _run(label: str, python: str, arguments: list[str], allocator: str) -> Result:
  environment = {**os.environ, "JAX_PLATFORMS": "cpu", **_ALLOCATORS[allocator]}
  done = subprocess.run(
    [python, "-m", *arguments], cwd=_ROOT, env=environment, capture_output=True, text=True
  )
  if done.returncode:
    raise SystemExit(f"{label} failed with status {done.returncode}:\n{done.stderr[-3000:]}")
  result = Result(**json.loads(done.stdout.splitlines()[-1]))
  print(f"  {label}: {result.describe()}", flush=True)
  return result


def _install_trl() -> str:
  cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
  folder = cache / "agentrl_jax" / "trl"
  python = str(folder / "bin" / "python")
  print(f"Installing TRL in {folder}, unless it is there.", file=sys.stderr)
  subprocess.run([sys.executable, "-m", "venv", folder], check=True)
  subprocess.run([python, "-m", "pip", "install", "-q", *_TRL_PACKAGES], check=True)
  return python


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--json", action="store_true", help="end with one line of JSON")
  parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
  parser.add_argument("--allocator", choices=_ALLOCATORS, default="retain", help="glibc's malloc")
  parser.add_argument("--trl-python", help="a Python that has TRL (default: install one)")
  args = parser.parse_args()
  if args.steps < 1:
    parser.error("--steps must be 1 or more")
  trl_python, summary = args.trl_python or _install_trl(), {}
  for name in WORKLOADS:
    print(f"{name}, float32:", flush=True)
    job = [name, str(args.steps + 1)]
    ours = _run("agentrl_jax", sys.executable, ["benchmarks.run_agentrl", *job], args.allocator)
    peers = [
      _run(
        f"TRL, batch split in {n}", trl_python, ["benchmarks.run_trl", *job, str(n)], args.allocator
      )
      for n in _TRL_MICRO_BATCHES
    ]
    summary[name] = compare(ours, peers)
    print(
      "  {prompt_tokens} prompt tokens and {sampled_tokens} sampled a step.".format(
        **ours.steps[0]
      ),
      "Against the fastest: {speedup}x the speed in {memory_ratio}x the memory.".format(
        **summary[name]
      ),
    )
  if args.json:
    print(json.dumps(summary))


if __name__ == "__main__":
  main()
