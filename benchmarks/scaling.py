"""How a step's time and memory grow with ten times the episodes, and ten times the turns."""

import dataclasses
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

from agentrl_jax.training import memory_estimate
from benchmarks import limits, workloads
from benchmarks.synthetic import SMALL, Rig, Shape

_BASE = Shape(
  tasks=2, group_size=8, prompt_tokens=64, turns=4, turn_tokens=16, observation_tokens=16
)
_SHAPES = {
  "base": _BASE,
  "10x episodes": dataclasses.replace(_BASE, tasks=20),
  "10x turns": dataclasses.replace(_BASE, turns=40),
}


def _cache_bytes(rig: Rig) -> int:
  """This is how much the arrays on the device grow during a rollout, which is the KV cache."""
  held: list[int] = []
  rig.roll_out(0, lambda finished: held.append(sum(x.nbytes for x in jax.live_arrays())))
  return max(held) - held[0]


def _measure(shape: Shape, machine: limits.Limits) -> dict[str, float]:
  episodes, sampling, update = shape.tasks * shape.group_size, [], []
  rig = Rig(SMALL, "float32", shape, slots=episodes, micro_batch_tokens=1024)
  cache_bytes = _cache_bytes(rig)
  for step in range(3):
    groups, seconds = rig.roll_out(step)
    sampling.append(seconds)
    update.append(rig.update(groups))
  played = [episode for group in groups for episode in group.episodes]
  work = limits.work_of(SMALL, "float32", played, episodes)
  return {
    "tokens": episodes * shape.tokens,
    "sampling GFLOP": (work.read_flops + work.decode_flops) / 1e9,
    "least sampling s": work.least_seconds(machine)["sampling"],
    "sampling s": statistics.median(sampling[1:]),
    "update GFLOP": work.update_flops / 1e9,
    "update s": statistics.median(update[1:]),
    "KV cache MiB": cache_bytes / 2**20,
    # The process's peak is mostly JAX itself at this size, so the compiler's figure comes too.
    "update MiB": memory_estimate.update_bytes(rig.learner, shape.tokens) / 2**20,
    "process GiB": workloads.peak_bytes() / 2**30,
  }


def _in_own_process(function: Callable[..., Any], *args: Any) -> Any:
  """Each process has its own peak of memory."""
  with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
    return process.submit(function, *args).result()


def main() -> None:
  machine, rows = _in_own_process(limits.measure, "float32"), {}
  print(f"The machine's limits are {machine}.", flush=True)
  for name, shape in _SHAPES.items():
    row = rows[name] = _in_own_process(_measure, shape, machine)
    cells = (f"{key} {value:,.2f} ({value / rows['base'][key]:.1f}x)" for key, value in row.items())
    print(f"{name}: {', '.join(cells)}", flush=True)
  growth = {key: value / rows["base"][key] for key, value in rows["10x turns"].items()}
  print(
    f"With ten times the turns, sampling has {growth['sampling GFLOP']:.1f}x the arithmetic. "
    f"Its least time at the machine's limits grows {growth['least sampling s']:.1f}x, "
    f"and its measured time {growth['sampling s']:.1f}x."
  )


if __name__ == "__main__":
  main()
