"""Writes metrics, transcripts and progress bars. On any host but the first, it writes nothing."""

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorboardX
import tqdm

from agentrl_jax.storage import json_line, read_json_lines, write_whole
from agentrl_jax.training import hosts


class MetricsLog:
  """A JSON Lines file and its TensorBoard twin, cut back to the step that a run resumes from."""

  def __init__(self, workdir: Path, name: str, resumed_step: int) -> None:
    self._path = workdir / f"{name}.jsonl"
    self._board: Any = None
    self.by_step = hosts.on_first(lambda: self._open(workdir / "tensorboard" / name, resumed_step))

  def _open(self, board: Path, resumed_step: int) -> dict[int, dict[str, Any]]:
    rows = read_json_lines(self._path)
    by_step = {row["step"]: row for row in rows if row["step"] <= resumed_step}
    write_whole(self._path, b"".join(map(json_line, by_step.values())))
    self._board = tensorboardX.SummaryWriter(
      str(board), purge_step=resumed_step + 1, filename_suffix=f".{resumed_step}", flush_secs=10
    )
    return by_step

  def write(self, step: int, metrics: Mapping[str, float]) -> None:
    finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
    self.by_step[step] = {"step": step, **{name: finite.get(name) for name in metrics}}
    if not hosts.is_first():
      return
    with self._path.open("ab") as file:
      file.write(json_line(self.by_step[step]))
    for name, value in finite.items():
      self._board.add_scalar(name, value, step)

  def close(self) -> None:
    if hosts.is_first():
      self._board.close()


class EpisodeLog:
  def __init__(self, workdir: Path, resumed_step: int) -> None:
    self._folder = workdir / "episodes"
    if not hosts.is_first():
      return
    self._folder.mkdir(exist_ok=True)
    for path in self._folder.glob(f"*-{'[0-9]' * 8}.jsonl"):
      if int(path.stem[-8:]) > resumed_step:
        path.unlink()

  def write(self, split: str, step: int, transcripts: Sequence[Mapping[str, Any]]) -> None:
    if hosts.is_first():
      write_whole(self._path(split, step), b"".join(map(json_line, transcripts)))

  def read(self, split: str, step: int) -> list[dict[str, Any]]:
    return read_json_lines(self._path(split, step))

  def _path(self, split: str, step: int) -> Path:
    return self._folder / f"{split}-{step:08d}.jsonl"


def progress_bar(label: str, done: int, total: int, *, show: bool, unit: str = "step") -> Any:
  return tqdm.tqdm(
    desc=label,
    initial=done,
    total=total,
    unit=unit,
    disable=not show or done == total or not hosts.is_first(),
    leave=unit == "step",
    dynamic_ncols=True,
    mininterval=0.2 if sys.stderr.isatty() else 5,
  )
