"""These tests cover what a phase takes over from the one before it. They train no model."""

import types

import pytest

from agentrl_jax.core.step import next_step
from agentrl_jax.envs import Mixture
from agentrl_jax.envs.diagnostics.lookup import Lookup
from agentrl_jax.parts.requirements import Environments
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.records import Group
from agentrl_jax.training.phases import Phase, build_phases
from agentrl_jax.training.policy import choose_policy
from tests import support
from tests.envs.test_mixture import Listed


def phases_of(*stated, overrides="", env="lookup"):
  """This returns the phases, each with its curriculum in the place of its loop."""
  config = support.smoke(f"env.search.hops=2 steps={sum(x['steps'] for x in stated)} {overrides}")
  config.env.name, config.phases = env, list(stated)
  parts, phases = support.parts_of(config), []
  each = zip(parts.phases, Environments.checked(parts).phases, parts.spans[1:], strict=True)
  for index, (own, built, span) in enumerate(each):
    curriculum = own.plan.curriculum.build(LoopResources(built, None, None, own.rollout, None))
    stub = types.SimpleNamespace(spec=types.SimpleNamespace(env=built), curriculum=curriculum)
    phases.append(Phase(own, stub, span, index))
  return phases


def drawn(phases):
  """This returns the ids of the tasks that all the phases' steps draw."""
  ids, memory = [], {}
  for last, phase in zip([None, *phases], phases, strict=False):
    step = phase.step(phase.span.start, phase.memory_from(last, memory) if last else {})
    while step.number < phase.span.end:
      tasks = phase.built.curriculum.draw(step := next_step(step), phase.parts.rollout.tasks)
      phase.built.curriculum.observe([Group(task, ()) for task in tasks], step)
      ids, memory = ids + [task.id for task in tasks], step.memory
  return ids


def test_phases_with_other_batch_sizes_go_through_the_tasks_as_one_run_does():
  sizes = ({"steps": 3, "rollout.tasks": count} for count in (4, 1, 7))
  assert drawn(phases_of(*sizes, env=Listed(40))) == drawn(phases_of({"steps": 9}, env=Listed(40)))


def test_a_mixture_goes_on_through_its_tasks_after_a_phase_without_it():
  mixture = Mixture({"a": Listed(8), "b": Listed(8)})
  stated = {"steps": 2}, {"steps": 3, "env.name": "lookup"}, {"steps": 2}
  ids = [x for x in drawn(phases_of(*stated, env=mixture)) if "/" in x]
  assert sorted(ids) == [f"{name}/{number}" for name in "ab" for number in range(8)]


@pytest.mark.parametrize(
  ("changes", "kept"),
  [
    ({"optimizer.learning_rate": 0.1, "rollout.max_turns": 9}, "_level/a _record _replay own"),
    ({"rollout.max_turn_tokens": 2}, "_level/a _record own"),
    ({"loss.entropy_coef": 0.1}, "_level/a _record"),
    ({"reset_reference": True}, "_level/a _record"),
    ({"curriculum.pool": 7}, ""),
    ({"env.lookup.keys": 3}, ""),
  ],
)
def test_a_phase_keeps_only_the_memory_that_its_changes_leave_true(changes, kept):
  first, second = phases_of({"steps": 1}, {"steps": 1, **changes})
  memory = dict.fromkeys(["_level/a", "_record", "_replay", "_partial", "own"], 1)
  assert [name for name in second.memory_from(first, memory) if name in memory] == kept.split()


def test_notes_are_kept_if_the_tasks_of_any_member_recur():
  def notes(**members):
    [phase] = phases_of({"steps": 1}, env=Mixture(members))
    return phase.step(1, {}).tasks_recur

  assert notes(a=Listed(2), b=Lookup()) and not notes(b=Lookup())


def test_the_oracle_demonstrates_within_the_turns_of_the_phase_that_imitates_it():
  phase = "phases.0.imitation.name=sasr phases.0.env.block.episodes=3 phases.0.rollout.max_turns=3"
  config = support.smoke(f"env.name=lookup env.search.hops=2 rollout.max_turns=1 {phase}")
  envs = Environments.checked(parts := support.parts_of(config))
  policy = choose_policy(parts.model, parts.mesh, 0, None, ["a b c"])
  demonstrator = support.demonstrator_of(parts, envs.own)
  _, imitating = build_phases(parts, envs, policy, demonstrator, lambda: None)
  _, demonstrations = imitating.built.resources.imitation()
  assert {len(episode.turns) for episode in demonstrations(1).episodes} == {3}
