import contextlib
import http.server
import json
import os
import shutil
import tempfile
import threading
import time
import types
from unittest import mock

import jax
import pytest

from agentrl_jax.analysis import figures
from agentrl_jax.core import deadlines
from agentrl_jax.runs import memory_maps
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.tools import Python
from tests import support

if os.environ.get("JAX_PLATFORMS") == "cuda":  # Tests that need several devices then skip.
  os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
  jax.config.update("jax_default_matmul_precision", "highest")
else:
  jax.config.update("jax_platforms", "cpu")
  jax.config.update("jax_num_cpu_devices", 8)
  # The models here are so small that compiling takes far longer than running.
  jax.config.update("jax_disable_most_optimizations", True)
  # XLA's older code generator compiles them in half the time. An unknown flag would end the
  # process, so only the version on which this was measured gets it.
  if jax.__version_info__[:2] == (0, 10):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_configure(config):
  """Workers and subprocesses compile the same small functions, so they share a new cache.

  Naming a folder also keeps every test out of the cache in the user's home.
  """
  if not hasattr(config, "workerinput"):
    folder = tempfile.TemporaryDirectory(prefix="jax-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
  jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
  jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="module", autouse=True)
def free_programs():
  """A worker compiles enough to run out of memory mappings. It frees them earlier than a run would,
  so that this happens between files, and not within a test that counts compilations."""
  memory_maps.free_programs(above=0.2)


@pytest.fixture(scope="session", autouse=True)
def draw():
  """Every run writes a report, and drawing it takes longer than many a test."""
  with mock.patch.object(figures, "draw", wraps=figures.draw, return_value="<svg/>") as draw:
    yield draw


@pytest.fixture
def real_figures(draw):
  draw.return_value = mock.DEFAULT
  yield
  draw.return_value = "<svg/>"


@pytest.fixture(scope="session")
def chatml():
  return ChatFormat(support.byte_level_tokenizer(), support.CHATML)


@pytest.fixture
def python():
  """Makes sandboxed Python tools."""
  if not shutil.which("bwrap"):
    pytest.skip("needs bubblewrap")
  made = []
  yield lambda **settings: made.append(Python(**settings)) or made[-1]
  for tool in made:
    tool.close()


@pytest.fixture
def serve(monkeypatch):
  """Starts a server on loopback. `answer(route, body)` gives a JSON value, bytes or a status.

  It may also give (status, headers, body). The client's waits take no time, and are in `waits`.
  """
  servers, waits = [], []
  clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + sum(waits))
  monkeypatch.setattr("agentrl_jax.tools.http.time", clock)
  monkeypatch.setattr(deadlines, "pause", waits.append)

  def start(answer, port=0):
    class Handler(http.server.BaseHTTPRequestHandler):
      def do_POST(self):
        start.headers = self.headers
        reply = answer(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        status = reply if isinstance(reply, http.HTTPStatus) else 200
        status, headers, reply = reply if isinstance(reply, tuple) else (status, {}, reply)
        # A client may have timed out. Printing that traceback parses source, which in Python 3.11
        # breaks a parse that another thread has under way.
        with contextlib.suppress(ConnectionError):
          self.send_response(status)
          for header in headers.items():
            self.send_header(*header)
          self.end_headers()
          self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

      def log_message(self, *_):
        pass

    servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"

  def stop():
    while servers:
      servers[-1].shutdown()
      servers.pop().server_close()

  start.stop, start.waits = stop, waits
  yield start
  stop()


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


@pytest.fixture
def optimized():
  """This compiles as a user's run does. The suite's unoptimized code adds the softmax's 49,152
  terms one by one, which loses 2e-4 to rounding."""
  before = jax.config.read("jax_disable_most_optimizations")
  jax.config.update("jax_disable_most_optimizations", False)
  yield
  jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="session")
def transformers():
  torch = pytest.importorskip("torch", reason="needs the parity extra")
  torch.set_num_threads(1)  # On several, MKL's first cos or sin can be wrong by 1e-4.
  return pytest.importorskip("transformers", reason="needs the parity extra")


@pytest.fixture
def count(record_property):
  """Takes a line for the summary of `pytest -m faults`."""
  return lambda line: record_property("count", " ".join(line.split()))


def pytest_terminal_summary(terminalreporter, config):
  if config.option.markexpr == "faults":
    terminalreporter.section("faults")
    reports = (r for kind in ("passed", "failed") for r in terminalreporter.stats.get(kind, ()))
    for report in sorted(reports, key=lambda report: report.location[:2]):
      for _, line in report.user_properties:
        terminalreporter.line(f"{report.outcome}: {line}")
