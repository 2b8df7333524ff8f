"""A method that acts through its environment is never run as a plainer one without a warning."""

import pytest

import agentrl_jax
from agentrl_jax.config import method_tasks, validation
from agentrl_jax.config.filling import filled
from agentrl_jax.config.loading import flatten
from agentrl_jax.config.schema import SETTINGS
from agentrl_jax.envs import ENVIRONMENTS
from agentrl_jax.methods import METHODS
from experiments.survey_configs import TRIALS
from tests.support import config_with


@pytest.fixture
def warns(caplog):
  def check(name, settings):
    caplog.clear()
    method_tasks.warn_of_another_task(flatten(validation.resolve(config_with(name, settings))))
    return "its own environment" in caplog.text

  return check


@pytest.mark.parametrize("method", method_tasks.NEEDS)
def test_it_is_warned_of_on_another_task_and_not_on_its_own(method, warns):
  assert warns("lookup", f"method={method}")
  assert not warns(TRIALS[method].config, f"method={method}")
  assert all(name in ENVIRONMENTS or name in SETTINGS for name in method_tasks.NEEDS[method])


def test_a_key_or_an_own_environment_may_give_what_it_needs_but_a_held_out_set_does_not(warns):
  questions = "method=toolbox env.name=qa data.train=a.jsonl data.eval=b.jsonl"
  assert warns("lookup", questions) and not warns("lookup", f"{questions} tools.find.results=2")
  assert not warns("lookup", "method=toolbox env.name=own.py:Tools")
  assert warns("lookup", 'method=cloze eval.sets={"masks":{"env.name":"cloze"}}')


def test_no_other_method_is_a_plainer_one_under_a_new_name():
  seen = []
  for method in (name for name in METHODS if name not in method_tasks.NEEDS):
    config = config_with("lookup", f"method={method}")
    values = filled(flatten(config), stored=False) | {"method": None}
    assert values not in seen, method
    seen.append(values)


def test_a_launch_gives_the_warning(tmp_path, caplog):
  agentrl_jax.train(config_with("smoke", "method=toolbox steps=1"), tmp_path)
  assert "agentrl describe toolbox" in caplog.text
