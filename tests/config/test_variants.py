"""These tests cover the keys that hold variants of a config: members, sets and phases."""

import json
import shlex

import pytest

from agentrl_jax import InputError, default_config
from agentrl_jax.config import identity, validation
from agentrl_jax.config.loading import flatten, override
from agentrl_jax.envs import Gridworld
from agentrl_jax.parts.phases import Span, spans_of
from agentrl_jax.parts.requirements import Environments

TWO = "mixture.members.a.env.name=lookup mixture.members.b.env.name=locks rollout.max_turns=16"


def resolved(overrides="", **keys):
  config = default_config()
  config.update(keys)
  for text in shlex.split(overrides):
    override(config, *text.split("=", 1))
  return validation.resolve(config)


def parts_of(overrides="", **keys):
  return validation.choose_parts(resolved(overrides, **keys))


def name_of(overrides="", **keys):
  return identity.Identity(resolved(overrides, **keys)).names()[0]


def test_a_phase_is_filled_by_its_own_method_and_an_explicit_value_still_wins():
  phases = [{"steps": 2, "method": "ppo"}, {"optimizer": {"learning_rate": 0.1}, "method": "oprl"}]
  config = resolved("loss.clip_low=0.05", method="dapo", phases=phases)
  first, second = validation.choose_parts(config).phases
  for phase, alone in ((first, "method=ppo"), (second, "method=oprl optimizer.learning_rate=0.1")):
    expected = parts_of(f"loss.clip_low=0.05 checkpoint.best= {alone}")
    assert phase == expected
  assert flatten(validation.resolve(config)) == flatten(config)


def test_the_command_line_reaches_inside_variants_by_each_keys_type():
  parts = parts_of(
    f"{TWO} mixture.members.a.env.lookup.keys=1e1 mixture.weights.b=[(0,1),(5,2)] "
    "phases.0.steps=3 phases.1.mixture.members.a.env.lookup.letters=2 phases.1.mixture.weights.a=0 "
    "eval.sets.x.env.name=qa eval.sets.x.data.eval=123 eval.sets.y.env.locks.cues=3"
  )
  mixture = parts.phases[1].build_environment()
  assert (mixture.envs["a"].keys, mixture.envs["a"].letters) == (10, 2)
  assert mixture.weights == {"a": 0, "b": [(0, 1), (5, 2)]}
  assert not parts.eval_sets["x"].members and parts.eval_sets["x"].env.data.eval == "123"
  assert parts.eval_sets["y"].build_environment().envs["b"].cues == 3


def test_an_environment_that_the_members_replace_is_warned_of(caplog):
  validation.warn_of_unread(validation.unread_keys(resolved(f"{TWO} env.name=bandit")))
  assert "env.name has no effect. A mixture's members each set it." in caplog.text


def test_a_member_of_your_own_need_not_take_the_built_in_ones_keys():
  config = default_config()
  config.env.instructions = True
  own = {"env.name": Gridworld, "env.options.walls": 0}
  config.mixture.members = {"own": own, "plain": {"env.name": "lookup"}}
  mixture = validation.choose_parts(validation.resolve(config)).build_environment()
  assert mixture.envs["own"].walls == 0 and mixture.envs["plain"].instructions


@pytest.mark.parametrize(
  ("overrides", "message"),
  [
    ("phases.0.model.width=32", "phases.0: A phase cannot change model.width, since the policy"),
    ("phases.0.eval.tasks=3", "scores must be comparable"),
    ("phases.0.optimizer.name=optax:lion", "one optimizer's state"),
    ("phases.0.reset_optimiser=true", "Did you mean reset_optimizer"),
    ("phases.0.reset_reference=3", "true or false"),
    ("phases.0.method=ppo phases.1.method=grpo", "phases.0 needs `steps`"),
    ("phases.0.steps=2 phases.1.steps=3", "5 steps in all, but steps=100"),
    ("phases.1.steps=3", "the next to add is phases.0"),
    ("phases=3", "a list of dicts"),
    ("phases.0.steps=2 phases.1.rollout.group_size=1", "phases.1: rollout.group_size must be 2"),
    ("phases.0.method=ppo eval.search.method=majority", "Search afterwards"),
    ("method=prime prm.source=x phases.0.method=oprl", "phases.0 starts a new PRM"),
    ("phases.0.steps=1 phases.1.env.name=bandit phases.1.method=ruscarl", "phases.1: .*`rubric`"),
    ("mixture.members.a.rollout.max_turns=3", "members.a: rollout.max_turns is the same for"),
    ("mixture.members.a.env.nmae=sat", "members.a: Unknown config key env.nmae"),
    ("mixture.members.a.env.name=qa", "members.a: data.train is needed"),
    ("mixture.members.a.env.name=locks", "members.a: rollout.max_turns=8 is too low"),
    ("'mixture.members.a b.env.name=sat'", "letters, digits"),
    ("mixture.weights.a=2", "only read with mixture.members"),
    (f"{TWO} mixture.weights.c=2", "weight for 'c'"),
    (f"{TWO} data.train=x", "data.train is only read with"),
    (f"{TWO} eval.tasks=1", "shared by 2 members"),
    (f"{TWO} checkpoint.best=member/c/success", "no member called c"),
    (f"{TWO} checkpoint.best=member/a/greedy_success", "Set eval.temperature=0"),
    ("checkpoint.best=set/a/success", "no evaluation set called a"),
    ("checkpoint.best=custom/a", "no function in log.metrics called a"),
    ("eval.sets.a.method=ppo", "sets.a: method is the same for the whole run"),
    ("log.metrics.a=math:copysign", r"log.metrics.a must be a function of \(episode\)"),
  ],
)
def test_a_mistake_is_refused_before_training_with_its_place(overrides, message):
  with pytest.raises(InputError, match=message):
    Environments.checked(parts_of(overrides))


