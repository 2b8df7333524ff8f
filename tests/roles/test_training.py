"""These tests train roles in the real loop, with each kind of player."""

import json

import jax
import numpy as np
import pytest

from agentrl_jax import Step
from agentrl_jax.config.validation import resolve
from agentrl_jax.core.roles import by_seat
from agentrl_jax.core.saved_steps import steps_in
from agentrl_jax.envs import Mixture
from agentrl_jax.learner.optimizer import init_state, weights_of
from agentrl_jax.training.assembly import assemble
from agentrl_jax.training.monitor import Monitor
from agentrl_jax.training.policy import choose_policy
from agentrl_jax.training.run import run
from agentrl_jax.training.start import with_new_models
from tests import support
from tests.roles.support import Alone, Signals, config_of

pytestmark = [pytest.mark.slow, pytest.mark.ci]
TWO = "roles.players.right=own"
LEAGUE = "roles.opponent=league league.every=1 league.size=2 league.prioritized=true"


@pytest.fixture(scope="module")
def train(tmp_path_factory):
  cold_starts = tmp_path_factory.mktemp("cold")

  def train(overrides, workdir, **changes):
    (config := config_of(overrides)).update_from_flattened_dict(changes)
    run(resolve(config), workdir, cold_starts)
    rows = support.read_rows(workdir / "metrics.jsonl")
    return [
      {k: x for k, x in row.items() if not k.startswith(("time/", "tokens_per"))} for row in rows
    ]

  return train


def built(overrides):
  parts = support.parts_of(config_of(overrides))
  demonstrator = support.demonstrator_of(parts, env := parts.build_environment())
  policy = choose_policy(parts.model, parts.mesh, 0, None, demonstrator.tokenizer_text(show=False))
  assembly = assemble(parts, env, policy, demonstrator)
  learner = assembly.loop.learner
  state = init_state(learner.decoder, learner.optimizer, policy.initial_params())
  return assembly, with_new_models(assembly, {"policy": state})


def test_each_side_is_sampled_by_its_own_weights_from_its_own_context_alone():
  """A cache that reached another role or model would change these log-probabilities."""
  assembly, states = built(f"{TWO} roles.swap_every=1")
  decoder, weights = assembly.loop.learner.decoder, weights_of(states, None)
  weights = {name: support.random_params(decoder, seed) for seed, name in enumerate(weights)}
  for number in (1, 2):  # In the second step, each model gets the prompts that the other had.
    seats = by_seat(assembly.loop.source(Step(number), weights))
    assert len(seats) == 2 and (("left", "policy") in seats) == (number == 1)
    for (_, player), groups in seats.items():
      for turn in (turn for group in groups for side in group.episodes for turn in side.turns):
        gaps = {
          name: turn.action.logprobs
          - support.plain_logprobs(
            params, support.context_of(turn), turn.action.tokens, decoder=decoder
          )
          for name, params in weights.items()
        }
        assert [name for name, gap in gaps.items() if np.abs(gap).max() < 1e-4] == [player]


def test_a_baseline_is_taken_over_one_role_and_each_role_can_have_its_own_estimator():
  assembly, states = built("advantage.name=dr_grpo roles.estimators.right=reinforce")
  _, result = assembly.loop.step(Step(), states, None)
  advantages = iter(np.asarray(result.batch.targets.advantages)[:, 0])
  assert len(result.trained) == 8
  for group in result.trained:
    [role], rewards = (
      {x.agent for x in group.episodes},
      np.array([x.reward for x in group.episodes]),
    )
    expected = rewards - rewards.mean() * (role == "left")
    np.testing.assert_allclose([next(advantages) for _ in rewards], expected, atol=1e-6)
  assert any(sum(x.reward for x in group.episodes) for group in result.trained[:4])


def test_a_player_learns_only_from_its_own_roles():
  assembly, states = built(f"{TWO} env.options.pays=['right']")
  before = jax.device_get(jax.tree.map(np.array, states["policy"].params))
  states, _ = assembly.loop.step(Step(), states, None)
  moved = {
    name: any(
      jax.tree.leaves(jax.tree.map(lambda x, y: bool((x != y).any()), before, state.params))
    )
    for name, state in states.items()
  }
  assert moved == {"policy": False, "own_right": True}


