"""This test runs the serving benchmark on a tiny model."""

import sys

import pytest

from benchmarks import serve
from tests import support


@pytest.mark.slow
def test_concurrent_clients_get_the_replies_that_each_would_get_alone(
  tmp_path, monkeypatch, capsys
):
  pytest.importorskip("aiohttp", reason="needs the serve extra")
  support.write_llama(tmp_path, max_position_embeddings=256)
  flags = [f"--model={tmp_path}", "--tokens=6", "--rounds=1", "--alone=1"]
  monkeypatch.setattr(sys, "argv", ["serve", *flags])
  monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
  assert serve.main() == 0
  assert "74 of the 74 replies" in capsys.readouterr().out
