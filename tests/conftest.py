import os

import jax
import pytest

from agentrl_jax.text.chat import ChatFormat
from tests import support

if os.environ.get("JAX_PLATFORMS") == "cuda":  # Tests that need several devices then skip.
  os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
  jax.config.update("jax_default_matmul_precision", "highest")
else:
  jax.config.update("jax_platforms", "cpu")
  jax.config.update("jax_num_cpu_devices", 8)
  # The models here are so small that compiling takes far longer than running.
  jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def chatml():
  return ChatFormat(support.byte_level_tokenizer(), support.CHATML)


@pytest.fixture(scope="session")
def smollm():
  """The name of a real checkpoint, once its files are at hand."""
  import huggingface_hub

  name = "HuggingFaceTB/SmolLM2-135M-Instruct"
  try:
    huggingface_hub.snapshot_download(
      name, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]
    )
  except Exception as error:
    pytest.skip(f"cannot download {name}: {type(error).__name__}")
  return name


@pytest.fixture(scope="session")
def transformers():
  torch = pytest.importorskip("torch", reason="needs the parity extra")
  torch.set_num_threads(1)  # On several, MKL's first cos or sin can be wrong by 1e-4.
  return pytest.importorskip("transformers", reason="needs the parity extra")
