"""Turns a run's checkpoint into a Hugging Face folder."""

import shutil
from pathlib import Path

import jax

from agentrl_jax.errors import InputError
from agentrl_jax.learner.optimizer import abstract_trained
from agentrl_jax.models import lora
from agentrl_jax.models.huggingface.writing import write_model
from agentrl_jax.models.sharding import make_mesh
from agentrl_jax.training import directory
from agentrl_jax.training.checkpoints import Checkpoints
from agentrl_jax.training.placement import decoder_for
from agentrl_jax.training.policy import describe, frozen_params


def export(workdir: Path, out: Path, step: int | None, dtype: str) -> int:
  """Returns the step that was written, by default the newest. It works in the host's memory."""
  config, checkpoints = directory.read_config(workdir), Checkpoints(workdir / "checkpoints", keep=1)
  saved = checkpoints.steps()
  if not saved:
    raise InputError(f"{workdir} has no checkpoint yet. The first comes after the cold start.")
  if (step := saved[-1] if step is None else step) not in saved:
    raise InputError(f"{workdir} has no checkpoint of step {step}. Choose from {saved}.")
  if out.exists() and (out.is_file() or any(out.iterdir())):
    raise InputError(f"{out} is not an empty folder. Give another --out.")

  source = config.model.source
  architecture, chat = describe(config.model, directory.saved_tokenizer(workdir))
  decoder = decoder_for(config, architecture, make_mesh(devices=jax.devices("cpu")))
  frozen = frozen_params(source, decoder)
  checkpoints.check_frozen(step, frozen)
  params = lora.join(checkpoints.restore_params(step, abstract_trained(decoder)), frozen)

  out = out.resolve()
  partial = out.with_name(f".{out.name}.partial")  # A kill must not leave half a model.
  try:
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    origin = None if source == "scratch" else source
    write_model(partial, decoder, jax.device_get(params), chat, origin, dtype)
    partial.replace(out)
  except OSError as error:
    raise InputError(f"Cannot write {out}: {error.strerror}. Give another --out.") from error
  finally:
    shutil.rmtree(partial, ignore_errors=True)
  return step
