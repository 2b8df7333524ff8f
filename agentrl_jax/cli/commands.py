"""What each subcommand does. Each imports what it needs, so that `--help` is quick."""

import json
import os
import sys
from pathlib import Path
from typing import Any

_HOW_TO_SAVE_MEMORY = (
  "To save memory, lower learner.micro_batch_tokens, rollout.slots or rollout.max_tokens, or set "
  "learner.remat=everything or lora.rank."
)


def _config(source: str, overrides: dict[str, str]) -> Any:
  from agentrl_jax.config import loading, validation

  sys.path.append(str(Path.cwd()))  # For module:attribute names, as under `python -m`.
  config = loading.load_config(source)
  for key, text in overrides.items():
    loading.override(config, key, text)
  return validation.resolve(config)


def launch(source: str, workdir: str | None, overrides: dict[str, str]) -> None:
  config = _config(source, overrides)

  from agentrl_jax.training import directory, train

  train(config, workdir or directory.default_workdir(Path(source).stem, config))


def fit(source: str, topology: str, overrides: dict[str, str]) -> bool:
  os.environ["JAX_PLATFORMS"] = "cpu"  # Leaves alone any accelerator that is here.
  config = _config(source, overrides)

  from agentrl_jax.training import fitting
  from agentrl_jax.training.topology import tpu_slice

  devices, capacity = tpu_slice(topology)
  print(f"Compiling for {topology}. This takes a few minutes.", file=sys.stderr)
  try:
    result = fitting.fit(config, devices, capacity)
  except RuntimeError as error:
    if "RESOURCE_EXHAUSTED" not in str(error):
      raise
    print(f"It does not fit. {str(error).splitlines()[0]}\n{_HOW_TO_SAVE_MEMORY}")
    return False
  print(result if result.fits else f"{result}\n{_HOW_TO_SAVE_MEMORY}")
  return result.fits


def export(workdir: Path, out: Path | None, step: int | None, dtype: str) -> None:
  os.environ["JAX_PLATFORMS"] = "cpu"  # The run may still hold the accelerator.

  from agentrl_jax.training import exporting

  out = (out or workdir / "export").expanduser()
  print(f"Wrote step {exporting.export(workdir.expanduser(), out, step, dtype)} to {out}.")


def list_names(*, as_json: bool) -> None:
  from agentrl_jax.config.loading import bundled_configs
  from agentrl_jax.envs import ENVIRONMENTS
  from agentrl_jax.methods import METHODS
  from agentrl_jax.tools import TOOLS

  names = {
    "methods": list(METHODS),
    "envs": list(ENVIRONMENTS),
    "tools": list(TOOLS),
    "studies": [],
    "configs": list(bundled_configs()),
  }
  shown = names | {"methods": [f"{name} [{method.paper}]" for name, method in METHODS.items()]}
  lines = (f"{kind}: {', '.join(items)}" for kind, items in shown.items() if items)
  print(json.dumps(names) if as_json else "\n".join(lines))


def print_tasks(source: str) -> None:
  from agentrl_jax.data.questions import read_questions

  tasks = read_questions(source)
  try:
    for task in tasks:
      print(json.dumps({"id": task.id, **task.data}), flush=True)
  except BrokenPipeError:  # As in `agentrl data FILE | head`.
    sys.stdout = None
