"""The compilation cache saves compiling, and no state of its files can change or stop a run."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agentrl_jax.runs import compilation_cache
from agentrl_jax.runs.compilation_cache import Store

ROOT = Path(__file__).parents[2]
COUNTING = """
import collections, json, sys, jax, numpy as np
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
{}
print(json.dumps([events["cache_hits"], events["cache_misses"], result]))
"""
# The package `runs` imports nothing, so this takes little more than importing JAX.
SIX_PROGRAMS = """
from agentrl_jax.runs import compilation_cache
compilation_cache.enable()
result = [float(jax.jit(lambda x: (jax.numpy.sin(x) * n).sum())(np.ones(n))) for n in range(1, 7)]
"""
DAMAGES = {
  "truncated": lambda content, other: content[: len(content) // 2],
  "flipped": lambda content, other: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
  "empty": lambda content, other: b"",
  "zeros after a power cut": lambda content, other: content[:500].ljust(len(content), b"\0"),
  "another program": lambda content, other: other,
}


def launch(home, script=SIX_PROGRAMS, **variables):
  """Returns the hits, the misses and the result of a new process, which must print no warning."""
  inherited = {k: v for k, v in os.environ.items() if "CACHE" not in k}
  variables = inherited | {"XDG_CACHE_HOME": str(home)} | variables
  command = [sys.executable, "-c", COUNTING.format(script)]
  done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
  assert (done.returncode, done.stderr) == (0, "")
  return json.loads(done.stdout.splitlines()[-1])


def files(folder):
  return sorted(path for path in folder.rglob("*") if path.is_file())


def test_damaged_programs_are_compiled_again_and_replaced(tmp_path):
  hits, misses, result = launch(tmp_path)
  *paths, sound = files(tmp_path / "agentrl_jax")
  assert (hits, misses, len(paths)) == (0, 6, len(DAMAGES))
  for path, damage in zip(paths, DAMAGES.values(), strict=True):
    path.write_bytes(damage(path.read_bytes(), sound.read_bytes()))
  assert launch(tmp_path) == [1, 5, result]
  assert launch(tmp_path) == [6, 0, result]


@pytest.mark.slow
def test_a_full_disk_or_a_home_that_cannot_be_written_costs_only_the_cache(tmp_path):
  full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
  hits, _, result = launch(tmp_path, full + SIX_PROGRAMS, PYTHONDONTWRITEBYTECODE="1")
  assert hits == 0 and not files(tmp_path)
  (tmp_path / "file").touch()  # Unlike permissions, this also stops root.
  assert launch(tmp_path / "file") == [0, 6, result]


@pytest.mark.slow
def test_a_process_that_is_killed_while_it_writes_leaves_no_program(tmp_path):
  kill = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
  kill += "for limit in resource.RLIMIT_CORE, resource.RLIMIT_FSIZE:\n"
  kill += "  resource.setrlimit(limit, (100, 100))"
  with pytest.raises(AssertionError):
    launch(tmp_path, kill + SIX_PROGRAMS, PYTHONDONTWRITEBYTECODE="1")
  assert [(path.suffix, path.stat().st_size) for path in files(tmp_path)] == [(".partial", 100)]
  assert launch(tmp_path)[:2] == [0, 6]


@pytest.mark.slow
@pytest.mark.ci
def test_the_settings_of_the_user_win_and_importing_changes_nothing(tmp_path):
  launch(tmp_path, JAX_ENABLE_COMPILATION_CACHE="false")
  own = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
  launch(tmp_path, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "a"), **own)
  launch(tmp_path, f"jax.config.update('jax_compilation_cache_dir', '{tmp_path}/b')" + SIX_PROGRAMS)
  launch(tmp_path, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="60")
  assert [path.parent.name for path in files(tmp_path)] == ["a"] * 6
  imported = "from agentrl_jax import cli, train; result = jax.config.jax_compilation_cache_dir"
  assert launch(tmp_path, imported)[2] is None


@pytest.mark.slow
def test_a_run_with_a_warm_cache_compiles_nothing_and_gives_the_same_weights(tmp_path):
  script = (
    "import agentrl_jax, logging; logging.getLogger('agentrl_jax').setLevel('ERROR')\n"
    "config = agentrl_jax.load_config('smoke'); config.log.progress = False\n"
    "result = agentrl_jax.train(config, '{}')['params_sha256']"
  )
  hits, misses, weights = launch(tmp_path, script.format(tmp_path / "cold"))
  assert misses > 10
  assert launch(tmp_path, script.format(tmp_path / "warm")) == [hits + misses, 0, weights]


def test_writers_of_one_key_never_show_a_reader_half_a_file(tmp_path):
  values = [bytes([n]) * 200_000 for n in range(4)]

  def write_and_read(value):
    store = Store(tmp_path / "jaxlib-1", 10**8)
    return all(store.put("key", value) or store.get("key") in values for _ in range(20))

  with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(write_and_read, values))
  assert len(files(tmp_path)) == 1


def test_the_least_recently_used_programs_of_any_version_go_first(tmp_path):
  old, new = (Store(tmp_path / f"jaxlib-{version}", 3000) for version in (1, 2))
  for age, (store, key) in enumerate([(new, "used"), (old, "a"), (new, "b")]):
    store.put(key, bytes(900))
    os.utime(store._path / key, (age, age))
  assert new.get("used") == bytes(900)
  new.put("c", bytes(900))
  new.put("too large", bytes(3000))
  assert [path.name for path in files(tmp_path)] == ["b", "c", "used"]
  for key in range(200):
    new.put(str(key), bytes(key))
    assert sum(path.stat().st_size for path in files(tmp_path)) <= 3000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_machines_differ_by_model_features_and_cores_but_not_by_clock(monkeypatch):
  def name(model="106", flags="avx2", clock="2593.9", cores=2):
    text = f"model\t\t: {model}\ncpu MHz\t\t: {clock}\nflags\t\t: {flags}\n"
    with monkeypatch.context() as patch:
      patch.setattr(Path, "read_text", lambda _: text)
      patch.setattr(os, "sched_getaffinity", lambda _: range(cores))
      return compilation_cache.machine()

  assert name() == name(clock="800.0")
  assert len({name(), name(model="85"), name(flags="avx2 avx512f"), name(cores=1)}) == 4
