"""Times a whole launch of a config, with a cold compilation cache and then with a warm one.

Flags such as --config.steps=20 are passed on to the launch.
"""

import argparse
import dataclasses
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentrl_jax import InputError
from agentrl_jax.config.loading import config_file
from benchmarks.trainers import CHECKOUT

_MAIN = "import sys; from agentrl_jax.cli import main; sys.exit(main())"
_CACHE_SETTINGS = ("JAX_COMPILATION_CACHE", "JAX_PERSISTENT_CACHE", "JAX_ENABLE_COMPILATION_CACHE")


@dataclasses.dataclass(frozen=True)
class Launch:
  cpu_seconds: float  # This is user and system time, with that of child processes.
  wall_seconds: float
  success: float  # This is the success on held-out tasks after the last step.

  def __str__(self) -> str:
    times = f"{self.cpu_seconds:.1f} CPU-seconds in {self.wall_seconds:.1f} s"
    return f"{times}, {self.success:.1%} held-out success"


def _launch(checkout: Path, flags: Sequence[str], workdir: Path, caches: Path) -> Launch:
  env = {name: x for name, x in os.environ.items() if not name.startswith(_CACHE_SETTINGS)}
  # The checkout comes first on the path, and -P keeps the current folder off it.
  path = os.pathsep.join(filter(None, (str(checkout.resolve()), env.get("PYTHONPATH"))))
  env |= {"PYTHONPATH": path, "XDG_CACHE_HOME": str(caches)}
  command = [sys.executable, "-P", "-c", _MAIN, "launch", *flags, f"--workdir={workdir}"]
  cpu, wall = _children_seconds(), time.perf_counter()
  done = subprocess.run(command, env=env, capture_output=True, text=True)
  cpu, wall = _children_seconds() - cpu, time.perf_counter() - wall
  if done.returncode:
    raise SystemExit(f"The launch in {checkout} failed:\n{done.stderr[-3000:]}")
  return Launch(cpu, wall, json.loads((workdir / "summary.json").read_text())["success_after"])


def _children_seconds() -> float:
  usage = resource.getrusage(resource.RUSAGE_CHILDREN)
  return usage.ru_utime + usage.ru_stime


def _launches(checkout: Path, flags: Sequence[str]) -> Iterator[tuple[str, Launch]]:
  """This yields the cold launch, and then the warm one if the checkout keeps a cache."""
  with tempfile.TemporaryDirectory() as folder:
    (caches := Path(folder, "caches")).mkdir()
    # Other programs keep their caches, so that no model is downloaded and no font is indexed again.
    for other in Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").glob("*"):
      if other.name != "agentrl_jax":
        (caches / other.name).symlink_to(other.resolve())
    yield "cold", _launch(checkout, flags, Path(folder, "cold"), caches)
    if any(path.is_file() for path in (caches / "agentrl_jax").rglob("*")):
      yield "warm", _launch(checkout, flags, Path(folder, "warm"), caches)


def cpu_ratios(ours: dict[str, Launch], other: dict[str, Launch]) -> dict[str, float]:
  """This divides our CPU times by the other checkout's. One without a cache is always cold."""
  return {
    cache: round(launch.cpu_seconds / other.get(cache, other["cold"]).cpu_seconds, 3)
    for cache, launch in ours.items()
  }


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
  parser.add_argument("--config", default="quickstart", help="a config file, or a bundled name")
  parser.add_argument(
    "--against", type=Path, metavar="CHECKOUT", help="also launch that file in another checkout"
  )
  parser.add_argument("--json", action="store_true", help="end with one line of JSON")
  args, overrides = parser.parse_known_args()
  if unknown := [flag for flag in overrides if not flag.startswith("--config.")]:
    parser.error(f"{unknown[0]} is neither a flag above nor of the form --config.KEY=VALUE")
  if args.against and not (args.against / "agentrl_jax" / "cli").is_dir():
    parser.error(f"--against needs the root of a checkout, and {args.against} has no agentrl_jax")
  try:
    flags = [f"--config={config_file(args.config).resolve()}", *overrides]
  except InputError as error:
    parser.error(str(error))

  results: dict[str, dict[str, Launch]] = {}
  for side, checkout in {"ours": CHECKOUT, "other": args.against}.items():
    if checkout:
      print(f"{args.config} in {checkout}:", flush=True)
      for cache, launch in _launches(checkout, flags):
        results.setdefault(side, {})[cache] = launch
        print(f"  {cache} cache: {launch}", flush=True)
      if "warm" not in results[side]:
        print("  It keeps no compilation cache, so every launch is cold.")
  ratios = cpu_ratios(**results) if args.against else {}
  for cache, ratio in ratios.items():
    print(f"With a {cache} cache, a launch takes {ratio:.2f} of the other checkout's CPU time.")
  if args.json:
    print(json.dumps({**results, "cpu_ratios": ratios}, default=dataclasses.asdict))


if __name__ == "__main__":
  main()
