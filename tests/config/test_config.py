import ml_collections
import numpy as np
import optax
import pytest

from agentrl_jax import InputError, default_config, load_config
from agentrl_jax.algos import losses
from agentrl_jax.config.identity import as_json
from agentrl_jax.config.loading import bundled, flatten, override
from agentrl_jax.config.schema import SETTINGS
from agentrl_jax.config.validation import resolve
from agentrl_jax.core.parts import Part, Slot
from agentrl_jax.envs import Gridworld
from agentrl_jax.methods import METHODS
from agentrl_jax.models import transformer


def resolved(*overrides, config=None):
  config = config or default_config()
  for text in overrides:
    override(config, *text.split("=", 1))
  return resolve(config)


def test_a_method_fills_what_is_unset_and_an_explicit_value_wins():
  assert resolved().advantage.name == "grpo"
  ppo = resolved("method=ppo")
  assert (ppo.advantage.name, ppo.loss.value_coef) == ("gae", 0.5)
  grpo_again = resolved("advantage.name=grpo", "loss.value_coef=0", "method=ppo")
  assert (grpo_again.advantage.name, grpo_again.loss.value_coef) == ("grpo", 0)


def test_overrides_are_read_by_their_keys_type():
  config = resolved(
    "steps=1e3",
    "loss.kl_coef=1",
    "log.progress=False",
    "model.source=123",
    "env.qa.tools=calculator,my:tool",
    "reward.terms.brevity=a:b",
  )
  assert (config.steps, config.loss.kl_coef, config.log.progress) == (1000, 1.0, False)
  assert (config.model.source, config.env.instructions) == ("123", True)
  assert (config.env.qa.tools, config.reward.terms) == (
    ["calculator", "my:tool"],
    {"brevity": "a:b"},
  )
  own = resolved("env.name=my:Env", "env.options.a=3", "env.options.b=hi", "env.options.c=false")
  assert as_json(own)["env"]["options"] == {"a": 3, "b": "hi", "c": False}


def test_every_key_that_a_method_sets_starts_unset():
  defaults = flatten(default_config())
  assert {defaults[key] for method in METHODS.values() for key in method.settings} == {None}


@pytest.mark.parametrize(
  ("key", "text", "value"),
  [("loss.kl_coef", "1", 1.0), ("learner.epochs", "2", 2), ("filter.void", "true", True)],
)
def test_a_key_that_starts_unset_still_has_a_type(key, text, value):
  assert flatten(default_config())[key] is None
  found = flatten(resolved(f"{key}={text}"))[key]
  assert (found, type(found)) == (value, type(value))
  with pytest.raises(InputError, match=f"{key} must be"):
    resolved(f"{key}=plenty")


def test_objects_are_recorded_with_their_settings():
  config = default_config()
  config.env.name, config.optimizer.schedule = Gridworld(size=9), optax.linear_schedule(0.25, 0, 7)
  recorded = as_json(resolve(config))
  assert "size=9" in recorded["env"]["name"] and "0.25" in recorded["optimizer"]["schedule"]


def test_derived_values_follow_overrides():
  config = default_config()
  config.eval.every = config.get_ref("steps") // 10
  assert resolved("steps=70", config=config).eval.every == 7


def test_a_partial_config_with_numpy_values_and_paths(tmp_path):
  config = ml_collections.ConfigDict({"seed": np.int64(3), "model": {"source": tmp_path}})
  config = resolved("rollout.tasks=2", config=config)
  assert (config.seed, config.model.source, config.rollout.tasks) == (3, str(tmp_path), 2)
  with pytest.raises(InputError, match=r"model\.widht.*model\.width"):
    resolve(ml_collections.ConfigDict({"model": {"widht": 3}}))


@pytest.mark.parametrize(
  ("text", "message"),
  [
    ("stepz=3", "stepz. Did you mean steps"),
    ("learning_rate=1", "optimizer.learning_rate"),
    ("rollout=3", "rollout.tasks"),
    ("steps=-1", "steps must be"),
    ("steps=many", "steps must be"),
    ("seed=True", "seed must be"),
    ("method=grpoo", "method: unknown name 'grpoo'. Use one of grpo, ppo"),
    ("optimizer.learning_rate=1e999", "optimizer.learning_rate must be"),
    ("rollout.temperature=0", "rollout.temperature must be"),
    ("learner.minibatches=3", "learner.minibatches=3 must divide"),
    ("rollout.group_size=1", "rollout.group_size must be 2"),
    ("rollout.wait_for_tools=false", "Set rollout.workers"),
    ("lora.rank=4", "lora.rank adapts a pretrained"),
    ("data.columns.riddle=x", "data.columns must be"),
    ("model.heads=5", "model.heads"),
    ("advantage.name=gae", "loss.value_coef"),
    ("env.name=qa", "data.train is needed"),
    ("data.eval=file", "data.eval is only read"),
    ("loss.kl_coef=1 rollout.top_p=0.8", "cannot be used with rollout.top_k"),
    ("env.name=my:Env env.syntax=hermes", "Set them on your class"),
    ("mesh.data=0", "mesh.data must be"),
  ],
)
def test_mistakes_name_their_key(text, message):
  with pytest.raises(InputError, match=message):
    resolved(*text.split())


@pytest.mark.parametrize("name", bundled("configs"))
def test_bundled_are_valid_and_survive_resolving_twice(name):
  once = resolve(load_config(name))
  assert as_json(resolve(once)) == as_json(once)


@pytest.mark.parametrize(
  ("body", "message"),
  [
    ("x = 1", "must define get_config"),
    (
      "def get_config():\n  c = default_config()\n  c.rollout.taskz = 1",
      'line 4: .*taskz.*Did you mean "tasks"',
    ),
    ("def get_config():\n  c = default_config()\n  c.rolout.tasks = 1", "rolout"),
  ],
)
def test_mistakes_in_a_config_file(tmp_path, body, message):
  (tmp_path / "mine.py").write_text(f"from agentrl_jax import default_config\n{body}")
  with pytest.raises(InputError, match=message):
    load_config(tmp_path / "mine.py")


def test_a_config_that_imports_the_file_beside_it_is_told_of_the_path(tmp_path):
  (tmp_path / "mine.py").write_text("import my_neighbour")
  with pytest.raises(ModuleNotFoundError):
    load_config(tmp_path / "mine.py")
  (tmp_path / "my_neighbour.py").touch()
  with pytest.raises(InputError, match=r"imports my_neighbour.*PYTHONPATH"):
    load_config(tmp_path / "mine.py")


def test_the_names_that_config_allows_are_those_that_exist():
  """Config cannot import them, since it must not start JAX."""
  for key, names in {
    "loss.kl_estimator": losses.KL_ESTIMATORS,
    "loss.importance": losses.IMPORTANCE_WEIGHTS,
    "learner.remat": transformer.KEPT,
  }.items():
    assert SETTINGS[key].rule.description == f"one of {', '.join(names)}"
  for slot in (each for each in SETTINGS.values() if isinstance(each, Slot)):
    for kind in (kind for kind in slot.parts.values() if getattr(kind, "function", "")):
      assert callable(Part.load(kind)), kind
