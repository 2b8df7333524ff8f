"""Every slot takes a user's part, with settings that the command line can override."""

import dataclasses
import json
import logging
import types
from pathlib import Path

import numpy as np
import pytest

from agentrl_jax import InputError, cli, load_config
from agentrl_jax.algos import AdvantageEstimate
from agentrl_jax.config import loading, validation
from agentrl_jax.config.schema import SETTINGS
from agentrl_jax.core.parts import Slot, settings_of
from agentrl_jax.core.settings import Scope
from agentrl_jax.methods import METHODS, Method
from agentrl_jax.parts import NON_NEGATIVE, Needs, requirements, setting
from agentrl_jax.parts.prms import PRMS
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.parts.tree import Parts
from agentrl_jax.prm import Assessment, ProcessReward, on_turn_ends
from agentrl_jax.prm.protocol import Learned, models_read
from tests import support
from tests.further_keys import FURTHER_KEYS, JUDGED

HERE = Path(__file__).resolve()


@dataclasses.dataclass(frozen=True)
class Scaled:
  """It fits any slot, and returns its setting."""

  scale: float = setting(1.0, NON_NEGATIVE, "What it returns.")

  def __call__(self, *arguments):
    return self.scale


def scaled(*arguments, scale=1.0):
  return scale


def estimator(experience, shift=0.0):
  return shift


@dataclasses.dataclass(frozen=True)
class Discounted:
  gamma: float = setting(1.0, NON_NEGATIVE, "The discount.", "advantage.gamma")
  needs = Needs(group_size=3, environment=("rubric", "difficulty"), models=("reference",))

  def build(self, resources):
    return lambda experience: (self.gamma, resources.env)


@dataclasses.dataclass(frozen=True)
class Flat(ProcessReward):
  bonus: float = 0.0

  def read(self, models, episodes):
    return np.zeros((len(episodes), 1))

  def assess(self, outputs, episode):
    return Assessment(on_turn_ends(episode, [self.bonus] * len(episode.turns)), 0.5)


@dataclasses.dataclass(frozen=True)
class Misspelt(Scaled):
  gamma: float = setting(1.0, NON_NEGATIVE, "The discount.", "advantage.gama")


class Undecorated:
  scale: float = setting(1.0, NON_NEGATIVE, "What it returns.")


class NeedsTeacher(Scaled):
  needs = Needs(models=("teacher",))


MINE = Method("A test", {"advantage.name": Scaled, "advantage.options": {"scale": 3.0}})

# For each slot that takes a function: the other settings that turn it on, and where its part is.
FUNCTION_SLOTS = {
  "advantage.name": ("", lambda parts: parts.estimator),
  "loss.objective": ("", lambda parts: parts.loss.objective),
  "loss.aggregation": ("", lambda parts: parts.loss.aggregation),
  "loss.batch": ("", lambda parts: parts.loss.batch),
  "loss.cov": ("", lambda parts: parts.refinements[0]),
  "filter.custom": ("", lambda parts: parts.filters[0].custom),
  "imitation.name": ("", lambda parts: parts.hooks[0]),
  "optimizer.schedule": ("", lambda parts: parts.learner.optimizer.schedule),
  "curriculum.priority": ("", lambda parts: parts.plan.curriculum.prioritized.priority),
  "guidance.teacher": ("guidance.retries=1", lambda parts: parts.plan.retries.teacher),
  "prm.credit": ("method=prime", lambda parts: parts.prm.credit),
  "prm.judge": ("method=ppr", lambda parts: parts.prm.judge.judge),
  "reward.preference": ("method=spo", lambda parts: parts.reward.named["spo"].prefer),
  "reward.reader": ("method=caprl", lambda parts: parts.reward.named["caprl"].reader),
  "reward.hindsight": ("method=hindsight", lambda parts: parts.reward.named["spo"].hindsight),
  "branching.verifier": ("method=step_dpo", lambda parts: parts.plan.stepwise.verifier),
  "critic.name": ("", lambda parts: parts.critic),
  "memory.writer": ("method=playbook", lambda parts: parts.memory.writer),
  "reward.terms.mine": ("", lambda parts: parts.reward.terms["mine"]),
  "reward.group_terms.mine": ("", lambda parts: parts.reward.group_terms["mine"]),
}


def parts(overrides):
  return support.parts_of(support.smoke(overrides.replace("HERE", str(HERE))))


def test_parts_that_share_a_key_declare_it_alike():
  for each in settings_of(Parts):
    first = SETTINGS[each.key]
    assert (each.default, each.rule) == (first.default, first.rule), each.key
    # An own optimizer affects the cold start, and an own schedule does not. The wider scope holds.
    assert each.scope is first.scope or (each.key, first.scope) == ("optimizer.options", Scope.RUN)


