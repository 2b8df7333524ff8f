"""What holds over a whole run, and of the installed package."""

import gc
import re
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest

import agentrl_jax
from agentrl_jax.learner import gradients
from agentrl_jax.training.loop import Loop
from tests import support

ROOT = Path(__file__).parents[2]
LONG = "steps=20 loss.kl_coef=0.1 rollout.temperature=1.5 rollout.slots=4 eval.tasks=10"


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
  """A run's folder, and what was seen on the devices around each of its steps."""
  workdir, step, seen = tmp_path_factory.mktemp("watched"), Loop.step, []

  def watching(self, current, states, start):
    before = jax.tree.map(np.array, states["policy"].full_params)
    result = step(self, current, states, start)
    gc.collect()
    seen.append(
      {
        "policy": before,
        "reference": jax.tree.map(np.array, start),
        "bytes": sum(array.nbytes for array in jax.live_arrays()),
        "programs": gradients.add_gradient._cache_size()
        + gradients.add_logprob_gradient._cache_size(),
      }
    )
    return result

  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(Loop, "step", watching)
    agentrl_jax.train(support.smoke(LONG), workdir)
  return workdir, seen


@pytest.mark.slow
def test_twenty_steps_of_varying_lengths_pile_up_neither_arrays_nor_programs(watched):
  workdir, seen = watched
  assert len({row["spent/tokens"] for row in support.read_rows(workdir / "metrics.jsonl")}) > 5
  assert max(step["bytes"] for step in seen[2:]) <= max(step["bytes"] for step in seen[:2])
  assert len(seen) == 20 and seen[-1]["programs"] <= seen[0]["programs"] + 1


@pytest.mark.slow
def test_the_reference_stays_the_first_policy_while_updates_consume_the_weights(watched):
  first, *_, last = seen = watched[1]
  for step in seen:
    support.assert_trees_close(step["reference"], first["policy"], rtol=0)
  assert not np.array_equal(last["policy"]["embedding"], first["policy"]["embedding"])


def test_an_install_brings_what_tfds_imports_and_not_tensorflow():
  project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
  names = {re.split("[<>=[ ]", line)[0].replace("_", "-") for line in project["dependencies"]}
  assert "importlib-resources" in names and "tensorflow" not in names
