import pytest

from benchmarks.workloads import Workload
from tests import support


@pytest.mark.slow
@pytest.mark.ci
def test_the_environment_and_the_agent_are_timed_on_equal_work(tmp_path):
  pytest.importorskip("openai", reason="needs the agents extra")
  from benchmarks import agent

  support.write_llama(tmp_path)
  workload = Workload(("ab",), group_size=2, turn_tokens=4, turns=3, observation="more")
  result = agent.measure(workload, str(tmp_path), steps=1)
  for times in (result["environment"], result["agent"]):
    assert 0 < times["sampling_seconds"] < times["seconds"]