def test_these_tests_cover_every_slot():
  others = {
    "method",
    "prm.name",
    "optimizer.name",
    "env.name",
    "env.qa.tools",
    "env.open_ended.tools",
    "log.metrics",
    "env.team",
    "roles.estimators",
    "memory.name",
  }
  others |= {"env.qa.checker", "env.qa.checkers", "env.agent.run", "env.textarena.opponent"}
  slots = {key for key, each in SETTINGS.items() if isinstance(each, Slot)}
  assert slots == {key.removesuffix(".mine") for key in FUNCTION_SLOTS} | others


@pytest.mark.parametrize("own", ["Scaled", "scaled"])
@pytest.mark.parametrize("key", FUNCTION_SLOTS)
def test_a_slot_takes_a_class_or_a_function_with_options(key, own):
  turned_on, find = FUNCTION_SLOTS[key]
  chosen = f"{turned_on} {key}=HERE:{own}"
  assert find(parts(chosen)).build(None)() == 1
  assert find(parts(f"{chosen} {key.partition('.')[0]}.options.scale=2.5")).build(None)() == 2.5


def test_an_option_replaces_the_field_of_an_instance():
  config = support.smoke()
  config.advantage.name = Scaled(4.0)
  assert support.parts_of(config).estimator.build(None)() == 4
  loading.override(config, "advantage.options.scale", "5")
  assert support.parts_of(config).estimator.build(None)() == 5
  assert config.advantage.name.scale == 4


def test_two_parts_of_one_section_each_get_the_options_that_they_take():
  config = support.smoke("loss.options.scale=2 loss.options.power=3")
  config.loss.objective, config.loss.aggregation = Scaled, lambda mask, turn, power=1: power
  loss = support.parts_of(config).loss
  assert (loss.objective.build(None)(), loss.aggregation.build(None)(0, 0)) == (2, 3)


@pytest.mark.parametrize(
  ("overrides", "message"),
  [
    ("advantage.name=HERE:Scaled advantage.options.scale=-1", "scale must be a number, 0 or more"),
    ("advantage.name=HERE:Scaled advantage.options.scael=1", "scael is not a .* Yours take scale"),
    ("advantage.name=HERE:estimator advantage.options.experience=1", "Yours take shift"),
    ("loss.aggregation=HERE:estimator prm.credit=HERE:estimator method=prime", r"of \(estimator,"),
    ("advantage.name=HERE:Absent", "advantage.name: cannot import"),
    ("advantage.name=HERE:MINE", "is not a function"),
    ("advantage.name=HERE:Discounted rollout.group_size=2", "must be 3 or more: advantage.name"),
    ("advantage.name=HERE:Misspelt", "gamma reads advantage.gama, which is no config key"),
    ("advantage.name=HERE:NeedsTeacher", "can only name 'reference', not 'teacher'"),
    ("advantage.name=absent/mine.py:f", "there is no file /.*absent/mine.py"),
    ("advantage.name=HERE:Undecorated", "decorate it with @dataclasses.dataclass"),
    ("advantage.scale=2", "advantage.options.scale, for a part of your own"),
    ("rollout.n=2", "Did you mean rollout.group_size"),
    ("method=HERE:Scaled", "method must be a name or"),
    ("prm.name=HERE:Scaled", "not a subclass of"),
  ],
)
def test_a_mistake_in_an_own_part_is_named(overrides, message):
  with pytest.raises(InputError, match=message):
    parts(overrides)


@pytest.mark.parametrize(
  "aggregation",
  [
    lambda mask, turn: 1 / mask.sum(),
    lambda mask, turn: np.ones(mask.shape),
    lambda mask, turn: np.where(mask.any(-1, keepdims=True), mask, np.nan),
  ],
  ids=["one number", "masked tokens", "an empty episode"],
)
def test_an_aggregation_with_wrong_weights_is_refused(aggregation):
  config = support.smoke()
  config.loss.aggregation = aggregation
  with pytest.raises(InputError, match="must give a finite weight for each token"):
    support.parts_of(config).loss.build_aggregation(None)


@pytest.mark.parametrize("value", [-1, 2, np.nan])
def test_a_priority_that_is_no_probability_is_refused(value):
  config = support.smoke()
  config.curriculum.priority = lambda rate: value
  with pytest.raises(InputError, match="from 0 to 1"):
    support.parts_of(config).plan.curriculum.prioritized.build(None)


