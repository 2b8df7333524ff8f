"""This module exports a run's checkpoint as a Hugging Face folder, or as a folder of its PRM."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax

from agentrl_jax.core import storage
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.paths import BucketPath
from agentrl_jax.core.records import POLICY
from agentrl_jax.core.saved_steps import StepChoice, step_of
from agentrl_jax.core.store import RunStore
from agentrl_jax.core.transfers import staged
from agentrl_jax.models.huggingface.adapter import write_adapter
from agentrl_jax.models.huggingface.writing import write_model
from agentrl_jax.runs import saved, saved_prms

_UNFINISHED = ".unfinished"  # In a bucket, the next export may replace a folder that has this file.
_OPENED_FIRST = "config.json", "adapter_config.json", "prm.json"


def export(
  workdir: Path,
  out: Path,
  step: StepChoice,
  dtype: str,
  *,
  prm: bool = False,
  adapter: bool = False,
  classifier: bool = False,
  player: str = POLICY,
) -> int:
  """This writes a run's policy, PRM, LoRA adapter or classifier to `out`, and returns the step.

  `player` may name one of the run's own players in the policy's place. It is loaded into the host's
  memory, so no accelerator is needed.
  """
  step = step_of(workdir, step)
  with new_folder(out) as folder:
    if prm:
      saved_prms.write(workdir, step, folder)
    elif classifier:
      saved_prms.write_classifier(workdir, step, folder, dtype)
    elif adapter:
      source, decoder, params, _ = saved.load_policy(workdir, step, saved.host_mesh(), player)
      write_adapter(folder, decoder, jax.device_get(params), source, dtype)
    else:
      write_policy(folder, saved.load_policy(workdir, step, saved.host_mesh(), player), dtype)
      saved.warn_of_notes(workdir)
  return step


def write_policy(folder: Path, policy: saved.SavedPolicy, dtype: str) -> None:
  """This writes a policy's weights, config and tokenizer in Hugging Face's layout."""
  origin = None if policy.source == "scratch" else policy.source
  write_model(folder, policy.decoder, jax.device_get(policy.params), policy.chat, origin, dtype)


def new_folder(out: Path) -> contextlib.AbstractContextManager[Path]:
  """This gives a temporary local folder to write in, which becomes `out` if no error occurs."""
  return _uploaded(out) if isinstance(out, BucketPath) else _renamed(out)


@contextlib.contextmanager
def _uploaded(out: BucketPath) -> Iterator[Path]:
  """The file that a reader opens first goes last, so a part of a model never passes for one."""
  store, found = RunStore(out), out.objects()
  if out.is_file() or (found and _UNFINISHED not in found):
    raise InputError(f"{out} is not an empty folder. Give another --out.")
  store.write_atomic(_UNFINISHED, b"")  # Missing permission shows before the weights are loaded.
  store.delete(*found.keys() & _OPENED_FIRST)
  store.delete(*found.keys() - {_UNFINISHED, *_OPENED_FIRST})
  with storage.writing_to(out), staged(out, last=_OPENED_FIRST) as folder:
    try:
      yield folder
    except BaseException:
      store.delete(_UNFINISHED)
      raise
  store.delete(_UNFINISHED)


@contextlib.contextmanager
def _renamed(out: Path) -> Iterator[Path]:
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
