"""Turns a run's checkpoint into a Hugging Face folder, or into a folder of its PRM."""

import shutil
from pathlib import Path

import jax

from agentrl_jax.errors import InputError
from agentrl_jax.models.huggingface.writing import write_model
from agentrl_jax.training import saved, saved_prms


def export(workdir: Path, out: Path, step: int | None, dtype: str, *, prm: bool = False) -> int:
  """Returns the step that was written, by default the newest. It works in the host's memory."""
  step = saved.step_of(workdir, step)
  if out.exists() and (out.is_file() or any(out.iterdir())):
    raise InputError(f"{out} is not an empty folder. Give another --out.")
  out = out.resolve()
  partial = out.with_name(f".{out.name}.partial")  # A kill must not leave half a model.
  try:
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    if prm:
      saved_prms.write(workdir, step, partial)
    else:
      source, decoder, params, chat = saved.load_policy(workdir, step, "cpu")
      origin = None if source == "scratch" else source
      write_model(partial, decoder, jax.device_get(params), chat, origin, dtype)
    partial.replace(out)
  except OSError as error:
    raise InputError(f"Cannot write {out}: {error.strerror}. Give another --out.") from error
  finally:
    shutil.rmtree(partial, ignore_errors=True)
  return step
