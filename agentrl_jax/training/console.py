"""This module prints what a run says as it starts and as it ends."""

import sys
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from agentrl_jax.analysis import curves
from agentrl_jax.core.store import RunStore, read_rows
from agentrl_jax.envs.open_ended import OpenEnded
from agentrl_jax.parts.tree import Parts
from agentrl_jax.runs import transcripts
from agentrl_jax.training import searching


def opening(workdir: Path, resumed_step: int | None, mesh: Mesh) -> None:
  """This prints where the run is, whether it resumes, and how many devices it uses."""
  first = mesh.devices.flat[0]
  devices = f"{mesh.devices.size} of {first.client.device_count()} {first.platform} device(s)"
  is_new = resumed_step is None
  where = f"Training in {workdir}" if is_new else f"Resuming {workdir} at step {resumed_step}"
  print(f"{where}, on {devices}.", file=sys.stderr)


def closing(
  store: RunStore, summary: dict[str, Any], held_out: list[dict[str, Any]], parts: Parts
) -> None:
  """This prints a held-out episode, the success before and after RL, and any search's table."""
  evaluation = parts.eval
  for episode in held_out[:1]:
    print(f"The first held-out episode:\n{transcripts.to_text(episode)}\n")
  if count := len(summary["warnings"]):
    print(f"The run drew {count} warning(s), which are at the top of {store.root / 'report.html'}.")
  before, after, greedy_before, greedy_after = _percentages(summary)
  print(
    f"Held-out success on {summary['eval_episodes']} tasks: {before} before RL, "
    f"{after} after {summary['steps']} steps."
  )
  if evaluation.temperature:
    print(f"With greedy decoding: {greedy_before} before RL, {greedy_after} after.")
  else:
    print("That is with greedy decoding, since eval.temperature is 0.")
  for name, own in summary.get("subsets", {}).items():
    line = "  {}, {} tasks: {} before RL, {} after. With greedy decoding: {} and {}."
    print(line.format(name, own["eval_episodes"], *_percentages(own)))
  evaluations = read_rows(store, "evaluations.jsonl")
  if caveat := curves.caveat(evaluations):
    print(caveat)
  for name, text in curves.changes(evaluations).items():
    print(f"  {name}: {text or 'unknown'}.")
  if failed := summary["eval_failed_episodes"]:
    print(f"{failed} of the last evaluation's episodes failed. evaluations.jsonl has the reasons.")
  last = evaluations[-1]
  if getattr(parts.env.env, "target", None) is OpenEnded and not parts.env.judging:
    print("Nothing checks the replies of open_ended, so its success is always 0.")
  if parts.prm and parts.prm.is_reward_model:
    print(f"Held-out prm/reward: {curves.change(evaluations, 'prm/reward', '.3g')}.")
  elif names := [
    n for n in ("prm/ranking_accuracy", "prm/progress_auc") if last.get(n) is not None
  ]:
    print(f"Held out: {', '.join(f'{name} {last[name]:.2f}' for name in names)}. Chance is 0.5.")
  if parts.memory:
    print(f"What it learnt as text is in {store.root / 'notes.txt'}.")
  if rows := read_rows(store, "search.jsonl"):
    print(searching.as_text({evaluation.search.method if evaluation.search else "": rows}))


def _percentages(scores: dict[str, Any]) -> list[str]:
  keys = "success_before", "success_after", "greedy_before", "greedy_after"
  return ["unknown" if scores[key] is None else f"{scores[key]:.1%}" for key in keys]
