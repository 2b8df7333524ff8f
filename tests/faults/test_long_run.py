import json

import pytest

from tests import support
from tests.faults.support import command, finish

pytestmark = [pytest.mark.slow, pytest.mark.faults]

CONFIG = """
import os, pathlib, shutil
import jax
import agentrl_jax

compilations = []
jax.monitoring.register_event_duration_secs_listener(
  lambda event, seconds, **_: "backend_compile" in event and compilations.append(event)
)

def size(folder):
  return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

def probe(groups, step):
  if step.number % 250 == 0:
    run = pathlib.Path(__file__).with_name("run")
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    step.metrics.update(
      compilations=len(compilations),
      descriptors=len(os.listdir("/proc/self/fd")),
      threads=len(os.listdir("/proc/self/task")),
      memory=pages * os.sysconf("SC_PAGESIZE"),
      kept=size(run / "checkpoints") + size(run / "episodes"),
      disk=size(run),
    )
  return groups

def get_config():
  config = agentrl_jax.load_config("smoke")
  config.filter.custom = probe
  return config
"""
SETTINGS = "steps=5000 method=oprl replay.per_task=2 curriculum.pool=64 loss.kl_coef=0.05"
SETTINGS += " checkpoint.every=25 eval.every=25 log.keep=20 log.progress=false"


def test_five_thousand_steps_hold_everything_flat(tmp_path, count):
  (tmp_path / "config.py").write_text(CONFIG)
  message, status = finish(command(tmp_path / "run", SETTINGS, tmp_path / "config.py"), 3000)
  assert status == 0, message
  probes = [row for row in support.read_rows(tmp_path / "run/metrics.jsonl") if "memory" in row]
  early, last = probes[3], probes[-1]
  names = "step compilations descriptors threads memory kept disk".split()
  for row in (early, probes[9], last):
    count(
      "step {:.0f}: {:.0f} compilations, {:.0f} descriptors, {:.0f} threads, {:,.0f} bytes in "
      "memory, {:,.0f} of checkpoints and transcripts, {:,.0f} on disk".format(*map(row.get, names))
    )
  assert last["step"] == 5000 and early["compilations"] > 0
  assert last["compilations"] == probes[9]["compilations"]
  assert last["descriptors"] <= early["descriptors"] and last["threads"] <= early["threads"] + 2
  assert last["memory"] < 1.03 * early["memory"] and last["kept"] < 1.2 * early["kept"]
  assert last["disk"] - early["disk"] < 3000 * 4000  # Only the logs grow, by a line a step.
  assert len(list(tmp_path.glob("run/episodes/*"))) == 2 * 21
  assert json.loads((tmp_path / "run/summary.json").read_text())["steps"] == 5000
