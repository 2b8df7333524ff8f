"""This module writes the episodes of `agentrl eval` to a file that a cold start can read."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.core import storage
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import stored_name
from agentrl_jax.core.paths import BucketPath
from agentrl_jax.core.records import Episode
from agentrl_jax.core.roles import trained_sides
from agentrl_jax.data.episodes import rows_of
from agentrl_jax.envs import Environment
from agentrl_jax.envs.tool_use import call_format
from agentrl_jax.text.native_calls import syntax_named


def check_path(path: Path) -> None:
  """This refuses a file that cannot be written, before any episode has been paid for."""
  if path.suffix != ".jsonl":
    raise InputError(f"--demonstrations writes JSON Lines, so {path} must end in .jsonl.")
  if path.exists():
    raise InputError(f"{path} exists. Remove it, or give --demonstrations another name.")
  check_writable(path, "--demonstrations")


def check_writable(path: Path, flag: str) -> None:
  """This makes a file's folder, and refuses one that cannot be written to."""
  with storage.writing_to(path):
    path.parent.mkdir(parents=True, exist_ok=True)
  if not isinstance(path, BucketPath) and not os.access(path.parent, os.W_OK):
    raise InputError(f"Cannot write to {path.parent}. Give {flag} another path.")


def write(
  path: Path, episodes: Sequence[Episode], env: Environment[Any], *, unsuccessful: bool
) -> int:
  """This writes the successful episodes, or also the `unsuccessful`, and returns their number.

  It leaves out any that failed or ran out of tokens, and writes no file if none is left. Each
  side of a match that the policy or an own player took is an episode. Any images go in a folder
  beside the file.
  """
  sides = (x for each in episodes for x in trained_sides(each) if x.turns or not x.agent)
  whole = (each for each in sides if not (each.failed or each.ran_out_of_tokens))
  if kept := [each for each in whole if each.success or unsuccessful]:
    calls = call_format(env) or {"syntax": "tags", "instructions": True}
    syntax, with_tools = syntax_named(calls["syntax"]), calls["instructions"]
    rows = [row for episode in kept for row in rows_of(episode, syntax, with_tools=with_tools)]
    for image in {image for row in rows for image in row.get("images", ())}:
      (file := path.parent / stored_name(image.sha256)).parent.mkdir(exist_ok=True)
      storage.write_atomic(file, image.to_png())
    for row in (row for row in rows if "images" in row):
      row["images"] = [stored_name(image.sha256) for image in row["images"]]
    storage.write_atomic(path, b"".join(map(storage.json_line, rows)))
  return len(kept)
