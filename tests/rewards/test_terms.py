"""Each reward term, by hand. A test reads the whole reward, which is the paper's."""

import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest

from agentrl_jax import InputError, Step
from agentrl_jax.core.records import CallStatus, Criterion, Source, StopReason, ToolCall
from agentrl_jax.core.step import next_step
from agentrl_jax.rewards.terms import Terms, costs, graded, shaping, verifiers
from agentrl_jax.rollout.episode import Budgets
from tests.support import group, tool_episode

UNFINISHED = tool_episode("s", stop=StopReason.MAX_TURNS)


def won(calls=0, **fields):
  return tool_episode(*["s"] * calls, won=True, **fields)


def lost(calls=0, **fields):
  return tool_episode(*["s"] * calls, **fields)


def each(value):
  return lambda group, step: list(map(value, group.episodes))


def with_budgets(term, turns=1, context=1, sampled=0):
  budgets = Budgets(turns, context, 99, 16, sampled)
  return term.build(SimpleNamespace(rollout=SimpleNamespace(budgets=budgets)))


def with_env(term, expert=None, **methods):
  env = SimpleNamespace(supports=lambda method: bool(expert), **methods)
  return term.build(SimpleNamespace(env=env, expert=expert))


def check(term, episodes, expected, step=None, weight=1):
  [shaped] = Terms({"term": term}, {"term": weight})([group(*episodes)], step or Step())
  assert [episode.reward for episode in shaped.episodes] == pytest.approx(expected, abs=1e-3)


def call(name, status=CallStatus.OK, result="", **arguments):
  return ToolCall(name, arguments, status, result)


def test_terms_are_named_and_weighted_and_skip_failed_episodes():
  episodes = won(final_rewards={"mine": 2}), lost(stop=StopReason.ERROR), lost(1)
  terms = {"size": lambda group, step: [len(group.episodes)] * 2, "off": each(lambda _: 7)}
  [shaped] = Terms(terms, {"mine": 0.25, "off": 0})([group(*episodes)], Step())
  assert shaped.episodes[0].reward_parts == {"env": 1, "mine": 0.5, "size": 2, "off": 0}
  assert shaped.episodes[1] is episodes[1] and shaped.episodes[2].reward == 2


@pytest.mark.parametrize("fault", [lambda _: 1 / 0, lambda _: math.nan, lambda _: None])
def test_a_faulty_term_costs_its_group(fault):
  term = each(lambda episode: fault(episode) if episode.success else 0)
  bad, good = Terms({"mine": term}, {})([group(won(), lost()), group(lost())], Step())
  assert not bad.scored and bad.episodes[0].error and good.scored
  with pytest.raises(InputError, match="a number for each episode"):
    Terms({"mine": lambda group, step: 1.0}, {})([group(won())], Step())


def test_format_length_and_tool_rounds():
  void = tool_episode(call("s", CallStatus.MALFORMED), won=True)
  check(shaping.BadFormat(), [won(), lost(), UNFINISHED, void], [1, 0, -1, -1])
  episodes = [*(won(tokens=n) for n in (3, 16, 17, 20)), lost(stop=StopReason.MAX_TURN_TOKENS)]
  check(with_budgets(shaping.Overlong(share=0.2), 9, 99, 20), episodes, [1, 1, 0.75, 0, -1])
  # This one's context has 18 tokens.
  check(with_budgets(shaping.Overlong(share=0.2), 9, 20, 99), [won(8)], [0.5])
  check(shaping.ToolRounds(), [won(3), lost(), lost(2), lost(9)], [1, -1, -0.8, -0.6])


def test_a_bad_format_overrides_other_terms_and_a_prm_sees_none_of_them():
  terms = {"f1": with_env(graded.AnswerF1(), gold=lambda task: "x"), "format": shaping.BadFormat()}
  episodes = (tool_episode(call("s", CallStatus.MALFORMED), won=won) for won in (True, False))
  [shaped] = Terms(terms, {})([group(*episodes)], Step())
  assert [(e.reward, e.unshaped_reward) for e in shaped.episodes] == [(-1, 1), (-1, 0)]


