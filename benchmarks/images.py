"""Times a GRPO step of SmolVLM-256M on the CPU beside TRL, one process after another."""

import argparse

from benchmarks import trainers, visual

_TRL_SETTINGS = "--micro-batch=1", f"--micro-batch={visual.GROUP_SIZE}"


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
  parser.add_argument("--allocator", choices=trainers.ALLOCATORS, default="retain")
  parser.add_argument("--trl-python", help="a Python with TRL (default: install one)")
  args = parser.parse_args()

  def run(trainer: str, settings: str, python: str | None) -> trainers.Result:
    arguments = [str(args.steps + 1), *settings.split()]
    result = trainers.run(trainer, arguments, args.allocator, python, job="_images")
    print(
      f"{trainer} {settings} ({result.version}): {result.median():.1f} s a step, of which "
      f"{result.median('sampling_seconds'):.1f} s sampling, {result.peak_bytes / 2**30:.2f} GiB",
      flush=True,
    )
    return result

  ours, lean = (run(trainers.OURS, remat, None) for remat in ("elementwise", "everything"))
  peers = [run("trl", settings, args.trl_python) for settings in _TRL_SETTINGS]
  counts = "prompt_tokens", "sampled_tokens", "tied_groups"
  work = {tuple(map(step.get, counts)) for each in (ours, lean, *peers) for step in each.steps}
  if len(work) > 1:
    raise SystemExit(f"The trainers did not do the same work: {counts} were {work}.")
  print(trainers.against_trl(ours, peers))


if __name__ == "__main__":
  main()
