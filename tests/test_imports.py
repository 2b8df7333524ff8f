"""The host's packages load without JAX, so that a mistake in a config is reported at once."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
HOST_PACKAGES = (
  "core text data tools rewards envs analysis memory parts methods config ablation cli"
)
SCRIPT = """
import importlib, pkgutil, sys

def check(after):
  loaded = {"jax", "jaxlib", "flax", "optax", "orbax", "chex"} & set(sys.modules)
  assert not loaded, f"{after} imports {loaded}"

for name in sys.argv[1:]:
  package = importlib.import_module(f"agentrl_jax.{name}")
  check(name)
  for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
    run_models = "cli.cross_playing", "cli.evaluating", "cli.searches", "cli.seating"
    if not module.name.endswith((*run_models, "verifiers_episodes")):  # That needs an extra.
      importlib.import_module(module.name)
      check(module.name)

import agentrl_jax
from agentrl_jax.config import loading, validation
from tests.further_keys import FURTHER_KEYS

assert agentrl_jax.rewards.math_equal("1", "1")
for method in agentrl_jax.methods.METHODS:
  config = agentrl_jax.default_config()
  for text in filter(None, [f"method={method}", FURTHER_KEYS.get(method)]):
    loading.override(config, *text.split("="))
  validation.choose_parts(validation.resolve(config))
  check(method)
for command in ("launch --config=smoke", "ablate --study=tricks"):
  assert agentrl_jax.cli.main([*command.split(), "--config.sede=1"]) == 2
  check(command)
"""


def test_every_host_module_and_method_loads_and_a_misspelt_key_is_reported_without_jax():
  command = [sys.executable, "-c", SCRIPT, *HOST_PACKAGES.split()]
  done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
  assert done.returncode == 0, done.stderr
  launch, ablate = done.stderr.splitlines()
  assert launch == "error: Unknown config key sede. Did you mean seed?"
  assert ablate.startswith("error: ") and ablate.endswith(launch.removeprefix("error:"))


def test_every_folder_of_source_is_a_package_and_so_is_installed():
  folders = {path.parent for path in (ROOT / "agentrl_jax").rglob("*.py")}
  assert ROOT / "agentrl_jax/runs" in folders
  assert not [folder for folder in folders if not (folder / "__init__.py").exists()]


def test_no_bundled_config_or_study_imports_what_a_wheel_lacks():
  files = [*ROOT.glob("configs/*.py"), *ROOT.glob("experiments/studies/*.py")]
  outside = re.compile(r"^(from|import) (experiments|configs|examples|tests)\b", re.MULTILINE)
  assert len(files) > 100 and not [file.name for file in files if outside.search(file.read_text())]
