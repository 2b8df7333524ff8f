"""These tests follow one step through the loop, whose parts here only note what they are given."""

import dataclasses
import functools

import numpy as np
import pytest

from agentrl_jax import Step
from agentrl_jax.algos import AdvantageEstimate
from agentrl_jax.core.records import Group, Task
from agentrl_jax.learner.optimizer import TrainState
from agentrl_jax.prm.trainer import ScoredGroups
from agentrl_jax.training.loop import Loop
from tests import support

WEIGHTS, GROUP = {"embedding": "weights"}, Group(Task("sampled"), ())
STATES = {"policy": TrainState(WEIGHTS, "moments", 0), "prm": "old"}
EXPERIENCE = support.experience([[1]])


class Notes:
  """This stands in for the learner and the PRM's trainer, and makes the loop's other parts."""

  def __init__(self):
    self.order, self.given = [], {}

  def note(self, name, *given):
    self.order.append(name)
    self.given[name] = given

  def source(self, step, weights):
    self.note("source", weights)
    return [GROUP]

  def stage(self, name):
    return lambda groups, step: self.note(name) or [*groups, name]

  def refinement(self, name, change):
    def refine(experience, estimate, step):
      self.note(name)
      return dataclasses.replace(estimate, advantages=change(estimate.advantages))

    return refine

  def hook(self, name, change):
    def hook(plan, params, step):
      self.note(name, params)
      return dataclasses.replace(plan, learning_rate=change(plan.learning_rate))

    return hook

  def outcome(self, experience):
    self.note("estimator")
    return AdvantageEstimate(np.ones((1, 1)), trained=experience.mask)

  def score(self, states, reference, groups):
    self.note("prm scores", reference)
    return ScoredGroups([*groups[:-1], "scored"])

  def weight_at(self, scored, step):
    return 1

  def with_process_rewards(self, outcome, groups, weight):
    return functools.partial(self.credit, outcome)

  def credit(self, outcome, experience):
    estimate = outcome(experience)
    self.note("prm credit")
    return dataclasses.replace(estimate, advantages=estimate.advantages + 2)

  def following(self, states, leader):
    self.note("slow copies move", states[leader])
    return states

  def learn(self, states, reference, scored, number):
    self.note("prm learns", states["policy"], scored.groups)
    return {**states, "prm": "new"}, {"prm/loss": 0.5}

  def prepare_batch(self, params, reference, groups, estimator, refine, head):
    self.given["estimate"] = params, reference, groups
    return refine(EXPERIENCE, estimator(EXPERIENCE))

  def update(self, state, batch, rate, seed, auxiliary_losses):
    self.note("policy learns", batch, rate, seed)
    return dataclasses.replace(state, params="trained"), {"loss": 0.25}


def one_step(step, reference="reference"):
  notes = Notes()
  loop = Loop(
    source=notes.source,
    replay=[notes.stage("replay")],
    rewards=[notes.stage("terms")],
    filters=[notes.stage("drop"), notes.stage("mask")],
    prm_trainer=notes,
    estimator=notes.outcome,
    refinements=[
      notes.refinement("double", lambda x: 2 * x),
      notes.refinement("add one", lambda x: x + 1),
    ],
    learner=notes,
    copies=notes,
    hooks=[notes.hook("halve", lambda x: x / 2), notes.hook("add ten", lambda x: x + 10)],
    schedule=lambda steps_made: 100 * steps_made,
  )
  return notes, *loop.step(step, STATES, reference)


def test_the_parts_run_once_each_and_the_prm_learns_before_the_policy():
  notes, _, _ = one_step(Step())
  assert notes.order == [
    *("source", "replay", "terms", "drop", "mask", "prm scores", "estimator", "prm credit"),
    *("double", "add one", "halve", "add ten", "prm learns", "policy learns", "slow copies move"),
  ]
  assert notes.given["prm learns"][0] is STATES["policy"]


def test_each_part_gets_the_result_of_the_one_before():
  notes, states, result = one_step(step := Step(4))
  trained = [GROUP, "replay", "terms", "drop", "scored"]
  assert (result.rewarded, result.trained) == (trained[:3], trained)
  assert notes.given["estimate"] == (WEIGHTS, "reference", trained)
  assert notes.given["prm learns"][1] == trained and notes.given["halve"] == (WEIGHTS,)
  batch, rate, _ = notes.given["policy learns"]
  assert batch is result.batch and batch.advantages.item() == 2 * (1 + 2) + 1
  assert rate == step.metrics["learning_rate"] == 300 / 2 + 10
  assert (states["policy"].params, states["prm"]) == ("trained", "new") and STATES["prm"] == "old"
  assert (step.metrics["loss"], step.metrics["prm/loss"]) == (0.25, 0.5)


@pytest.mark.parametrize("reference", ["reference", None])
def test_the_source_gets_the_reference_only_if_the_run_keeps_one(reference):
  [weights] = one_step(Step(), reference)[0].given["source"]
  assert weights == {"policy": WEIGHTS} | ({"reference": reference} if reference else {})


def test_an_updates_seed_depends_on_the_runs_seed_and_the_step_alone():
  steps = Step(1), Step(1, total=9, memory={"a": 1}), Step(2), Step(1, seed=1)
  first, again, *others = (one_step(step)[0].given["policy learns"][2] for step in steps)
  assert first == again and len({first, *others}) == 3
