"""The work that every trainer is timed on. It uses the standard library alone."""

import dataclasses
import json
import resource
import sys
import zlib


@dataclasses.dataclass(frozen=True)
class Workload:
  """One GRPO step: sample `new_tokens` exactly for each episode, then one AdamW update, no KL."""

  model: str
  prompts: tuple[str, ...]  # User messages, for the model's chat template.
  group_size: int
  new_tokens: int
  learning_rate: float = 1e-6


WORKLOADS = {
  "single_turn": Workload(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    prompts=(
      "A bakery makes 240 rolls each morning. It sells three quarters of them before noon and "
      "gives 15 to a shelter. The rest are packed in bags of 5 and sold for 2 dollars a bag. "
      "How much money do the bags bring in? Explain your steps.",
      "Two trains leave the same station at nine. One goes north at 60 miles an hour and the "
      "other goes south at 45 miles an hour, but stops for half an hour at ten. How far apart "
      "are the two trains at noon on that day? Show how you work it out.",
    ),
    group_size=8,
    new_tokens=64,
  )
}


def reward(completion: str) -> float:
  """Arbitrary, so that no group is tied and no trainer can skip work."""
  return zlib.crc32(completion.encode(errors="replace")) / 2**32


@dataclasses.dataclass(frozen=True)
class Step:
  seconds: float
  prompt_tokens: int  # Summed over episodes, as are the sampled tokens.
  sampled_tokens: int
  tied_groups: float
  sampling_seconds: float | None = None


def report(steps: list[Step], version: str) -> None:
  """Prints a trainer's last line, which `benchmarks.step` reads."""
  peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
  peak_bytes = peak if sys.platform == "darwin" else peak * 1024
  rows = [dataclasses.asdict(step) for step in steps]
  print("\n" + json.dumps({"version": version, "peak_bytes": peak_bytes, "steps": rows}))
