import importlib.util
import math
import subprocess
import sys

import jax
import pytest

from agentrl_jax import InputError
from agentrl_jax.models.shapes import SHAPES
from agentrl_jax.models.transformer import abstract_params
from agentrl_jax.training.memory_estimate import fit
from agentrl_jax.training.topology import tpu_slice
from tests import support


@pytest.mark.slow
@pytest.mark.ci
def test_the_sums_by_hand_from_a_config_file_alone(tmp_path):
  support.write_llama(tmp_path)
  for name in ("model.safetensors", "tokenizer.json"):
    (tmp_path / name).unlink()
  overrides = f"model.source={tmp_path} model.dtype=bfloat16 mesh.fsdp=2 method=prime"
  result = fit(support.parts_of(support.smoke(overrides)), jax.devices(), capacity=10**6)
  matrices, table, vectors = 2 * 16 * (2 * 32 + 2 * 16 + 3 * 24), 320 * 16, 6 * 16 + 1
  sampling, updating = result.phases["Sampling"], result.phases["Updating"]
  weights = 4 * ((matrices + table) // 2 + vectors)
  assert updating["weights"] == updating["gradient"] == updating["reference"] == weights
  assert updating["Adam's moments"] == 2 * weights + 4
  assert updating["the PRM and its moments"] == 3 * weights + 4
  assert sampling["the sampler's weights"] == matrices + 2 * table + 4 * vectors
  # 16 slots of 256 tokens and a page, in 2 layers; a device has one head's keys and values.
  assert sampling["KV cache"] == 16 * (256 + 16) * 2 * (2 * 8 * 2)
  assert result.peak > 10**6 and "does not fit" in str(result)


@pytest.mark.parametrize(
  ("name", "count"), [("0.6B", 596_049_920), ("1.7B", 1_720_574_976), ("8B", 8_190_735_360)]
)
def test_the_bundled_shapes_have_the_published_sizes(name, count):
  like = abstract_params(support.decoder(architecture=SHAPES[f"Qwen/Qwen3-{name}"]))
  value_head = like["value_head"].size + 1
  assert sum(math.prod(x.shape) for x in jax.tree.leaves(like)) == count + value_head


@pytest.mark.parametrize("topology", ["v5e-8", "h100:2x4", "v5e:0x4"])
def test_a_wrong_topology_is_explained(topology):
  with pytest.raises(InputError, match="must be like v5e:2x4"):
    tpu_slice(topology)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")
@pytest.mark.parametrize(
  ("name", "topology"), [("qwen3_v5e", "v5e:2x4"), ("qwen3_v5e_pod", "v5e:8x8")]
)
def test_the_tpu_configs_compile_and_fit(name, topology):
  script = "import sys, agentrl_jax.cli; sys.exit(agentrl_jax.cli.main())"
  command = [sys.executable, "-c", script, "fit", f"--config={name}", f"--topology={topology}"]
  done = subprocess.run(command, capture_output=True, text=True, check=True)
  assert (
    "pallas attention to learn and pallas to sample" in done.stdout and "It fits" in done.stdout
  )