def test_an_own_refinement_cannot_undo_a_mask():
  chosen = parts("rollout.tasks=1")
  resources = types.SimpleNamespace(rollout=chosen.rollout)
  learner = chosen.learner.for_policy(None, chosen.loss, resources)
  groups = [support.group(support.episode([1], [2, 3]), support.episode([1], [4]))]

  def estimate(refine):
    def second_only(experience):
      return AdvantageEstimate(experience.mask * 1.0, trained=np.array([[False], [True]]))

    return learner.prepare_batch(None, None, groups, second_only, refine).targets.advantages[:, :2]

  doubled = estimate(lambda _, before: AdvantageEstimate(before.advantages * 2))
  assert doubled.tolist() == [[0, 0], [2, 0]]
  with pytest.raises(InputError, match=r"loss\.cov must return an AdvantageEstimate"):
    estimate(lambda _, before: before.advantages)


def test_an_own_class_declares_needs_reads_a_built_in_key_and_gets_the_resources():
  chosen = parts("advantage.name=HERE:Discounted advantage.gamma=0.5")
  assert chosen.estimator.build(types.SimpleNamespace(env="env"))(None) == (0.5, "env")
  assert chosen.needs_reference and not parts("advantage.name=HERE:Scaled").needs_reference
  with pytest.raises(InputError, match="needs the environment's `difficulty` method"):
    requirements.check_environment(chosen, chosen.build_environment())


def test_an_own_method_fills_only_the_keys_that_are_unset():
  assert parts("method=HERE:MINE").estimator.build(None)() == 3
  assert parts("method=HERE:MINE advantage.options.scale=7").estimator.build(None)() == 7
  config = support.smoke()
  config.method = Method("A test", {"steps": 1})
  with pytest.raises(InputError, match="A method cannot set steps"):
    validation.resolve(config)


def test_the_terms_of_a_method_and_of_a_config_add_up():
  config = support.smoke()
  config.method, config.reward.terms = Method("", {"reward.terms": {"a": scaled}}), {"b": scaled}
  assert list(support.parts_of(config).reward.terms) == ["a", "b"]


def test_a_callable_object_is_not_built():
  config = support.smoke()
  config.advantage.name = type("Grader", (Scaled,), {"build": lambda self: 1 / 0})()
  assert support.parts_of(config).estimator.build(None)() == 1


def test_a_scorer_does_not_need_the_optimizer():
  config = support.smoke()
  config.optimizer.name = "lion"  # A run's config.json describes `optax.lion` like this.
  stored = validation.choose_parts(validation.resolve(config, stored=True), stored=True)
  assert stored.learner.scorer("decoder", stored.rollout).max_policy_tokens == 256


def test_an_own_prm_and_optimizer_get_their_options(chatml):
  chosen = parts(
    "prm.name=HERE:Flat prm.options.bonus=0.25 optimizer.name=optax:sgd "
    "optimizer.options.momentum=0.5"
  )
  resources = LoopResources(chosen.build_environment(), chatml, None, None, None)
  assert chosen.prm.build(resources).bonus == 0.25 and not chosen.learns_prm
  sgd = chosen.learner.optimizer.build().transformation(0.1)
  first, state = sgd.update(np.float32(1), sgd.init(np.float32(0)))
  np.testing.assert_allclose([first, sgd.update(np.float32(1), state)[0]], [-0.1, -0.15], 1e-6)


@pytest.mark.parametrize("name", [name for name, kind in PRMS.parts.items() if kind])
def test_a_prm_declares_what_its_class_does(name):
  judge = "prm.judge=HERE:scaled" * (name in JUDGED)
  judge += "prm.classifier=x" * (name == "classifier")
  chosen = parts(f"prm.name={name} {judge}")
  kind = chosen.prm.load()
  assert chosen.learns_prm == issubclass(kind, Learned)
  assert chosen.prm.reads_gold == kind.reads_gold()
  assert chosen.needs_reference == ("reference" in models_read(kind))


def unread(overrides):
  return validation.unread_keys(validation.resolve(support.smoke(overrides)))


