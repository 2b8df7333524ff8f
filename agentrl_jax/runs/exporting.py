"""This module exports a run's checkpoint as a Hugging Face folder, or as a folder of its PRM."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax

from agentrl_jax.core import storage
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.saved_steps import StepChoice, step_of
from agentrl_jax.models.huggingface.adapter import write_adapter
from agentrl_jax.models.huggingface.writing import write_model
from agentrl_jax.runs import saved, saved_prms


def export(
  workdir: Path,
  out: Path,
  step: StepChoice,
  dtype: str,
  *,
  prm: bool = False,
  adapter: bool = False,
) -> int:
  """This writes a run's policy, its PRM or its LoRA adapter to `out`, and returns the step.

  The policy is loaded into the host's memory, so no accelerator is needed.
  """
  step = step_of(workdir, step)
  with new_folder(out) as folder:
    if prm:
      saved_prms.write(workdir, step, folder)
    elif adapter:
      source, decoder, params, _ = saved.load_policy(workdir, step, saved.host_mesh())
      write_adapter(folder, decoder, jax.device_get(params), source, dtype)
    else:
      write_policy(folder, saved.load_policy(workdir, step, saved.host_mesh()), dtype)
  return step


def write_policy(folder: Path, policy: saved.SavedPolicy, dtype: str) -> None:
  """This writes a policy's weights, config and tokenizer in Hugging Face's layout."""
  origin = None if policy.source == "scratch" else policy.source
  write_model(folder, policy.decoder, jax.device_get(policy.params), policy.chat, origin, dtype)


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
  """This gives a temporary folder to write in, and renames it to `out` if no error occurs."""
  if out.exists() and (out.is_file() or any(out.iterdir())):
    raise InputError(f"{out} is not an empty folder. Give another --out.")
  out = out.resolve()
  partial = out.with_name(f".{out.name}.partial")
  try:
    with storage.writing_to(out):
      shutil.rmtree(partial, ignore_errors=True)
      partial.mkdir(parents=True)
      yield partial
      partial.replace(out)
  finally:
    shutil.rmtree(partial, ignore_errors=True)
