"""Times a step on one GPU or TPU: a random Qwen3-0.6B in bfloat16, with 4,096-token episodes."""

import argparse
import dataclasses
import json
import statistics
from collections.abc import Sequence

import jax

from agentrl_jax.doctor import limits
from agentrl_jax.doctor.synthetic import SMALL, Rig, Shape
from agentrl_jax.models.shapes import SHAPES
from agentrl_jax.models.transformer import KEPT

_SHAPE = Shape(2, 8, prompt_tokens=640, turns=14, turn_tokens=128, observation_tokens=128)


def main(argv: Sequence[str] | None = None) -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--tasks", type=int, default=_SHAPE.tasks, help="each with 8 episodes")
  parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to compile")
  parser.add_argument("--micro-batch-tokens", type=int, default=14_592, help="half a group")
  parser.add_argument("--attention", choices=("auto", "xla", "pallas", "cudnn"), default="auto")
  parser.add_argument("--remat", choices=KEPT, default="elementwise")
  parser.add_argument("--tiny", action="store_true", help="shrink everything, to try it on a CPU")
  args = parser.parse_args(argv)
  architecture, shape = SHAPES["Qwen/Qwen3-0.6B"], dataclasses.replace(_SHAPE, tasks=args.tasks)
  if args.tiny:
    architecture, shape = dataclasses.replace(SMALL, layers=1), Shape(args.tasks, 2, 16, 2, 4, 16)
  elif jax.default_backend() == "cpu":
    parser.error('JAX sees no accelerator. Install "jax[cuda13]" or "jax[tpu]", or use --tiny.')

  machine, slots = limits.measure("bfloat16"), shape.tasks * shape.group_size
  settings = {key: vars(args)[key] for key in ("micro_batch_tokens", "attention", "remat")}
  rig = Rig(architecture, "bfloat16", shape, slots=slots, **settings)
  device, kernel = jax.devices()[0], rig.learner.decoder.attention
  print(f"{device.device_kind}: {machine}. Attention by {kernel}.", flush=True)
  _, first = rig.roll_out(0)  # The KV cache grows in this rollout, so the next compiles too.
  times = []
  for step in range(args.steps + 1):
    groups, seconds = rig.roll_out(step)
    times.append((seconds, rig.update(groups)))
    print("Sampling took {:.2f} s and the update {:.2f} s.".format(*times[-1]), flush=True)

  sampling, update = map(statistics.median, zip(*times[1:], strict=True))
  episodes = [episode for group in groups for episode in group.episodes]
  work = limits.work_of(architecture, "bfloat16", episodes, slots)
  summary = {
    "sampling_seconds": sampling,
    "update_seconds": update,
    "compile_seconds": first + sum(times[0]) - 2 * sampling - update,
    "update_tflops": work.update_flops / update / 1e12,  # Divide by the data sheet's for MFU.
    "update_share_of_matmul_limit": work.update_flops / update / machine.flops,
    "decode_share_of_bandwidth_limit": work.decode_bytes / sampling / machine.bandwidth,
    "peak_gib": (device.memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**30,
  }
  print(json.dumps({name: round(value, 4) for name, value in summary.items()}))


if __name__ == "__main__":
  main()
