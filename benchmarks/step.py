"""Times a GRPO step on the CPU beside TRL and Tunix, one process after another."""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import trainers
from benchmarks.trainers import OURS, PEER_PACKAGES, Result
from benchmarks.workloads import WORKLOADS

# Each peer, with a number of micro-batches. The fastest counts.
_PEERS = {
  "single_turn": (("trl", 1), ("trl", 4), ("tunix", 1)),
  # A whole batch would take TRL over 20 GiB. Tunix's multi-turn learner has a token budget for
  # the episode and none for a turn, so it cannot sample these turns.
  "multi_turn": (("trl", 4),),
}


def compare(ours: Result, peers: Sequence[Result]) -> dict[str, float]:
  """Against the fastest peer. It refuses results that did different work."""
  steps = [step for result in (ours, *peers) for step in result.steps]
  work = {(s["prompt_tokens"], s["sampled_tokens"], s["observed_tokens"]) for s in steps}
  if len(work) > 1 or any(step["tied_groups"] for step in steps):
    raise SystemExit(f"The trainers did not do the same work, or a group was tied: {steps}")
  fastest = min(peers, key=Result.median)
  return {
    "speedup": round(fastest.median() / ours.median(), 2),
    "memory_ratio": round(ours.peak_bytes / fastest.peak_bytes, 2),
  }


def _describe(result: Result) -> str:
  total, sampling = result.median(), result.median("sampling_seconds")
  times = ", ".join(f"{step['seconds']:.1f}" for step in result.steps)
  text = (
    f"{total:.1f} s a step ({sampling:.1f} sampling, {total - sampling:.1f} update), "
    f"{max(result.steps[0]['seconds'] - total, 0):.1f} s to compile or warm up, "
    f"{result.peak_bytes / 2**30:.2f} GiB at peak [{result.version}; steps took {times}]"
  )
  if least := result.least_seconds:
    text += (
      f"\n    The machine's limits allow {least['sampling']:.1f} s for sampling and "
      f"{least['update']:.1f} s for the update. We reach {least['sampling'] / sampling:.0%} and "
      f"{least['update'] / (total - sampling):.0%} of them."
    )
  return text


def _results(workload: str, dtype: str, args: argparse.Namespace) -> Iterator[tuple[str, Result]]:
  for trainer, split in ((OURS, 0), *_PEERS[workload]):
    if trainer not in args.trainers:
      continue
    label = f"{trainer}, batch split in {split}" if split else trainer
    job = [workload, dtype, str(args.steps + 1), str(split)]
    kept = (
      trainer != OURS
      and args.keep
      and args.keep / f"{'-'.join([trainer, *job, args.allocator])}.json"
    )
    if kept and kept.exists():
      result, label = Result(**json.loads(kept.read_text())), f"{label} (from {kept})"
    else:
      try:
        result = trainers.run(trainer, job, args.allocator, vars(args).get(f"{trainer}_python"))
      except trainers.TrainerFailedError as error:
        raise SystemExit(f"{label} failed: {error}\n--trainers can leave it out.") from None
      if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(dataclasses.asdict(result)))
    print(f"  {label}: {_describe(result)}", flush=True)
    yield trainer, result


def _parser() -> argparse.ArgumentParser:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--json", action="store_true", help="end with one line of JSON")
  parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
  parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
  parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
  everyone = [OURS, *PEER_PACKAGES]
  parser.add_argument("--trainers", nargs="+", choices=everyone, default=everyone)
  parser.add_argument("--allocator", choices=trainers.ALLOCATORS, default="retain")
  parser.add_argument("--keep", type=Path, help="a folder of the peers' results, to use again")
  for peer in PEER_PACKAGES:
    parser.add_argument(f"--{peer}-python", help=f"a Python with {peer} (default: install one)")
  return parser


def main() -> None:
  parser = _parser()
  args, summary = parser.parse_args(), {}
  if args.steps < 1:
    parser.error("--steps must be 1 or more")
  for workload in args.workloads:
    print(f"{workload}, {args.dtype}:", flush=True)
    results = list(_results(workload, args.dtype, args))
    if len(results) > 1 and results[0][0] == OURS:
      ours, *peers = (result for _, result in results)
      summary[workload] = compare(ours, peers)
      print(
        "  {prompt_tokens} prompt tokens, {sampled_tokens} sampled and {observed_tokens} observed. "
        "Against the fastest peer: {speedup}x the speed in {memory_ratio}x the memory.".format(
          **ours.steps[0], **summary[workload]
        )
      )
  if args.json:
    print(json.dumps(summary))


if __name__ == "__main__":
  main()
