"""Orbax checkpoints: one folder a step, holding `params`, `optimizer` and `manifest.json`."""

import hashlib
import json
import logging
import shutil
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from agentrl_jax.errors import InputError
from agentrl_jax.learner.optimizer import TrainState
from agentrl_jax.models.transformer import Params

_log = logging.getLogger(__name__)


class Checkpoints:
  """Keeps the newest `keep` steps, and step 0, whose weights are the KL reference."""

  def __init__(self, folder: Path, keep: int) -> None:
    self._folder, self._keep = folder.resolve(), keep

  def steps(self) -> list[int]:
    return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

  def save(self, step: int, state: TrainState) -> None:
    """Returns once the checkpoint is whole. Until then it has another name."""
    if step in self.steps():
      return
    partial = self._folder / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    manifest = {}
    with ocp.StandardCheckpointer() as checkpointer:
      for name, tree in _items(state).items():
        checkpointer.save(partial / name, tree)
        manifest[name] = {"arrays": _signature(tree), "checksums": _checksums(tree).tolist()}
      checkpointer.wait_until_finished()
    (partial / "manifest.json").write_text(json.dumps(manifest))
    partial.rename(self._folder / str(step))
    for old in filter(None, self.steps()[: -self._keep]):
      (self._folder / str(old)).rename(partial)  # A kill must not leave half a checkpoint.
      shutil.rmtree(partial)

  def restore_newest(self, like: TrainState) -> tuple[int, TrainState] | None:
    """The newest sound checkpoint, placed like `like`, whose leaves are `ShapeDtypeStruct`s."""
    damaged: dict[int, Exception] = {}
    for step in reversed(self.steps()):
      try:
        params, optimizer = (self._restore(step, *item) for item in _items(like).items())
      except InputError:
        raise
      except Exception as error:
        damaged[step] = error
        continue
      for bad, reason in damaged.items():
        moved = (self._folder / str(bad)).rename(self._folder / f"{bad}.damaged-{time.time_ns()}")
        _log.warning(
          f"Checkpoint {bad} is damaged ({reason!s:.200}). It is now {moved}; using step {step}."
        )
      return step, TrainState(params, optimizer["state"], optimizer["skipped"])
    if damaged:
      raise self._unreadable(*damaged.popitem())
    return None

  def restore_params(self, step: int, like: Params) -> Params:
    try:
      return self._restore(step, "params", like)
    except Exception as error:
      raise self._unreadable(step, error) from error

  def delete(self) -> None:
    shutil.rmtree(self._folder, ignore_errors=True)

  def _restore(self, step: int, name: str, like: Any) -> Any:
    folder = self._folder / str(step)
    manifest = json.loads((folder / "manifest.json").read_bytes())[name]
    if manifest["arrays"] != _signature(like):  # Orbax would cast, pad or skip without a word.
      differences = sorted(set(manifest["arrays"]) ^ set(_signature(like)))
      raise InputError(f"{folder} holds another model ({differences[:2]}). Use a new --workdir.")
    with ocp.StandardCheckpointer() as checkpointer:
      tree = checkpointer.restore(folder / name, like)
    if _checksums(tree).tolist() != manifest["checksums"]:
      raise ValueError(f"the checksum of {name} differs")
    return tree

  def _unreadable(self, step: int, error: Exception) -> InputError:
    return InputError(
      f"Cannot read the checkpoint {self._folder / str(step)} ({error!s:.200}), and no other will "
      "do. Put back a copy of it, or use a new --workdir."
    )


def _items(state: TrainState) -> dict[str, Any]:
  optimizer = {"state": state.optimizer_state, "skipped": state.skipped}
  return {"params": state.params, "optimizer": optimizer}


def _signature(tree: Any) -> list[str]:
  return [
    f"{jax.tree_util.keystr(path, simple=True, separator='.')} {leaf.dtype}{list(leaf.shape)}"
    for path, leaf in jax.tree.leaves_with_path(tree)
  ]


@jax.jit
def _checksums(tree: Any) -> jax.Array:
  """[leaves] uint32: the wrapping sum of each array's words, which no sharding changes."""
  return jnp.stack([leaf.view(jnp.uint32).sum() for leaf in jax.tree.leaves(tree)])


def params_sha256(params: Params) -> str:
  digest = hashlib.sha256("\n".join(_signature(params)).encode())
  for leaf in jax.tree.leaves(params):
    digest.update(np.ascontiguousarray(leaf).data)
  return digest.hexdigest()
