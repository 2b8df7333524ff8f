"""python -m experiments.diagnose [--workdir=DIR] [--logged] [CONFIG ...]

This command trains some configs that start from scratch, and prints each one's held-out
success and warnings. A config that learns should draw none. The same command again resumes.
"""

import argparse
from pathlib import Path

from agentrl_jax import load_config, train
from agentrl_jax.analysis.runs import Run

# The last needs an extra.
CONFIGS = (
  *("quickstart", "two_hops", "smoke", "trivia", "four_hops", "bandit", "gridworld", "sql"),
  *("support", "key_to_door", "memory", "sat", "frozen_lake", "sokoban", "searchgym"),
  *("dark_room", "minesweeper", "minigrid"),
)


def main() -> None:
  parser = argparse.ArgumentParser(usage=__doc__)
  parser.add_argument("configs", nargs="*", default=CONFIGS)
  parser.add_argument("--workdir", type=Path, default=Path("runs/diagnose"))
  parser.add_argument("--logged", action="store_true", help="read the logs, and train nothing")
  arguments = parser.parse_args()
  for name in arguments.configs:
    path = arguments.workdir / name
    if not (arguments.logged or Run(path).finished):
      config = load_config(name)
      config.log.progress = False
      train(config, path)
    run = Run(path)
    success = " to ".join(f"{r['success']:.1%}" for r in run.evaluations[:1] + run.evaluations[-1:])
    print(f"{name} ({run.status}): {success}", *run.warnings, sep="\n  ", flush=True)


if __name__ == "__main__":
  main()