@pytest.mark.parametrize(
  ("overrides", "reader"),
  [
    ("advantage.lam=0.5", "method=ppo"),
    ("loss.tau=1", "loss.objective=mirror_descent"),
    ("loss.kl_estimator=k2", "loss.kl_coef=0.1"),
    ("loss.importance_cap=3", "rollout.staleness=1"),
    ("data.columns.answer=a", "cold_start.data=a.jsonl"),
    ("prm.beta=1", "method=oprl"),
    ("branching.chance=0.1", "method=arpo"),
    ("reward.overlong_share=0.9", "method=dapo"),
    ("env.bandit.arms=5", "env.name=bandit env.search.hops=2"),
    ("advantage.options.scale=2", f"advantage.name={HERE}:Scaled"),
  ],
)
def test_a_key_is_unread_until_a_part_reads_it(overrides, reader):
  key = overrides.partition("=")[0].removesuffix(".scale").removesuffix(".answer")
  assert unread(overrides) == [key]
  assert key not in unread(f"{overrides} {reader}")


def test_the_cold_start_and_the_call_syntax_may_be_unread():
  rate, size = "cold_start.learning_rate", "cold_start.batch_size"
  assert unread("cold_start.steps=0") == [size, rate]
  assert unread("cold_start.steps=0 method=sasr") == [rate]
  assert unread("env.syntax=hermes") == []
  assert unread("env.syntax=hermes env.name=sokoban env.search.hops=2") == ["env.syntax"]


def test_no_bundled_config_or_method_has_an_unread_key():
  files = "data.train=a.csv data.eval=a.csv".split()
  for name in loading.bundled("configs"):
    config = load_config(name)
    if name.startswith(("gsm8k_calculator", "qwen3", "verl_tool")):
      for each in files:
        loading.override(config, *each.split("="))
    assert validation.unread_keys(validation.resolve(config)) == [], name
  more = FURTHER_KEYS | {"spo": f"reward.preference={HERE}:scaled"}
  more |= dict.fromkeys(("backward_correction", "forward_correction"), "reward.false_negative=0.1")
  for name in METHODS:
    assert unread(f"method={name} {more.get(name, '')}") == [], name


def test_a_config_file_is_told_how_to_set_an_option(tmp_path):
  lines = "def get_config():", "  config = default_config()", "  config.env.options.size = 4"
  (file := tmp_path / "mine.py").write_text("\n".join(["from agentrl_jax import *", *lines]))
  with pytest.raises(InputError, match=r'line 4: .* config\.env\.options\["size"\] = 4'):
    load_config(file)


OWN_CONFIG = """
import dataclasses
import numpy as np
from agentrl_jax import load_config
from agentrl_jax.algos import AdvantageEstimate
from agentrl_jax.envs import Environment, Feedback

@dataclasses.dataclass(frozen=True)
class Echo(Environment):
  greeting: str = "hello"

  def reset(self, task):
    return task.data["word"], f"{self.greeting} {task.data['word']}"

  def step(self, word, action, rng):
    won = action.strip() == word
    return word, Feedback(reward=float(won), done=True, success=won)

  def oracle(self, word):
    return word

def constant(experience, value=0.0):
  return AdvantageEstimate(value * np.asarray(experience.mask, np.float32))

def get_config():
  config = load_config("smoke")
  config.env.name, config.env.search.hops = Echo, 2
  config.advantage.name = constant
  config.loss.aggregation = lambda mask, turn: mask / 8
  config.steps, config.cold_start.steps, config.log.progress = 1, 2, False
  return config
"""


def test_a_run_of_own_parts_trains_and_is_evaluated_and_played(
  tmp_path, monkeypatch, capsys, caplog
):
  monkeypatch.chdir(tmp_path)
  Path("mine.py").write_text(OWN_CONFIG)
  Path("words.csv").write_text("word\nred\nblue\ngreen\npink\n")
  settings = "data.train=words.csv data.eval=words.csv env.options.greeting=repeat"
  settings += " env.name=mine.py:Echo advantage.options.value=0.75"
  settings += " optimizer.name=optax:lion advantage.lam=0.3"
  flags = [f"--config.{each}" for each in settings.split()]
  with caplog.at_level(logging.WARNING):
    assert cli.main(["launch", "--config=mine.py", "--workdir=run", *flags]) == 0
  assert "advantage.lam has no effect. It is only read with advantage.name=gae/" in caplog.text
  [first, *_] = support.read_rows(next(Path("run/episodes").glob("train*.jsonl")))
  assert set(first["turns"][0]["advantages"]) == {0.75}
  capsys.readouterr()

  monkeypatch.chdir("run")  # The relative paths are those of the launch.
  assert cli.main(["eval", ".", "--json", "--samples=1"]) == 0
  assert json.loads(capsys.readouterr().out)["tasks"] == 4
  assert cli.main(["play", "."]) == 0
  assert "repeat red" in capsys.readouterr().out
  assert cli.main(["play", "--workdir=.", "--config.env.options.greeting=say"]) == 0
  assert "say red" in capsys.readouterr().out
