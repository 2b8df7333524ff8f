"""A process frees its compiled programs before they use up its memory mappings."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

import agentrl_jax
from agentrl_jax.runs import memory_maps
from tests import support

LIMIT = Path("/proc/sys/vm/max_map_count")
pytestmark = pytest.mark.skipif(not LIMIT.exists(), reason="needs Linux")

# This leaves room for 400 mappings, and compiles programs that together need more than that.
CROWDED = """
import mmap, pathlib, sys, jax, numpy as np
from agentrl_jax.runs import memory_maps
used = lambda: pathlib.Path("/proc/self/maps").read_bytes().count(b"\\n")
program = jax.jit(lambda x: jax.numpy.tanh(x @ x.T).sum(0).cumsum())
program(np.ones((2, 2)))
taken = [mmap.mmap(-1, 1) for _ in range(int(sys.argv[1]) - used() - 400)]
needed = 0
for rows in range(3, 200):
  memory_maps.free_programs()
  before = used()
  program(np.ones((rows, 2))).block_until_ready()
  if (needed := needed + used() - before) > 500:
    break
print(needed)
"""


@pytest.mark.slow
@pytest.mark.ci
def test_a_process_near_the_real_limit_goes_on_compiling():
  if (limit := int(LIMIT.read_text())) > 100_000:
    pytest.skip("needs a limit that is quick to reach")
  command = [sys.executable, "-c", CROWDED, str(limit)]
  done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
  assert done.returncode == 0, done.stderr
  assert int(done.stdout) > 500


@pytest.mark.parametrize(
  ("used", "several_hosts", "frees"), [(50, False, 0), (51, False, 1), (99, True, 0)]
)
def test_a_run_on_one_host_starts_by_freeing_them_above_half(
  used, several_hosts, frees, tmp_path, monkeypatch
):
  for name, content in (("_LIMIT", "100\n"), ("_MAPPINGS", "a mapping\n" * used)):
    (tmp_path / name).write_text(content)
    monkeypatch.setattr(memory_maps, name, tmp_path / name)
  monkeypatch.setattr(jax.distributed, "is_initialized", lambda: several_hosts)
  monkeypatch.setattr(jax, "clear_caches", clear := mock.Mock())
  monkeypatch.setattr("agentrl_jax.training.run._run", lambda *_: clear.call_count)
  assert agentrl_jax.train(support.smoke(), tmp_path / "run") == frees