def test_kimis_length_term_waits_and_never_pays_a_failure():
  term, episodes = (
    shaping.RelativeLength(start=0.5),
    [won(tokens=2), lost(tokens=3), won(tokens=6)],
  )
  check(term, episodes, [1, 0, 1], Step(5, 10))
  check(term, [*episodes, lost(tokens=5)], [1.5, 0, 0.5, -0.25], Step(6, 10))
  check(term, [won(), lost()], [1, 0], Step(6, 10))


@pytest.mark.parametrize(("number", "strength"), [(1, 1), (3, 0.5), (5, 0), (8, 0)])
def test_spears_bonus_fades(number, strength):
  term = shaping.FadingToolBonus(end=0.5)
  check(term, [lost(2), lost(12)], [0.2 * strength, strength], Step(number, 8))


@pytest.mark.parametrize(
  ("tags", "score"),
  [
    ("think search result think answer", 1),
    ("think answer", 0.5),
    ("think search information search information think answer", 2 / 3),
    ("think search", 0),
    ("think " * 9 + "answer", 0),
  ],
)
def test_ssrls_format(tags, score):
  def writing(text):
    return dataclasses.replace(won(), turns=(dataclasses.replace(won().turns[0], text=text),))

  text = "".join(f"<{tag}> a\nb </{tag}>" for tag in tags.split())
  episodes = [writing(text), writing(f"<think>{text}")]
  check(shaping.SelfSearchFormat(), episodes, [0.9 + 0.1 * score, 0.9], weight=0.1)


def test_otc_remembers_the_fewest_calls():
  term, step = with_budgets(costs.Otc(), turns=4), Step()
  check(term, [lost(), lost(2)], [0, 0], step)
  check(term, [won(1), won(2), won(3), lost()], [1, 0.866, 0.707, 0], step)
  check(term, [won(2), won(3)], [0.866, 0.707], step := next_step(step))
  check(term, [won(0), won(1), won(2)], [1, 0.866, 0.707], next_step(step))  # cos(pi/6), cos(pi/4)


def test_ikea():
  episodes = [won(0), won(1), won(4), lost(1), lost(0), UNFINISHED]
  check(costs.Ikea(), episodes, [1.6, 1.4, 1, 0.05, 0, 0])


def test_saas_charges_for_calls_beyond_the_need():
  known, unknown = (f(source=Source.CLOSED_BOOK) for f in (won, lost))
  term, twice = costs.Saas(start=0.5), tool_episode(call("s"), call("s"))
  check(term, [won(1), won(3), lost(3), known, unknown], [0.95, 0.85, 0, 1, 0], Step(2))
  check(term, [won(1), won(3), twice, unknown, unknown], [1, 0.9, -0.1, 0, 0], Step(2))
  check(term, [won(1), twice, known, known], [1, 0, 1, 1], Step(1))


def test_hc_grpo_prices_rise_with_use():
  term = costs.RisingPrices(prices={"ask": 0.1, "move": 0.2}, growth={"ask": 0.5})
  episodes = [tool_episode("ask", "ask", "ask", "recall", won=True), tool_episode([], [])]
  check(term, episodes, [1 - (0.1 + 0.15 + 0.2) - 0.01, -0.4])


def test_router_r1_places_a_cost_among_recent_ones():
  def routed(words, **fields):
    return tool_episode(call("big", result="word " * words), **fields)

  term, step = costs.RouterR1(prices={"big": 4}), Step()
  check(term, [routed(1, won=True)], [0.75], Step(), weight=0.5)
  step.memory["_router_r1"] = [8] * 1000 + [0] * 100
  episodes = [routed(1, won=True), routed(25, won=True), routed(1)]
  check(term, episodes, [0.5 + 0.5 * 0.75, 0.5, 0], step, weight=0.5)
  assert len(step.memory["_router_r1"]) == 1000


def test_trace_ranks_in_bands_and_tightens():
  term, step = with_env(costs.Trace(), lambda task: won(2)), Step()
  wide = tool_episode(["s", "s", "s"], won=True)
  episodes = [won(1), won(2), wide, won(3), won(0), lost(1), lost(3), lost(4), UNFINISHED]
  check(term, episodes, [1.2, 1.05, 0.98, 0.9, 1, -0.1, 0, -0.1, 0], step)
  check(term, [won(2), lost(1)], [0.98, 0], next_step(step))
  check(with_env(costs.Trace()), [lost(1)], [0])
  check(with_env(costs.Trace()), [won(3), won(4)], [1.2, 0.98])


