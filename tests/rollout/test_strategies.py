"""These tests cover branching and guided retries, on a scripted engine."""

import dataclasses
import math

import numpy as np
import pytest

from agentrl_jax.analysis import metrics
from agentrl_jax.core.records import Message, Source, StopReason
from agentrl_jax.learner import packing
from agentrl_jax.prm.labelling import Labeller
from agentrl_jax.rollout.branching import Branching
from agentrl_jax.rollout.context import collect, independent
from agentrl_jax.rollout.retries import GuidedRetries
from tests import support
from tests.prm.test_forking import TURNS, Coins, coins_worker, context_for, requests_for
from tests.scripted import ScriptedEngine, random_tokens

ARPO = Branching(0.5, 0.5, 0.2, 0.0, False, 300)


@pytest.fixture
def roll(chatml):
  worker = coins_worker(chatml)

  def run(strategy, tasks=4, size=4, labeller=None, engine=None, **budgets):
    requests = requests_for(dataclasses.replace(worker.spec.budgets, **budgets), tasks, size)
    with context_for(worker, engine) as context:
      if labeller:
        return labeller.roll_out(context, strategy, requests, context.engine)
      groups = collect(context, strategy, requests)
    assert worker.spec.env.open == 0
    return groups

  run.env = worker.spec.env
  return run


def sampled(groups):
  return [[turn.action.tokens for turn in e.turns] for e in metrics.episodes_of(groups)]


def test_the_chance_of_a_fork_and_the_number_of_roots_by_hand():
  def turns(*entropies):
    [turn] = support.episode([1], [2]).turns
    actions = (dataclasses.replace(turn.action, entropies=(h / 20,) * 30) for h in entropies)
    return [dataclasses.replace(turn, action=action) for action in actions]

  unit = math.log(300)
  assert ARPO.fork_chance(turns(unit, 0, 2 * unit)) == pytest.approx(0.5 + 0.2)
  aepo = dataclasses.replace(ARPO, brake=0.05)
  assert aepo.fork_chance(turns(1), streak=4) == pytest.approx(1 - 0.5 / 0.8)
  assert aepo.fork_chance(turns(1), streak=20) == 0
  # sigmoid(1) is 0.73, and sigmoid(-1) is 0.27.
  probes = [None, turns(1), turns(4 * unit, 0), turns(0, 4 * unit), turns(0, 99 * unit)]
  assert [aepo.root_count(16, probe) for probe in probes] == [8, 9, 12, 5, 2]


def test_without_forks_branching_is_ordinary_sampling(roll):
  for neutral in ({"roots": 1.0}, {"chance": 0.0, "entropy_weight": 0.0}):
    assert sampled(roll(dataclasses.replace(ARPO, **neutral))) == sampled(roll(independent))


@pytest.mark.parametrize("strategy", [ARPO, Branching(1.0, 0.8, 0.2, 0.05, True, 300)])
def test_forks_share_their_past_and_cost_only_their_own_turns(strategy, roll):
  groups = roll(strategy, size=8)
  assert {len(group.episodes) for group in groups} == {8}
  forks = [(e, g) for g in groups for e in g.episodes if e.inherited]
  assert {episode.inherited for episode, _ in forks} == {1, 2}
  for episode, group in forks:
    last = episode.turns[episode.inherited - 1]
    assert sum(other.turns[episode.inherited - 1] is last for other in group.episodes) > 1
    assert last.action in episode.turns[-1].action.path()
  assert metrics.spent(groups)["spent/tokens"] == roll.env.steps < 32 * TURNS
  packed = packing.pack(metrics.episodes_of(groups), (32, TURNS), 1, 4096)
  assert sum(batch.target_count for batch in packed) <= roll.env.steps


def test_a_fork_waits_in_the_queue_when_the_engine_is_full_and_samples_the_same(roll):
  always = Branching(0.5, 1.0, 0.0, 0.0, False, 300)
  roomy, full = (ScriptedEngine(random_tokens(1), capacity) for capacity in (8, 1))
  copied, queued = (roll(always, size=2, engine=engine) for engine in (roomy, full))
  assert roomy.decoding_steps < full.decoding_steps and sampled(copied) == sampled(queued)
  assert [episode.inherited for episode in metrics.episodes_of(queued)] == [0, 1] * 4


def test_forks_get_monte_carlo_labels_too(roll):
  episodes = metrics.episodes_of(roll(ARPO, labeller=Labeller(2, 4, False, False)))
  assert any(episode.inherited for episode in episodes)
  assert not np.isnan([episode.labels for episode in episodes]).any()


def test_a_retry_is_sampled_with_its_hint_and_trained_without(roll, chatml, monkeypatch):
  def rewriting(env, state, action, rng, step=Coins.step):
    state, feedback = step(env, state, action, rng)
    context = (Message("user", "new"),) if len(state) == 2 else None
    return state, dataclasses.replace(feedback, context=context)

  def prompt(text):
    return tuple(chatml.prompt([Message("user", text)]))

  engine = ScriptedEngine(random_tokens(1))
  monkeypatch.setattr(Coins, "step", rewriting)
  groups = roll(
    GuidedRetries(independent, lambda failure: "a question", 2), tasks=12, engine=engine
  )
  stuck = [not any(episode.success for episode in group.episodes[:4]) for group in groups]
  assert [len(group.episodes) for group in groups] == [4 + 2 * each for each in stuck]
  assert 0 < sum(stuck) < 12
  retry = groups[stuck.index(True)].episodes[-1]
  assert (retry.source, retry.hint) == (Source.GUIDED, "a question")
  shown = {request.context.path()[0].tokens for request in engine.requests}
  assert shown == set(map(prompt, ["ab", "new", "ab\na question", "new\na question"]))
  roots = [turn.action.path()[0].tokens for turn in retry.turns]
  assert roots == list(map(prompt, ["ab", "ab", "new"]))
  assert retry.turns[0].action in retry.turns[1].action.path()
  assert not any(turn.action.logprobs for turn in retry.turns)


def test_a_void_turn_can_end_its_episode(roll, monkeypatch):
  def strict(env, state, action, rng, step=Coins.step):
    state, feedback = step(env, state, action, rng)
    return state, dataclasses.replace(feedback, valid=state[-1])

  monkeypatch.setattr(Coins, "step", strict)
  episodes = metrics.episodes_of(roll(independent, ends_when_void=True))
  assert not any(turn.void for episode in episodes for turn in episode.turns[:-1])
  assert {e.stop for e in episodes if len(e.turns) < TURNS} == {StopReason.VOID_TURN}
