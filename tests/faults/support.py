"""Runs in processes of their own, which can be killed."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests import support

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
  "PYTHONPATH": str(ROOT),
  "JAX_PLATFORMS": "cpu",
  "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
}


def command(workdir, overrides, config="smoke"):
  flags = [f"--config={config}", f"--workdir={workdir}"]
  flags += [f"--config.{text}" for text in overrides.split()]
  return [sys.executable, "-m", "experiments.launch", *flags]


def start(words):
  streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
  return subprocess.Popen(words, env=os.environ | ENVIRONMENT, **streams)


def finish(words, seconds=300):
  """What went to the standard error, and the exit status."""
  with start(words) as process:
    try:
      return process.communicate(timeout=seconds)[1], process.returncode
    finally:
      process.kill()


def wait_until(condition, process=None):
  deadline = time.monotonic() + 300
  while not condition():
    assert not (process and process.poll() is not None) and time.monotonic() < deadline
    time.sleep(0.002)


def lines_in(path):
  return path.read_bytes().count(b"\n") if path.exists() else 0


def result(workdir):
  """The summary and everything logged, but for timings."""
  paths = [*workdir.glob("*.jsonl"), *workdir.glob("episodes/*")]
  logs = {str(p.relative_to(workdir)): support.read_rows(p) for p in paths}
  for row in logs["metrics.jsonl"]:
    del row["time/rollout"], row["time/update"], row["tokens_per_second"]
  return json.loads((workdir / "summary.json").read_text()), logs


def contents(folder):
  return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
