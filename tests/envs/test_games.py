import collections
import dataclasses
import random
import re

import pytest

from agentrl_jax.core.records import Task
from agentrl_jax.envs import DarkRoom, FrozenLake, Gridworld, KeyToDoor, Minesweeper, Sokoban
from agentrl_jax.envs.games import grid
from agentrl_jax.envs.games.dark import Agent
from agentrl_jax.envs.games.frozen_lake import Lake
from agentrl_jax.envs.games.minesweeper import Board
from agentrl_jax.envs.games.walk import WalkState


def walk(env, state, *actions):
  feedbacks = []
  for action in actions:
    state, feedback = env.step(state, action, random.Random(0))
    feedbacks.append(feedback)
  return feedbacks


def test_gridworld_hints_say_whether_a_move_came_closer():
  env, rng = Gridworld(size=6, walls=0, hints=True, instructions=False), random.Random(0)
  state, _ = env.reset(Task("", 3))
  goal, start = state.level.goal, state.position
  for move in env.moves:
    after, feedback = env.step(state, move, rng)
    old, new = (abs(goal[0] - y) + abs(goal[1] - x) for y, x in (start, after.position))
    assert feedback.observation.split()[:2] == ["warmer" if new < old else "colder", "at"]


def test_gridworld_holds_out_pairs_of_start_and_goal():
  env = Gridworld(instructions=False)
  train, held_out = (
    {re.sub("wall .. ", "", env.reset(task)[1][0].content) for task in env.tasks(split)[:2000]}
    for split in ("train", "eval")
  )
  assert len(held_out) > 30 and not train & held_out


def test_gridworld_edges_and_walls_block():
  env = Gridworld(size=3, walls=1, instructions=False)
  wanted = "wall b1 goal c3 at a1"
  resets = (env.reset(env.tasks(split)[i]) for i in range(5000) for split in ("train", "eval"))
  state, seen = next(state for state, prompt in resets if prompt[0].content == wanted), []
  for move in ["up", "right", "jump", "Down.", "down", "right", "right"]:
    state, feedback = env.step(state, move, random.Random(0))
    seen.append(feedback.observation[3:])
  assert seen == ["a1", "a1", "a1", "a2", "a3", "b3", "c3"] and feedback.success


@pytest.mark.parametrize("slippery", [False, True])
def test_frozen_lake_has_gymnasiums_dynamics_and_optimal_values(slippery):
  gymnasium = pytest.importorskip("gymnasium", reason="needs the gymnasium extra")
  env, rng = FrozenLake(slippery=slippery, steps=12), random.Random(0)
  for task in env.tasks("train")[:4]:
    start, [_, picture] = env.reset(task)
    rows = picture.content.translate(str.maketrans("P_O", "SFH", " ")).splitlines()
    table = gymnasium.make("FrozenLake-v1", desc=rows, is_slippery=slippery).unwrapped.P
    for cell in set(start.level.distances) - {start.level.goal}:
      for number, move in enumerate(["left", "down", "right", "up"]):
        expected, seen = collections.Counter(), collections.Counter()
        for chance, *outcome in table[4 * cell[0] + cell[1]][number]:
          expected[tuple(outcome)] += chance
        for _ in range(200):
          after, feedback = env.step(dataclasses.replace(start, position=cell), move, rng)
          index = 4 * after.position[0] + after.position[1]
          seen[index, feedback.reward["goal"], feedback.done] += 1 / 200
        assert seen == pytest.approx(expected, abs=0.14)
    values = [0] * 16
    for _ in range(env.steps):
      values = [
        max(
          sum(p * (r + values[to] * (not end)) for p, to, r, end in row) for row in moves.values()
        )
        for moves in table.values()
      ]
    assert env.optimal_value(start) == pytest.approx(values["".join(rows).index("S")])


def test_several_moves_in_a_turn_stop_at_the_end_and_dense_rewards_add_up_to_one():
  env = FrozenLake(size=3, moves_per_turn=3, reward="dense", instructions=False)
  lake = Lake((0, 2), ((1, 1),), grid.distances_over(set(grid.cells(3)) - {(1, 1)}, (0, 2)))
  start = WalkState(lake, (0, 0), (0, 0), 5)
  away, bad, back = walk(env, start, "Down", "up jump", "<answer>up || right || right</answer>")
  assert (away.observation, away.reward) == ("holes r goal urr", {"goal": 0, "progress": -0.5})
  assert not bad.valid and back.success and back.reward == {"goal": 1, "progress": 1.5}
  [fell] = walk(env, start, "right down up")
  assert fell.done and not fell.success and not fell.truncated
  assert walk(env, start, "up up up", "up up right")[-1].truncated


def test_sokobans_distances_are_those_of_a_plain_search_on_its_picture():
  env, lengths = Sokoban(boxes=2, depth=9, size=7), set()
  for task in env.tasks("train")[:12]:
    state, [_, picture] = env.reset(task)
    rows = [row.split() for row in picture.content.splitlines()]

    def where(symbols, rows=rows):
      return frozenset(complex(r, c) for r, c in grid.cells(7) if rows[r][c] in symbols)

    walls, targets, length = where("#"), where("OS*"), 0
    reached = {(*where("PS"), where("X*"))}
    while not any(boxes == targets for _, boxes in reached):
      length, reached = (
        length + 1,
        {
          (player + step, boxes - {player + step} | {player + 2 * step} if pushes else boxes)
          for player, boxes in reached
          for step in (1, -1, 1j, -1j)
          for pushes in [player + step in boxes]
          if player + step not in walls and not (pushes and player + 2 * step in walls | boxes)
        },
      )
    assert length == env.distance(state.level, state.position)
    lengths.add(length)
  assert len(lengths) > 2


def test_dark_room_pays_for_each_step_on_the_goal():
  env, start = DarkRoom(instructions=False), WalkState((4, 6), (4, 4), (4, 4), 20)
  assert env.optimal_value(start) == 20 - 2 + 1
  seen = walk(env, start, "right", "right", "stay", "up")
  assert [(f.observation, f.reward["goal"], f.done) for f in seen] == [
    ("at f5", 0, False),
    ("at g5 goal", 1, False),
    ("at g5 goal", 1, False),
    ("at g4", 0, False),
  ]


def test_the_door_opens_only_with_the_key_which_is_mentioned_once():
  start = WalkState(((0, 2), (0, 1)), Agent((0, 0)), Agent((0, 0)), 9)
  seen = walk(KeyToDoor(size=3, instructions=False), start, "right", "right", "stay", "left")
  assert [f.observation for f in seen] == ["at b1", "at c1 key", "at c1", "at b1 door"]
  assert [f.reward["goal"] for f in seen] == [0, 1, 0, 1] and seen[-1].success


def test_minesweeper_opens_around_zeros():
  env, board = Minesweeper(3, 2, "dense", False), Board(((0, 0), (0, 2)), frozenset(), 7)
  first, again, outside, last = walk(env, board, "a3", "a3", "d1", "B1.")
  assert first.observation == "???/121/000" and first.reward == {"goal": 0, "progress": 6 / 7}
  assert not again.valid and not outside.valid and last.success and last.done
  [lost] = walk(env, board, "a1")
  assert lost.done and not lost.success
