"""These tests run each command in the docs' `sh` blocks, at the smallest size."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import agentrl_jax
from agentrl_jax import cli
from tests import support
from tests.test_docs import PAGES, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.ci]

LEFT_OUT = {
  r"pip install|gsm8k|svamp|SmolLM2|smolvlm": "needs a download",
  r"env\.openenv\.url": "needs a server, and tests/envs runs one",
  r"env\.verifiers\.taskset": "needs a taskset, and tests/envs has one",
  r"qwen3": "needs an accelerator, or its compiler",
  r"gs://|gcloud": "needs a cloud project, and tests/buckets has a fake bucket",
  r"agentrl doctor": "takes a minute, and tests/doctor runs it",
  r"agentrl serve": "runs until it is stopped, and tests/serving runs it",
  r"agentrl eval http|teacher\.jsonl|rollout\.endpoint": "needs a server, and tests/cli runs one",
  r"--pilot": "makes many runs, and tests/ablation runs it",
  r"experiments\.document": "rewrites the docs",
}
SMALL = "model.layers=1 model.width=32 model.mlp_width=64 learner.micro_batch_tokens=256 steps=1"
SMALL += " cold_start.steps=2 cold_start.batch_size=8 rollout.tasks=4 rollout.group_size=4"
MORE_FLAGS = {
  "launch": [f"--config.{text}" for text in f"{SMALL} eval.tasks=4".split()],
  "check": ["--tasks=4"],
  "eval": ["--tasks=4"],
}


def commands_of(page):
  for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
    yield from [block] if block.startswith("export") else block.replace("\\\n", "").splitlines()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
  """This makes the runs that the pages call runs/NAME and runs/OTHER."""
  folder = tmp_path_factory.mktemp("runs")
  agentrl_jax.train(support.smoke("method=ppo prm.name=oprl"), folder / "NAME")
  assert cli.main(["export", str(shutil.copytree(folder / "NAME", folder / "OTHER")), "--prm"]) == 0
  return folder


def in_a_shell(script):
  with socket.socket() as free:
    free.bind(("127.0.0.1", 0))
    script = script.replace(":29500", f":{free.getsockname()[1]}")
  variables = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
  variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
  variables |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
  done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
  assert done.returncode == 0 and "Held-out success" in done.stdout, done.stderr


def in_this_process(command):
  words = shlex.split(command.replace("python -m experiments.", "agentrl "), comments=True)
  assert words[0] == "agentrl", f"Teach this test to run: {command}"
  more = MORE_FLAGS.get(words[1], [])
  if words[1] == "ablate":  # The last run alone for a quick look, and none of a whole study.
    quick = "--seeds=1" in words
    more = (
      [*MORE_FLAGS["launch"], "--shard=999/1000", "--workers=1"] if quick else ["--shard=0/1000"]
    )
  more = [flag for flag in more if f"{flag.partition('=')[0]}=0" not in words]  # Off stays off.
  assert cli.main([*words[1:], *more]) == 0, command


# tests/test_tutorial.py runs the tutorial's commands, and checks what they write.
@pytest.mark.parametrize(
  "page", [p for p in PAGES if p.stem != "tutorial"], ids=lambda page: page.name
)
def test_its_commands_run(page, runs, tmp_path, monkeypatch):
  def no_input(prompt):
    raise EOFError

  shutil.copytree(runs, tmp_path / "runs")
  for folder in ("configs", "examples", "experiments"):
    shutil.copytree(ROOT / folder, tmp_path / folder)
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr("builtins.input", no_input)
  monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
  monkeypatch.setenv("JAX_PLATFORMS", "cpu")
  for command in commands_of(page):
    if not any(re.search(pattern, command) for pattern in LEFT_OUT):
      (in_a_shell if "JAX_" in command else in_this_process)(command)
