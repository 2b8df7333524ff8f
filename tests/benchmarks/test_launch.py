"""These tests run the launch benchmark on checkouts whose command only pretends to train."""

import json
import sys

import pytest

from benchmarks import launch

COMMAND = """
import json, os, pathlib, subprocess, sys

def main():
  workdir = pathlib.Path(sys.argv[-1].removeprefix("--workdir="))
  cache = pathlib.Path(os.environ["XDG_CACHE_HOME"], "agentrl_jax")
  assert sys.argv[2].endswith("configs/smoke.py") and sys.argv[3] == "--config.steps=1"
  assert "JAX_COMPILATION_CACHE_DIR" not in os.environ and (cache.parent / "models").is_dir()
  is_warm = cache.exists()
  if {caches}:
    cache.mkdir(exist_ok=True)
    (cache / "program").touch()
  subprocess.run([sys.executable, "-c", "import time\\nwhile time.process_time() < 0.1: pass"])
  workdir.mkdir()
  (workdir / "summary.json").write_text(json.dumps(dict(success_after=int(is_warm))))
"""


def checkout(root, *, caches):
  (root / "agentrl_jax/cli").mkdir(parents=True)
  (root / "agentrl_jax/__init__.py").touch()
  (root / "agentrl_jax/cli/__init__.py").write_text(COMMAND.format(caches=caches))
  return root


def test_each_checkout_starts_cold_and_its_children_count(tmp_path, monkeypatch, capsys):
  for name in ("models", "agentrl_jax"):
    (tmp_path / "cache" / name).mkdir(parents=True)
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
  monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
  monkeypatch.setattr(launch, "CHECKOUT", checkout(tmp_path / "new", caches=True))
  old = checkout(tmp_path / "old", caches=False)
  flags = "--config=smoke", "--config.steps=1", f"--against={old}", "--json"
  monkeypatch.setattr(sys, "argv", ["launch", *flags])
  launch.main()
  result = json.loads(capsys.readouterr().out.splitlines()[-1])
  ours, [other] = result["ours"], result["other"].values()
  assert [each["success"] for each in (ours["cold"], ours["warm"], other)] == [0, 1, 0]
  assert other["cpu_seconds"] >= 0.1
  ratio = ours["warm"]["cpu_seconds"] / other["cpu_seconds"]
  assert result["cpu_ratios"]["warm"] == pytest.approx(ratio, abs=1e-3)
  assert {path.name for path in (tmp_path / "cache").rglob("*")} == {"models", "agentrl_jax"}


@pytest.mark.parametrize("flag", ["--against=nowhere", "--config=absent", "--workdir=runs"])
def test_a_bad_flag_is_refused_before_any_launch(flag, monkeypatch, capsys):
  monkeypatch.setattr(sys, "argv", ["launch", flag])
  with pytest.raises(SystemExit, match="2"):
    launch.main()
  assert flag.partition("=")[2] in capsys.readouterr().err.splitlines()[-1]
