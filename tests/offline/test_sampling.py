"""How step-wise DPO, SSB and hindsight sample and rate their episodes, with a scripted engine."""

import dataclasses

import pytest

from agentrl_jax import InputError, Step
from agentrl_jax.core.records import Source, StopReason, Task
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.envs import Environment, Feedback, check_environment
from agentrl_jax.envs.diagnostics.advice import Advice
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.rollout import filters, stepwise
from agentrl_jax.rollout.context import RolloutContext, collect, independent
from agentrl_jax.rollout.episode import Budgets, as_hinted
from agentrl_jax.rollout.requests import EpisodeRequest, GroupRequest
from agentrl_jax.rollout.resampling import sample_actions
from agentrl_jax.rollout.retries import ContrastedRetries
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from tests import support
from tests.scripted import ScriptedEngine

BUDGETS = Budgets(4, 256, 8, 32)


class Climb(Environment):
  """Each "a" climbs a step, and the second wins. It counts the states that are open."""

  def __init__(self):
    self.open = 0

  def reset(self, task):
    self.open += 1
    return 0, "go"

  def fork(self, state):
    self.open += 1
    return state

  def close(self, state):
    self.open -= 1

  def step(self, state, action, rng):
    state += action == "a"
    return state, Feedback(str(state), float(state == 2), state == 2, state == 2)

  def progress(self, state):
    return state


def context_of(env, chat, replies, budgets=BUDGETS):
  """The engine gives the replies in the order of the requests, which it takes in order."""
  replies = iter(replies)
  engine = ScriptedEngine(lambda *_: [*chat.encode(next(replies)), chat.end_token], capacity=16)
  worker = RolloutWorker(EpisodeSpec(env, chat, budgets, records_progress=True))
  return RolloutContext(worker, engine, Sampling(), lambda finished: None)


def sampled(env, chat, strategy, replies, size, budgets=BUDGETS, seed=0):
  request = GroupRequest((0,), Task("t", seed), (EpisodeRequest(budgets),) * size)
  with context_of(env, chat, replies, budgets) as context:
    return collect(context, strategy, [request])[0]


def actions(episode):
  return "".join(turn.text for turn in episode.turns)


def test_every_turn_goes_on_from_the_best_and_pairs_only_that_turn(chatml):
  env, strategy = Climb(), stepwise.EveryTurn(stepwise.progress)
  group = sampled(env, chatml, strategy, "bac" + "bcb" + "caa", size=3)
  assert env.open == 0 and {episode.source for episode in group.episodes} == {Source.SEARCHED}
  assert sum(len(e.turns) - e.inherited for e in group.episodes) == 9
  first, last = stepwise.by_turn([group], Step())  # All of the second turn's actions tie.
  assert [(actions(e), e.reward) for e in first.episodes] == [("b", 0), ("a", 1), ("c", 0)]
  assert [(actions(e), e.reward) for e in last.episodes] == [("abc", 0), ("aba", 2)]
  assert [turn.masked for turn in last.episodes[1].turns] == [(True, True), (True, True), ()]
  assert last.episodes[0].turns[1].action is last.episodes[1].turns[1].action


def test_a_verifier_that_fails_loses_only_its_own_candidate(chatml):
  def verifier(episode):
    return {"a": 1, "b": float("nan")}[episode.turns[-1].text]

  group = sampled(env := Climb(), chatml, stepwise.EveryTurn(verifier), "bca" + "bbb", size=3)
  assert [e.stop is StopReason.ERROR for e in group.episodes] == [True, True, False, *[True] * 3]
  assert env.open == 0


def test_ssb_shows_a_success_and_the_commonest_failure_only_to_the_teacher(chatml):
  budgets, strategy = dataclasses.replace(BUDGETS, max_turns=2), ContrastedRetries(independent, 1)
  request = GroupRequest((0,), Task("t"), (EpisodeRequest(budgets),) * 4)
  with context_of(Climb(), chatml, "dcca" + "bbba" + "aa", budgets) as context:
    [group] = collect(context, strategy, [request])
    seen = context.engine.requests[-1].context.all_tokens()
  [[kept]] = (each.episodes for each in filters.guided_successes([group], Step()))
  assert kept is group.episodes[4] and kept.hint == "wrong: c b ; right: a a"
  assert "right" not in chatml.decode(kept.turns[-1].action.all_tokens())
  assert as_hinted(chatml, kept).turns[-1].action.parent.all_tokens() == seen
  for replies in ("aaaa", "bbbb"):  # A group with only one outcome gets no retry.
    assert len(sampled(Climb(), chatml, strategy, replies, 2, budgets).episodes) == 2


