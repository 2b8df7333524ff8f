"""`log.profile_steps` writes a trace of the chosen steps, and can never cost the run."""

import gzip
import json

import jax
import pytest

import agentrl_jax
from agentrl_jax.runs import profiling
from tests.support import parts_of, smoke


@pytest.mark.slow
def test_a_resumed_run_traces_the_chosen_step_with_its_sampling_and_update(tmp_path):
  agentrl_jax.train(smoke("cold_start.steps=0 steps=1"), tmp_path)
  agentrl_jax.train(smoke("cold_start.steps=0 steps=4 log.profile_steps=3"), tmp_path)
  (file,) = (tmp_path / "profile").rglob("*.trace.json.gz")
  assert file.is_relative_to(tmp_path / "profile/3")
  events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
  (sampling,), (update,) = (
    [e for e in events if e.get("name") == n] for n in ("sampling", "update")
  )
  assert sampling["ts"] + sampling["dur"] <= update["ts"]
  assert any("hlo_op" in event.get("args", {}) for event in events)


def test_a_step_that_fails_ends_its_trace_and_a_trace_that_fails_only_warns(tmp_path, caplog):
  with pytest.raises(RuntimeError, match="the step"), profiling.tracing(tmp_path, 1, [1]):
    raise RuntimeError("the step")
  assert list(tmp_path.rglob("*.xplane.pb")) and not caplog.text
  with jax.profiler.trace(tmp_path / "own"), profiling.tracing(tmp_path, 2, [2]):
    assert "no trace of step 2" in caplog.text


@pytest.mark.parametrize("steps", ["0", "1,4", "first", "[1.5]"])
def test_a_step_that_the_run_does_not_have_is_refused(steps):
  with pytest.raises(agentrl_jax.InputError, match=r"log\.profile_steps"):
    parts_of(smoke(f"steps=3 log.profile_steps={steps}"))


def test_several_steps_can_be_given_with_commas():
  assert parts_of(smoke("log.profile_steps=1,3")).log.profile_steps == [1, 3]
