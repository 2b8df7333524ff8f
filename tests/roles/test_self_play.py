"""SPIRAL's rewards are worked by hand, and the methods of self-play run on Kuhn poker."""

import pytest

import agentrl_jax
from agentrl_jax import InputError, Step
from agentrl_jax.core.records import Group
from agentrl_jax.core.roles import by_seat
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.step import next_step, scoped
from agentrl_jax.envs import Mixture
from agentrl_jax.envs.two_player.nim import Heaps, Nim
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from tests import support
from tests.scripted import ScriptedEngine


class TwoStones(Nim):
  def deal(self, task):
    return Heaps((1, 1))


GAMES = Mixture({"x": TwoStones(False), "y": TwoStones(False)})


def config_of(overrides=""):
  return support.config_with("kuhn_poker", overrides)


@pytest.fixture
def spiral(chatml):
  """After the first player's a1, the second wins by b1 and forfeits by any other reply."""
  stage = support.parts_of(config_of("method=spiral")).reward.build(None)
  worker = RolloutWorker(EpisodeSpec(GAMES, chatml, Budgets(2, 99, 4, 9)))

  def rewards(step, game, *replies):
    task, matches, found = GAMES.tasks("train")[game], [], {}
    for reply in replies:
      moves = iter(["a1", reply])
      engine = ScriptedEngine(lambda *_, moves=moves: chatml.encode(next(moves)))
      matches += worker.roll_out(engine, {(0,): task}, 1, Sampling())[0].episodes
    for seat, groups in by_seat([Group(task, tuple(matches))]).items():
      with scoped(step, "role", seat.role) as own:
        found[seat.role] = [side.reward for side in stage(groups, own)[0].episodes]
    return found["first"] + found["second"]

  return rewards


def test_each_role_has_a_moving_baseline_in_each_game(spiral):
  # The second's baseline is 0, 0.05 and 0.0975, and then 0.95 x 0.0975 - 0.05 x 1.5 = 0.017625.
  # The first's is 0, -0.05 and -0.0975, and then -0.95 x 0.0975 + 0.05 x 0.5 = -0.067625.
  found = spiral(step := Step(), 0, "b1", "b1", "a1")
  assert found == pytest.approx([-1, -0.95, 0.5 + 0.0975, 1, 0.95, -1.5 - 0.0975])
  assert spiral(step := next_step(step), 1, "b1") == [-1, 1]
  assert spiral(step, 0, "b1") == pytest.approx([-1 + 0.067625, 1 - 0.017625])


def test_a_second_baseline_is_refused():
  with pytest.raises(InputError, match="role_baseline=0"):
    support.parts_of(config_of("method=spiral advantage.name=grpo"))


@pytest.mark.slow
@pytest.mark.ci
def test_a_league_logs_the_exploitability_of_its_policy_and_of_its_pool(tmp_path):
  overrides = "method=league league.every=2 steps=4 eval.every=2 eval.tasks=6 cold_start.steps=30"
  agentrl_jax.train(config_of(overrides), tmp_path)
  first, *later = support.read_rows(tmp_path / "evaluations.jsonl")
  assert first["exploitability"] == pytest.approx(11 / 24, abs=0.1)
  assert first["pool_exploitability"] == pytest.approx(first["exploitability"])
  assert all(abs(x["pool_exploitability"] - x["exploitability"]) > 1e-5 for x in later)
  assert [x["league/size"] for x in support.read_rows(tmp_path / "metrics.jsonl")] == [1, 1, 2, 2]


@pytest.mark.slow
def test_self_play_makes_kuhn_poker_hard_to_exploit(tmp_path):
  agentrl_jax.train(config_of(), tmp_path)
  first, *_, last = support.read_rows(tmp_path / "evaluations.jsonl")
  assert first["exploitability"] > 0.4 and last["exploitability"] < 0.1
