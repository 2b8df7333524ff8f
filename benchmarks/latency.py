"""Times rollouts whose tool has a heavy-tailed latency: in lockstep, and without waiting."""

import argparse
import dataclasses
import random
import statistics

from agentrl_jax.doctor.synthetic import SMALL, Rig, Shape

_SHAPE = Shape(
  tasks=4, group_size=8, prompt_tokens=64, turns=8, turn_tokens=8, observation_tokens=16
)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--median", type=float, default=0.05, help="a call's median, in seconds")
  parser.add_argument("--sigma", type=float, default=1.25, help="of the latency's logarithm")
  parser.add_argument("--steps", type=int, default=5, help="rollouts, each with its own latencies")
  args, episodes = parser.parse_args(), _SHAPE.tasks * _SHAPE.group_size

  def latency(rng: random.Random) -> float:
    return args.median * rng.lognormvariate(0, args.sigma)

  rig = Rig(SMALL, "float32", _SHAPE, slots=episodes, micro_batch_tokens=1024, latency=latency)
  # Both make a turn's calls at the same time, and both draw the same latencies.
  worker = dataclasses.replace(rig.worker, workers=episodes)
  setups = {"lockstep": worker, "no waiting": dataclasses.replace(worker, wait_for_tools=False)}
  seconds = {}
  for name, rig.worker in setups.items():
    seconds[name] = [rig.roll_out(step)[1] for step in range(args.steps + 1)][1:]
    print(f"{name}: {', '.join(f'{s:.1f}' for s in seconds[name])} s", flush=True)
  lockstep, eager = (statistics.mean(times) for times in seconds.values())
  print(
    f"Means: {lockstep:.1f} s and {eager:.1f} s. Not waiting is {lockstep / eager:.2f}x as fast."
  )


if __name__ == "__main__":
  main()
