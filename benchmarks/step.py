"""Times a GRPO step on the CPU beside TRL and Tunix, one process after another."""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import trainers
from benchmarks.trainers import CHECKOUT, OURS, PEER_PACKAGES, Result
from benchmarks.workloads import WORKLOADS


class Peer(NamedTuple):
  trainer: str
  settings: str = ""  # These are flags of its script.
  is_lean: bool = False  # It is here for its memory, which peaks in the second step.


_LEAN = "--micro-batch=1 --checkpointing"
_CONTINUOUS = "--continuous-batching"
# Each workload has each peer's fastest settings, and TRL's leanest. docs/performance.md says why.
_PEERS = {
  "single_turn": (Peer("trl", "--micro-batch=4"), Peer("trl", _LEAN, is_lean=True), Peer("tunix")),
  "multi_turn": (Peer("trl", "--micro-batch=2"), Peer("trl", _LEAN, is_lean=True)),
  "uneven": (
    Peer("trl", f"--micro-batch=1 {_CONTINUOUS}"),
    Peer("trl", f"{_LEAN} {_CONTINUOUS}", is_lean=True),
  ),
}


def compare(
  ours: Result, peers: Sequence[Result], other_checkout: Result | None = None
) -> dict[str, float]:
  """This returns our speed and memory as multiples of the others'. It refuses unequal work."""
  steps = [step for result in (ours, *peers, other_checkout) if result for step in result.steps]
  work = {(s["prompt_tokens"], s["sampled_tokens"], s["observed_tokens"]) for s in steps}
  if len(work) > 1 or any(step["tied_groups"] for step in steps):
    raise SystemExit(f"The trainers did not do the same work, or a group was tied: {steps}")
  ratios = {}
  if peers:
    fastest = min(peers, key=Result.median)
    ratios["speedup"] = fastest.median() / ours.median()
    ratios["memory_ratio"] = ours.peak_bytes / fastest.peak_bytes
    ratios["leanest_memory_ratio"] = ours.peak_bytes / min(peer.peak_bytes for peer in peers)
  if other_checkout:
    ratios["checkout_speedup"] = other_checkout.median() / ours.median()
  return {name: round(ratio, 2) for name, ratio in ratios.items()}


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


def _run(
  label: str, trainer: str, job: list[str], args: argparse.Namespace, checkout: Path = CHECKOUT
) -> Result:
  """This runs a trainer, or reads a peer's result that was kept, and prints a line about it."""
  name = "-".join([trainer, *(part.lstrip("-") for part in job), args.allocator])
  kept = trainer != OURS and args.keep and args.keep / f"{name}.json"
  if kept and kept.exists():
    result, label = Result(**json.loads(kept.read_text())), f"{label} (from {kept})"
  else:
    python = vars(args).get(f"{trainer}_python")
    try:
      result = trainers.run(trainer, job, args.allocator, python, checkout)
    except trainers.TrainerFailedError as error:
      fix = "\n--trainers can leave it out." if checkout == CHECKOUT else ""
      raise SystemExit(f"{label} failed: {error}{fix}") from None
    if kept:
      kept.parent.mkdir(parents=True, exist_ok=True)
      kept.write_text(json.dumps(dataclasses.asdict(result)))
  print(f"  {label}: {_describe(result)}", flush=True)
  return result


def _run_workload(workload: str, args: argparse.Namespace) -> dict[str, float]:
  """This runs each chosen trainer in turn, and returns the ratios that it has printed."""

  def job(timed_steps: int) -> list[str]:
    return [workload, args.dtype, str(timed_steps + 1)]

  print(f"{workload}, {args.dtype}:", flush=True)
  ours = _run(OURS, OURS, job(args.steps), args) if OURS in args.trainers else None
  other, peers = None, []
  if args.against and workload in trainers.workloads_of(args.against):
    other = _run(f"{OURS} in {args.against}", OURS, job(args.steps), args, args.against)
  elif args.against:
    print(f"  {args.against} does not have this workload.")
  for trainer, settings, is_lean in _PEERS[workload]:
    if args.dtype != "float32":  # TRL's continuous batching has no mixed precision.
      settings = settings.replace(_CONTINUOUS, "")
    if trainer in args.trainers:
      arguments = [*job(1 if is_lean else args.steps), *settings.split()]
      peers.append(_run(f"{trainer} {settings}".strip(), trainer, arguments, args))
  if not ours:
    return {}
  ratios = compare(ours, peers, other)
  text = "  {prompt_tokens} prompt tokens, {sampled_tokens} sampled and {observed_tokens} observed."
  if peers:
    text += "\n  Against the fastest peer: {speedup}x the speed in {memory_ratio}x the memory."
    text += "\n  Against the leanest peer: {leanest_memory_ratio}x the memory."
  if other:
    text += "\n  Against the other checkout: {checkout_speedup}x the speed."
  print(text.format(**ours.steps[0], **ratios), flush=True)
  return ratios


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
  parser.add_argument(
    "--against", type=Path, metavar="CHECKOUT", help="also time another checkout of this project"
  )
  for peer in PEER_PACKAGES:
    parser.add_argument(f"--{peer}-python", help=f"a Python with {peer} (default: install one)")
  return parser


def main(argv: Sequence[str] | None = None) -> None:
  parser = _parser()
  args, summary = parser.parse_args(argv), {}
  if args.steps < 1:
    parser.error("--steps must be 1 or more")
  if args.against and not (args.against / "benchmarks" / "run_agentrl.py").is_file():
    parser.error(f"--against needs the root of a checkout, and {args.against} has no benchmarks")
  if args.against and OURS not in args.trainers:
    parser.error(f"--against needs {OURS} among the --trainers")
  for workload in args.workloads:
    if ratios := _run_workload(workload, args):
      summary[workload] = ratios
  if args.json:
    print(json.dumps(summary))


if __name__ == "__main__":
  main()