def test_a_key_is_read_if_any_variant_reads_it():
  def unread(overrides):
    return validation.unread_keys(resolved(overrides))

  assert unread(f"{TWO} env.lookup.keys=4 env.search.hops=1") == ["env.search.hops"]
  assert unread(f"{TWO} mixture.members.b.env.lookup.keys=4") == [
    "mixture.members.b.env.lookup.keys"
  ]
  assert unread("advantage.gamma=0.5 phases.0.method=ppo") == []
  assert unread("phases.0.advantage.gamma=0.5") == ["phases.0.advantage.gamma"]


def test_a_runs_name_follows_what_changes_its_weights():
  phases = "phases.0.steps=2 phases.1.method=ppo"
  names = [name_of(x) for x in ("", TWO, f"{TWO} mixture.weights.a=2", f"{TWO} env.lookup.keys=4")]
  names += [name_of(phases), name_of(f"{phases} phases.1.reset_optimizer=true")]
  assert len(set(names)) == len(names)
  assert name_of(f"{phases} phases.1.steps=3 steps=5 phases.1.rollout.slots=2") == name_of(phases)
  config = default_config()
  config.log.metrics = {"turns": lambda episode: len(episode.turns)}
  assert identity.Identity(validation.resolve(config)).names()[0] == name_of()


def test_a_stored_run_gives_back_its_members_files_and_classes(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  (tmp_path / "q.jsonl").write_text("{}")
  config = default_config()
  files = {"env.name": "qa", "data.train": "q.jsonl", "data.eval": "q.jsonl"}
  config.mixture.members = {"a": files, "b": {"env.name": Gridworld}}
  own = identity.Identity(validation.resolve(config))
  stored = json.loads(json.dumps(own.recorded | {"own_parts": own.own_parts()}))
  members = identity.restored_config(stored, ("mixture.",)).mixture.members
  assert members["a"]["data.eval"] == str(tmp_path / "q.jsonl")
  assert members["b"]["env.name"] == "agentrl_jax.envs.games.gridworld:Gridworld"


def test_spans_share_schedules_and_a_reference_until_a_phase_resets_them():
  phases = [
    {"steps": 2},
    {"steps": 3, "reset_schedules": False, "reset_reference": True},
    {"reset_optimizer": True},
  ]
  assert spans_of(phases, 9) == [
    Span(0, 2, range(5), reference=0),
    Span(2, 5, range(5), reference=2),
    Span(5, 9, range(5, 9), reference=2, resets_optimizer=True),
  ]
  assert spans_of(phases, 3)[:2] == spans_of(phases, 9)[:2]


def test_equal_environments_are_built_once():
  envs = Environments.checked(parts_of(f"{TWO} phases.0.steps=1 phases.1.mixture.weights.a=3"))
  assert envs.own.envs["a"] is envs.phases[1].envs["a"] and envs.phases[1].shares(0)["a"] == 0.75


def test_an_evaluation_set_needs_none_of_the_levels_that_training_has():
  levels = "env.name=lookup curriculum.levels.keys=[2,4]"
  envs = Environments.checked(parts_of(f"{levels} eval.sets.other.env.name=gridworld"))
  assert len(envs.own.levels) == 2 and isinstance(envs.eval_sets["other"].env, Gridworld)
