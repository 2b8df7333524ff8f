"""This module runs a study's pilot, which finds how many seeds its comparisons need."""

import itertools
from pathlib import Path

import numpy as np

from agentrl_jax.ablation import running
from agentrl_jax.ablation.plan import Job, Plan
from agentrl_jax.analysis import results, tables, verdicts
from agentrl_jax.analysis.comparisons import FASTER, NO_HIGHER, Json, rule_of
from agentrl_jax.core import storage
from agentrl_jax.core.errors import InputError

SEEDS, FIRST_SEED = 5, 1000
LEAST_ADVISED = 10  # With fewer seeds, a study would too often miss a collapse.


def run(
  plan: Plan, workdir: Path, effect: float, seeds: int = SEEDS, workers: int | None = None
) -> Json:
  """This tunes a study, makes the pilot runs, and writes and returns pilot.json."""
  study = plan.study
  if not study.comparisons and not study.control:
    raise InputError("--pilot plans the seeds of a study's comparisons, and this study has none.")
  if seeds < 3:
    raise InputError("A pilot needs three seeds or more to measure a spread. Raise --seeds.")
  taken = {*study.seeds, *(study.tune.seeds if study.tune else ())}
  own = list(itertools.islice((s for s in itertools.count(FIRST_SEED) if s not in taken), seeds))
  with running.opened(plan, workdir, workers) as (plan, design, pool):
    jobs = [Job(t, arm, s, "pilot") for s in own for t in plan.tasks for arm in study.arms]
    made, _ = pool.scored(plan, jobs)
    runs = {
      task: {arm: [made[job] for job in jobs if job[:2] == (task, arm)] for arm in study.arms}
      for task in plan.tasks
    }
    found = advised(results.summarize(design | {"seeds": own}, runs), effect)
    storage.write_atomic(workdir / "pilot.json", results.to_bytes(found))
  return found


def advised(found: Json, effect: float) -> Json:
  """This adds to a pilot's results the seeds that each comparison needs, and the most of those."""

  def planned(c: Json, key: str) -> Json:
    if c["mean_gain"] is None:
      return c | {"planned_gain": None, "planned_seeds": None}
    gain, seeds = c["mean_gain"], c["seeds_needed"]
    # `effect` is on the scale of the study's score, and is what a treatment is hoped to gain.
    has_effect = key == "comparisons" and "metric" not in c and c.get("kind") != FASTER
    if has_effect or c.get("kind") == NO_HIGHER:
      gain = 0.0 if c.get("kind") == NO_HIGHER else effect
      seeds = rule_of(found["design"], c, key).seeds_needed(np.array(c["gains"]), gain)
    return c | {"planned_gain": gain, "planned_seeds": seeds and max(seeds, LEAST_ADVISED)}

  stated = {key: [planned(c, key) for c in found[key]] for key in ("controls", "comparisons")}
  counts = [c["planned_seeds"] for each in stated.values() for c in each]
  advice = {"effect": effect, "seeds_advised": None if None in counts else max(counts)}
  # Without a verdict, the file cannot pass for the study's results.
  return advice | {key: x for key, x in found.items() if key != "verdict"} | stated


def text(found: Json) -> str:
  """This returns what a pilot prints: its scores, and the seeds that it advises."""

  def row(name: str, c: Json) -> list[str]:
    if c["mean_gain"] is None:
      return [name, *["n/a"] * 4]
    seen, planned = (tables.gain_text(c, c[key]) for key in ("mean_gain", "planned_gain"))
    seeds = str(c["planned_seeds"] or "too many")
    spread = tables.gain_text(c, np.std(c["gains"], ddof=1).item()).removeprefix("+")
    return [name, seen, spread, planned, seeds]

  header = ["Comparison", "Gain seen", "Standard deviation", "Gain planned for", "Seeds needed"]
  table = tables.Table(header, [row(*each) for each in tables.named_comparisons(found)])
  advice = f"With {found['seeds_advised']} seeds, each comparison has {verdicts.POWER:.0%} power."
  if not found["seeds_advised"]:
    advice = (
      f"Some comparison lacks a score, or {verdicts.MAX_SEEDS} seeds would not resolve it. "
      "For Faster, most runs must reach the threshold."
    )
  for c in (c for c in found["controls"] if c["mean_gain"] is not None):
    if (c["mean_gain"] > c["margin"]) == (c.get("kind") == NO_HIGHER):
      advice += f"\nWarning: the control of {c['arm']} against {c['than']} looks likely to fail."
  return f"{tables.of_scores(found).text()}\n\n{table.text()}\n\n{advice}"
