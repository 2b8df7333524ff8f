import random
import re

import pytest

from agentrl_jax.envs import Bandit, GraphSearch, Gridworld
from agentrl_jax.rollout.demonstrations import demonstrate

ENVS = [
  Bandit(),
  Gridworld(size=5, walls=6, instructions=False),
  GraphSearch(),
  GraphSearch(hops=4, syntax="hermes"),
]
every_env = pytest.mark.parametrize("env", ENVS, ids=repr)


def success_rate(env, player, count):
  rng = random.Random(0)
  plays = [demonstrate(env, task, player, rng, 25) for task in env.tasks("eval")[:count]]
  return sum(play.exchanges[-1][1].success for play in plays) / count


@every_env
def test_the_oracle_always_wins(env):
  assert success_rate(env, lambda state, _: env.oracle(state), 100) == 1


@pytest.mark.parametrize(
  ("env", "low", "high"), [(Bandit(), 0.29, 0.38), (GraphSearch(), 0.1, 0.2)]
)
def test_random_actions_win_by_chance(env, low, high):
  assert low < success_rate(env, env.random_action, 1000) < high


@every_env
def test_the_same_seed_gives_the_same_episode(env):
  first, again, other = (
    demonstrate(env, env.tasks("train")[0], env.random_action, random.Random(seed), 9)
    for seed in (0, 0, 1)
  )
  assert first == again and first.prompt == other.prompt and first.exchanges != other.exchanges


@every_env
def test_a_fork_does_not_disturb_its_origin(env):
  state, _ = env.reset(env.tasks("train")[0])
  before, fork = repr(state), env.fork(state)
  fork, _ = env.step(fork, env.oracle(fork), random.Random(0))
  assert repr(state) == before != repr(fork)


@every_env
def test_garbage_never_raises_or_wins(env):
  rng = random.Random(0)
  bits = [
    "<search>",
    "</search>",
    "<tool_call>",
    "</tool_call>",
    "{",
    '"',
    "\ud800",
    "\0",
    "7",
    " ",
  ]
  state, _ = env.reset(env.tasks("train")[0])
  for _ in range(300):
    _, feedback = env.step(state, "".join(rng.choices(bits, k=rng.randrange(8))), rng)
    assert not feedback.success and not any(feedback.reward_parts.values())


def test_gridworld_holds_out_pairs_of_start_and_goal():
  env = Gridworld(instructions=False)
  train, held_out = (
    {re.sub("wall .. ", "", env.reset(task)[1]) for task in env.tasks(split)[:2000]}
    for split in ("train", "eval")
  )
  assert len(held_out) > 30 and not train & held_out


def test_gridworld_edges_and_walls_block():
  env = Gridworld(size=3, walls=1, instructions=False)
  wanted = "wall b1 goal c3 at a1"
  resets = (env.reset(env.tasks(split)[i]) for i in range(5000) for split in ("train", "eval"))
  state, seen = next(state for state, prompt in resets if prompt == wanted), []
  for move in ["up", "right", "jump", "Down.", "down", "right", "right"]:
    state, feedback = env.step(state, move, random.Random(0))
    seen.append(feedback.observation[3:])
  assert seen == ["a1", "a1", "a1", "a2", "a3", "b3", "c3"] and feedback.success


def test_a_search_question_is_answered_by_following_its_relations():
  env = GraphSearch(hops=3)
  for task in env.tasks("eval")[:50]:
    [search], words = env.tools(task), env.question(task).split()
    name = words[-2]
    for relation in reversed(words[3:-2:3]):
      assert not env.is_correct(task, name)
      assert f"{relation} {search(f'{name} {relation}')}" in search(name)
      name = search(f"Who is {name.title()}'s {relation}?")
    assert env.is_correct(task, name)