@pytest.mark.parametrize(
  "overrides",
  [
    f"{TWO} roles.swap_every=1 method=ppo loss.kl_coef=0.1 loss.kl_target=0.01",
    f"{LEAGUE} rollout.staleness=1 checkpoint.every=1",
    f"{LEAGUE} eval.opponent=reference curriculum.pool=4 replay.per_task=1 filter.rounds=2",
  ],
)
def test_a_resumed_run_equals_an_unbroken_one(train, overrides, tmp_path, monkeypatch):
  whole, parted = train(overrides, tmp_path / "whole"), tmp_path / "parted"

  def stop_after_two(self, done, *states, original=Monitor.save_and_evaluate):
    original(self, done, *states)
    if done.number == 2:
      raise RuntimeError("stopped")

  with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="stopped"):
    patch.setattr(Monitor, "save_and_evaluate", stop_after_two)
    train(overrides, parted)
  assert train(overrides, parted) == whole
  first, second = (
    json.loads((run / "checkpoints/4/manifest.json").read_text())
    for run in (tmp_path / "whole", parted)
  )
  assert first == second and ("own_right_params" in first) == (TWO in overrides)


def test_a_league_keeps_its_snapshots_and_meets_them(train, tmp_path):
  rows = train(f"{LEAGUE} league.every=2 checkpoint.keep=1 steps=7", tmp_path)
  assert sorted(steps_in(tmp_path / "checkpoints")) == [0, 4, 6, 7]
  assert [row["league/size"] for row in rows] == [1, 1, 2, 2, 2, 2, 2]
  assert all(row["episodes"] == 16 and row["league/opponent_age"] < 4 for row in rows)


@pytest.mark.parametrize(
  ("overrides", "metric"),
  [
    ("method=oprl prm.gate=off", "prm/loss"),
    (f"{TWO} method=math_shepherd prm.forked_episodes=1 prm.rollouts=2", "spent/labelling_tokens"),
    ("env.name=tests.roles.support:AgainstItsStart", "losses"),
    ("method=spear replay.warmup=0.1 curriculum.priority=failure curriculum.pool=4", "grad_norm"),
    ("branching.roots=0.5 roles.opponent=reference", "spent/forks"),
    ("mesh.fsdp=2 mesh.tensor=2 roles.players.right=own", "player/own_right/grad_norm"),
    ("method=amft roles.players.right=tests.roles.support:lowest", "grad_norm"),
  ],
)
def test_other_parts_work_with_roles(train, overrides, metric, tmp_path):
  assert all(row[metric] > 0 for row in train(f"{overrides} steps=2", tmp_path))


def test_a_frozen_run_with_another_tokenizer_and_size_plays_and_a_phase_adds_a_player(
  train, tmp_path
):
  train("env.name=tests.roles.support:Alone model.width=16 steps=0", other := tmp_path / "other")
  phases = [{"steps": 2}, {"roles.players": {"right": "own"}}]
  rows = train(f"roles.players.right=frozen:{other}", tmp_path / "run", phases=phases)
  assert [("losses" in row, "player/own_right/grad_norm" in row) for row in rows] == [
    *[(True, False)] * 2,
    *[(False, True)] * 2,
  ]


def test_a_mixture_holds_a_game_beside_a_task_for_one(train, tmp_path):
  env = Mixture({"game": Signals(), "solo": Alone()})
  [row] = train("steps=1 roles.opponent=random", tmp_path, **{"env.name": env})
  assert row["member/game/episodes"] == row["member/solo/episodes"] == 8 and "losses" in row


def test_a_second_adapter_shares_the_base_and_resumes(tmp_path, tmp_path_factory):
  support.write_llama(base := tmp_path_factory.mktemp("base"))
  settings = f"{TWO} model.source={base} lora.rank=2 cold_start.steps=0 rollout.max_tokens=256"
  for name, steps in ("whole", 2), ("parted", 1), ("parted", 2):
    run(resolve(config_of(f"{settings} steps={steps}")), tmp_path / name)
  whole, parted = (
    json.loads((tmp_path / name / "checkpoints/2/manifest.json").read_text())
    for name in ("whole", "parted")
  )
  first, second = whole["params"], whole["own_right_params"]
  assert whole == parted and first["arrays"] == second["arrays"] and first != second
  assert not set(second["arrays"]) & set(whole["frozen"]["arrays"])
