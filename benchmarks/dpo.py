"""Times a DPO step of SmolLM2-135M on the CPU beside TRL, one process after another."""

import argparse

from benchmarks import pairs, trainers

_TRL_SETTINGS = "--micro-batch=1", f"--micro-batch={pairs.PAIRS}", "--micro-batch=1 --checkpointing"


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
  parser.add_argument("--allocator", choices=trainers.ALLOCATORS, default="retain")
  parser.add_argument("--trl-python", help="a Python with TRL (default: install one)")
  args = parser.parse_args()

  def run(trainer: str, settings: str, python: str | None) -> trainers.Result:
    arguments = [str(args.steps + 1), *settings.split()]
    result = trainers.run(trainer, arguments, args.allocator, python, job="_dpo")
    print(
      f"{trainer} {settings}: {result.median():.1f} s a step, {result.peak_bytes / 2**30:.2f} GiB, "
      "{prompt_tokens} tokens of prompts and {sampled_tokens} of replies".format(**result.steps[0]),
      flush=True,
    )
    return result

  ours = run(trainers.OURS, "", None)
  peers = [run("trl", settings, args.trl_python) for settings in _TRL_SETTINGS]
  # TRL also trains on the line break that the chat template puts after each reply's end token.
  own, theirs = ours.steps[0], peers[0].steps[0]
  extra = theirs["sampled_tokens"] - own["sampled_tokens"]
  if own["prompt_tokens"] != theirs["prompt_tokens"] or extra not in (0, 2 * pairs.PAIRS):
    raise SystemExit("The trainers did not do the same work.")
  print(trainers.against_trl(ours, peers))


if __name__ == "__main__":
  main()
