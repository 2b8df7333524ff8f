"""These tests play the traders' map by hand."""

import random

import pytest

from agentrl_jax.envs import check_environment
from agentrl_jax.envs.diagnostics.trade import MAP, Journey, Trade
from tests import support

ENV = Trade()


def road_to(good, trader):
  return next(road for road, (own, _) in MAP[trader].items() if own == good)


def test_it_conforms():
  assert len(check_environment(*support.environment("trade", ""))) == 5


@pytest.mark.parametrize(
  "goods, reward, success",
  [
    (["gold"] * 20, 1, True),
    (["gold", "wool"] * 10, 40 / 60, True),
    (["gold"] * 13 + ["sand"] * 7, 39 / 60, False),
  ],
)
def test_the_goods_are_shown_at_once_and_paid_for_at_the_end(goods, reward, success):
  state, rng, turns = Journey("ada"), random.Random(0), []
  for good in goods:
    state, feedback = ENV.step(state, road_to(good, state.trader), rng)
    turns.append(feedback)
    assert feedback.done or feedback.observation == f" {good} {state.trader}"
  assert [(t.reward, t.done) for t in turns] == [(0, False)] * 19 + [(reward, True)]
  assert (turns[-1].success, ENV.progress(state)) == (success, goods.count("gold"))


def test_a_road_leads_to_its_own_trader_about_half_of_the_time():
  rng = random.Random(0)
  ends = [ENV.step(Journey("ada"), "north", rng)[0].trader for _ in range(2000)]
  assert ends.count(MAP["ada"]["north"][1]) / 2000 == pytest.approx(0.5 + 0.5 / 32, abs=0.03)
  assert set(ends) == set(MAP)


def test_an_invalid_action_wastes_its_turn():
  state, feedback = ENV.step(Journey("ada", (3,)), "gold", random.Random(0))
  assert state == Journey("ada", (3, 0))
  assert (feedback.observation, feedback.valid, feedback.done) == (" sand ada", False, False)
