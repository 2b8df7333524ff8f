"""Times loading a tenth of a million rows and a million, each in a process of its own."""

import argparse
import csv
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet

from agentrl_jax.data.questions import read_questions
from agentrl_jax.tools import CorpusSearch

_WORDS, _VOCABULARY = 40, 200_000  # In a question or a passage, and in all.
_FILES = ("tasks.jsonl", "tasks.csv", "tasks.parquet", "corpus.jsonl")


def _write(folder: Path, count: int) -> None:
  """Words follow Zipf's law, as in real text."""
  rng, words = np.random.default_rng(0), [f"w{number:x}" for number in range(_VOCABULARY)]
  ranks = (_VOCABULARY ** rng.random((count, _WORDS))).astype(int) - 1
  texts = [" ".join(map(words.__getitem__, row.tolist())) for row in ranks]
  rows = [{"question": text, "answer": number} for number, text in enumerate(texts)]
  (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
  with (folder / "tasks.csv").open("w", newline="") as file:
    csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
  pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "tasks.parquet")
  (folder / "corpus.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))


def _peak_bytes() -> int:
  return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10 * (sys.platform != "darwin")


def _load(path: Path) -> tuple[float, int]:
  before, started = _peak_bytes(), time.perf_counter()
  (CorpusSearch if path.stem == "corpus" else read_questions)(str(path))
  return time.perf_counter() - started, _peak_bytes() - before


def _apart(function: Callable[..., Any], *args: Any) -> Any:
  with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    return pool.submit(function, *args).result()


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--rows", type=int, default=1_000_000)
  rows = parser.parse_args().rows
  for count in (rows // 10, rows):
    with tempfile.TemporaryDirectory() as folder:
      _apart(_write, Path(folder), count)
      for path in (Path(folder, name) for name in _FILES):
        seconds, peak = _apart(_load, path)
        print(
          f"{path.name}: {count:,} rows, {path.stat().st_size / 1e6:.0f} MB, {seconds:.1f} s, "
          f"{peak / 1e6:,.0f} MB more at peak",
          flush=True,
        )


if __name__ == "__main__":
  main()
