"""The run directory: who may use it, and whether it belongs to this config."""

import contextlib
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from agentrl_jax.config.loading import flatten, nest
from agentrl_jax.config.settings import SETTINGS
from agentrl_jax.config.validation import as_json, identity
from agentrl_jax.errors import InputError
from agentrl_jax.training import hosts

FORMAT_VERSION = 1  # Of everything in the directory; docs/runs.md describes it.
_PACKAGES = ("agentrl_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def default_workdir(name: str, config: ConfigDict) -> Path:
  """The same for the same settings, so that repeating a command resumes its run."""
  chosen = {k: v for k, v in identity(as_json(config)).items() if v != SETTINGS[k].default}
  digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()
  return Path("runs") / f"{name}-{digest[:8]}"


def write_whole(path: Path, content: bytes) -> None:
  """A kill leaves the old file or the new one, never a part."""
  partial = path.with_name(f".{path.name}.partial")
  partial.write_bytes(content)
  partial.replace(path)


def write_json(path: Path, value: Any) -> None:
  write_whole(path, (json.dumps(value, indent=2) + "\n").encode())


def check_belongs(workdir: Path, config: ConfigDict) -> None:
  """Refuses a directory that holds another run, or something that is not a run."""
  path = workdir / "config.json"
  if not path.exists():
    ours = ("checkpoints", "episodes", "metrics.jsonl", "summary.json", "tokenizer.model")
    if found := [name for name in ours if (workdir / name).exists()]:
      raise InputError(f"{workdir} has {found[0]} but no config.json. Use a new --workdir.")
    return
  before, now = identity(_recorded(workdir)), identity(as_json(config))
  changed = [
    f"{key} was {before[key]!r}, now {now[key]!r}" for key in now if before[key] != now[key]
  ]
  if changed and _has_checkpoints(workdir):
    raise InputError(
      f"{workdir} holds a run with other settings: {'; '.join(changed)}. "
      "Restore them to resume it, or use a new --workdir."
    )


def read_config(workdir: Path) -> ConfigDict:
  """The settings of the run in a directory. The user's own parts are only names."""
  if not (workdir / "config.json").exists():
    raise InputError(f"There is no run in {workdir}. Give the directory that has its config.json.")
  saved = flatten(_recorded(workdir))
  return nest({key: saved.get(key, setting.default) for key, setting in SETTINGS.items()})


def _recorded(workdir: Path) -> dict[str, Any]:
  path = workdir / "config.json"
  try:
    saved = json.loads(path.read_bytes())
    version = int(saved["format_version"])
  except (OSError, ValueError, KeyError, TypeError):
    raise InputError(f"{path} is not a run's config. Give another directory.") from None
  if version > FORMAT_VERSION:
    raise InputError(f"{workdir} was written by a later agentrl_jax. Upgrade to open it.")
  return saved


def _has_checkpoints(workdir: Path) -> bool:
  return any(workdir.glob("checkpoints/[0-9]*")) or any(workdir.glob("checkpoints/*/[0-9]*"))


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
  lock = filelock.FileLock(workdir / ".lock", timeout=0)

  def acquire() -> None:
    try:
      workdir.mkdir(parents=True, exist_ok=True)
      lock.acquire()
    except filelock.Timeout:
      raise InputError(
        f"Another run is using {workdir}. Stop it, or use a new --workdir."
      ) from None
    except OSError as error:
      raise InputError(
        f"Cannot write to {workdir}: {error.strerror}. Use another --workdir."
      ) from None

  hosts.on_first(acquire)
  try:
    yield
  finally:
    lock.release()


def saved_tokenizer(workdir: Path) -> bytes | None:
  """The tokenizer that this run's checkpoints were trained with, if it has any."""
  path = workdir / "tokenizer.model"
  return path.read_bytes() if _has_checkpoints(workdir) and path.exists() else None


def record(workdir: Path, config: ConfigDict, tokenizer: bytes | None) -> None:
  versions = {"python": platform.python_version()}
  for package in _PACKAGES:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
      versions[package] = importlib.metadata.version(package)
  header = {"format_version": FORMAT_VERSION, "package_versions": versions}

  def write() -> None:
    write_json(workdir / "config.json", header | as_json(config))
    if tokenizer:
      write_whole(workdir / "tokenizer.model", tokenizer)

  def look() -> None:
    if "config.json" not in (path.name for path in workdir.glob("*")):
      raise InputError(f"{workdir} is not the first host's. Give a --workdir that all hosts share.")

  hosts.on_first(write)
  hosts.each(look)