def test_toolrl():
  gold = [call("f", a=1, b=2)]
  assert graded.call_correctness(gold, [call("f", a=1, b=3)]) == 1.5
  assert graded.call_correctness(gold, [call("g", a=1, b=2)]) == -3
  assert graded.call_correctness(gold, [call("f", CallStatus.MALFORMED), *gold]) == -3
  assert graded.call_correctness([], gold) == 0
  # The names score 1/2, and the one call serves only the first gold: 6 x 3.5 / 7 - 3.
  assert graded.call_correctness(gold * 2, gold) == 0
  term = with_env(graded.ToolRl(), lambda task: tool_episode(*gold))
  check(term, [tool_episode(*gold, won=True), lost(), UNFINISHED], [4, -2, -3])


def test_tool_star_and_answer_f1():
  both = tool_episode("search", "python", answer="the Red Fox runs")
  episodes = [both, lost(2, answer="fox"), tool_episode("search", "python", answer="cat")]
  term = with_env(graded.ToolStar(), gold=lambda task: "red fox")
  check(term, episodes, [0.8 + 0.1, 2 / 3, 0])
  answers = ["Oslo; NYC", "nyc", "nyc; new york; lima; rome", "lima", ""]
  expected = [1, 1 - 0.4 / 3, 1 - 0.4 * 2 / 3, 0.1, 0]
  check(
    with_env(graded.AnswerF1(), gold=lambda task: "New York|NYC; Oslo"),
    [lost(answer=a) for a in answers],
    expected,
  )


def test_rubrics():
  def rubric(task):
    lines = [(0, 1), (1, 3), (2, -2)]
    return [Criterion("", lambda e, n=n: e.tool_calls > n, points) for n, points in lines]

  term = with_env(graded.RubricScore(), rubric=rubric)
  check(term, [won(0), lost(1), lost(2), lost(3)], [0, 0.25, 1, 0.5])
  term = with_env(graded.RubricFactor(), rubric=rubric)
  check(term, [won(0), won(1), won(3), lost(3)], [0.7, 0.85, 1, 0], weight=0.3)
  check(term, [won(0), lost(0)], [0.7, 0], weight=0.3)


def test_the_corrections_have_their_expectations_under_a_noisy_verifier():
  p0, p1, groups = 0.1, 0.3, [group(*[won()] * 4000), group(*[lost()] * 4000)]

  def means(**terms):
    stage = Terms({"verifier_noise": verifiers.Noise(p0=p0, p1=p1), **terms}, {})
    return [np.mean([e.reward for e in each.episodes]) for each in stage(groups, Step())]

  backward, forward = verifiers.BackwardCorrection(p0=p0, p1=p1), verifiers.ForwardCorrection(p1=p1)
  assert means() == pytest.approx([0.7, 0.1], abs=0.02)
  assert means(backward=backward) == pytest.approx([1, 0], abs=0.04)
  assert means(forward=forward) == pytest.approx([0, -0.6], abs=0.02)
  check(backward, [won(), lost()], [1.5, -1 / 6])
  check(verifiers.BackwardCorrection(), [won(), lost()], [1, 0])


def test_spo_needs_no_order_of_preferences():
  def beats(first, second):
    return [0.5, 1, 0][(first.tool_calls - second.tool_calls) % 3]

  rock, paper, scissors = lost(0), lost(1), lost(2)
  check(verifiers.WinRate(prefer=beats, hindsight=None), [rock, paper, scissors], [0.5] * 3)
  check(verifiers.WinRate(prefer=beats, hindsight=None), [rock, rock, paper], [0.25, 0.25, 1])
  by_outcome = verifiers.WinRate(prefer=verifiers.ByOutcome(), hindsight=None).build(None)
  check(by_outcome, [won(), lost(), lost()], [1, 0.25, 0.25])