def test_actions_are_resampled_within_the_limits_and_leave_no_sequence_open(chatml):
  short, long = (support.episode([1] * n, [2]).turns[0].action.parent for n in (3, 255))
  with context_of(Climb(), chatml, ["ab"] * 40) as context:
    samples = sample_actions(context, {(n,): long if n == 30 else short for n in range(40)})
    assert not context.engine.pages_in_use and len({x.seed for x in context.engine.requests}) == 40
    assert [x.budget for x in context.engine.requests[29:32]] == [8, 1, 8]
    assert [x.action.parent for x in samples[29:32]] == [short, long, short]
    with pytest.raises(InputError, match="256 tokens leaves no room"):
      sample_actions(context, {(0,): samples[30].action})


def invented(episode):
  assert episode.turns[-1].feedback.observation == "returned" or episode.answer == "no"
  return "kept"


@pytest.mark.parametrize(
  ("hindsight", "rates"),
  [("none", [1, 0]), ("observation", [0, 1]), (f"{__name__}:invented", [0.5, 0.5])],
)
def test_a_false_promise_wins_only_without_hindsight(hindsight, rates, chatml):
  env = Advice(in_stock=0, instructions=False)
  group = sampled(env, chatml, independent, ["yes", "no"], size=2)
  assert [(e.reward, e.success) for e in group.episodes] == [(-1, False), (0, True)]
  parts = support.parts_of(support.smoke(f"method=hindsight reward.hindsight={hindsight}"))
  term = parts.reward.named["spo"].build(LoopResources(env, chatml, None, parts.rollout, None))
  assert [x + e.reward for x, e in zip(term(group, Step()), group.episodes, strict=True)] == rates


def test_a_rater_sees_no_outcome(chatml):
  seen, env = [], Advice(in_stock=1, instructions=False)
  config = support.smoke("method=hindsight")
  config.reward.preference = lambda first, second: seen.append(first) or 0.5
  parts = support.parts_of(config)
  term = parts.reward.named["spo"].build(LoopResources(env, chatml, None, parts.rollout, None))
  term(sampled(env, chatml, independent, ["yes", "no"], size=2), Step())
  assert (seen[0].reward, seen[0].success, seen[0].turns[0].feedback.observation) == (0, 0, "kept")


@pytest.mark.parametrize("instructions", [False, True])
def test_advice_conforms(instructions):
  assert len(check_environment(Advice(instructions=instructions), tasks=8)) >= 5


@pytest.mark.parametrize(
  ("overrides", "reason"),
  [
    ("method=step_dpo offline.data=x.jsonl", "Use method=dpo"),
    ("method=step_dpo reward.weights.format=1", "only branching.verifier pays"),
    ("method=step_dpo rollout.staleness=1", "cannot be used with rollout.staleness"),
    ("method=spo reward.hindsight=none", "every pair would tie"),
    ("method=ssb guidance.retries=0 guidance.teacher=rubric", "distills what hints teach"),
    ("method=iq_learn rollout.top_k=5", "reads all logits"),
    ("loss.objective=b_coder", "Set advantage.name=none"),
    ("critic.name=archer", "Set advantage.name=immediate"),
    ("method=archer advantage.name=reinforce", "Set advantage.name=immediate"),
    ("method=archer loss.objective=likelihood", "needs a policy gradient"),
    ("method=archer filter.truncated=true", "would not mask"),
    ("method=dapo replay.groups=2", "cannot be used with filter.rounds"),
    ("method=expert_iteration prm.name=reward_model", "select by true success"),
    ("method=dpo prm.name=spa_rl", "reads nothing that prm.name gives"),
    ("method=spo prm.name=reward_model", "each replace the reward"),
    ("critic.name=digi_q", "Set loss.objective=likelihood"),
    ("critic.separate=true", "needs a value loss"),
    ("method=archer replay.capacity=8", "more episodes than replay.capacity"),
    ("method=reward_model prm.freeze=true", "would keep an untrained PRM"),
    ("method=themis prm.data=x prm.offline_steps=1", "needs the tasks' oracle"),
    ("prm.name=classifier", "needs prm.classifier"),
  ],
)
def test_settings_that_would_silently_do_something_else_are_refused(overrides, reason):
  with pytest.raises(InputError, match=reason):
    support.parts_of(support.smoke(overrides))
