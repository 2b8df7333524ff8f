"""Every simulator passes the shared suite, and the suite catches what it is for."""

import dataclasses
import random

import pytest

from agentrl_jax import InputError
from agentrl_jax.cli import playing
from agentrl_jax.envs import Environment, Feedback, Task, check_environment, conformance
from agentrl_jax.text.terminal import outcome_line
from tests import support

SIMULATORS = [
  ("quickstart", ""),
  ("quickstart", "env.search.hops=3 env.syntax=hermes"),
  ("unseen_questions", ""),
  ("word_problems", "env.syntax=fenced"),
  ("bandit", ""),
  ("bandit", "env.bandit.payouts=gaussian env.bandit.contexts=3 env.bandit.gap=0"),
  ("bandit", "env.bandit.pulls=1 env.block.episodes=5 env.block.context=window"),
  ("gridworld", "env.gridworld.walls=4 env.gridworld.reward=dense"),
  ("frozen_lake", ""),
  ("frozen_lake", "env.frozen_lake.slippery=true env.frozen_lake.reward=dense"),
  ("sokoban", ""),
  ("sokoban", "env.sokoban.boxes=2 env.sokoban.depth=6 env.sokoban.moves_per_turn=3"),
  ("minesweeper", "env.minesweeper.size=5 env.minesweeper.mines=3 rollout.max_turns=22"),
  ("dark_room", "env.block.episodes=1"),
  ("dark_room", "env.block.episodes=1 env.dark_room.once=true env.dark_room.size=3"),
  ("dark_room", "env.block.context=episode env.block.same_task=false"),
  ("key_to_door", "env.key_to_door.reward=dense"),
  ("sat", ""),
  ("locks", ""),
  ("locks", "env.locks.decisive=4 env.locks.clicks=false env.locks.graded=true"),
  ("trivia", "env.trivia.answers=2 env.trivia.failure_rate=0.1 rollout.max_turns=9"),
  ("trivia", "env.trivia.famous=16 env.trivia.self_search=true env.trivia.answers=2"),
  ("searchgym", "env.searchgym.hops=3 env.searchgym.parallel=0.5 rollout.max_turns=13"),
  ("sql", "env.sql.joins=true env.sql.conditions=2 env.sql.match=partial"),
  ("support", "env.support.requests=3 rollout.max_turns=11 env.syntax=llama"),
  ("support", ""),
  ("memory", "env.memory.events=30 rollout.max_turns=31"),
  ("lookup", "env.lookup.keys=64 env.lookup.letters=8 env.lookup.unsolvable=0.5"),
  ("filler", ""),
  ("recommend", ""),
  ("text2grad", ""),
  ("rewrite", ""),
  ("rerank", ""),
  ("many_tools", ""),
  ("many_tools", "env.many_tools.results=0 env.many_tools.own_words=true env.syntax=hermes"),
  ("two_hops", "env.name=cloze env.cloze.places=3"),
  ("two_hops", "env.name=cloze env.cloze.places=3 env.cloze.reorder=true"),
  ("two_hops", "env.verdicts=true rollout.max_turns=7"),
  ("trivia", "env.verdicts=true rollout.max_turns=9 env.syntax=llama"),
]


@pytest.mark.parametrize("in_words", [False, True])
@pytest.mark.parametrize(("name", "overrides"), SIMULATORS)
def test_simulators_conform(name, overrides, in_words):
  env, turns = support.environment(name, f"{overrides} env.instructions={in_words}")
  assert len(check_environment(env, turns)) == 5


class Count(Environment):
  def reset(self, task):
    return [0], "count"

  def step(self, state, action, rng):
    state[0] += 1
    return state, Feedback(str(state), done=state == [3], success=action == "go")

  def fork(self, state):
    return list(state)

  def oracle(self, state):
    return "go"


@pytest.mark.parametrize(
  ("fault", "message"),
  [
    ({"fork": lambda self, state: state}, "forks are independent"),
    ({"oracle": lambda self, state: "stop"}, "did not win"),
    ({"optimal_value": lambda self, state: 1.0}, "-1.000 from `optimal_value`"),
    ({"reset": lambda self, task: ([0], str(random.random()))}, "two prompts"),
    ({"reset": lambda self, task, shared=[0]: (shared, "")}, "went two ways"),
    ({"step": lambda self, s, action, rng: (s, Feedback(action[0]))}, "garbage never.*IndexError"),
    ({"step": lambda self, s, *_: (s, Feedback(reward=float("nan")))}, "reward 'env' is nan"),
    ({"tasks": lambda self, split: [Task("0")]}, "in both splits"),
  ],
)
def test_the_suite_finds_each_fault(fault, message):
  check_environment(Count())
  with pytest.raises(InputError, match=message):
    check_environment(type("Faulty", (Count,), fault)())


@pytest.mark.parametrize("name", ["frozen_lake", "sokoban", "key_to_door", "sat", "sql", "memory"])
def test_no_held_out_task_is_shown_as_one_in_training_is(name):
  env, _ = support.environment(name, "env.instructions=true")

  def worlds(split):
    resets = map(env.reset, env.tasks(split)[:300])
    hidden = {"key_to_door": lambda s: s.level, "memory": dataclasses.astuple}.get(name)
    return {hidden(state) if hidden else str(prompt) for state, prompt in resets}

  assert len(held_out := worlds("eval")) > 8 and not held_out & worlds("train")


def test_settings_that_leave_no_way_to_finish_are_refused():
  with pytest.raises(InputError, match=r"max_turns=2 is too low.*env\.search.*needs 3"):
    support.environment("quickstart", "rollout.max_turns=2")
  env, _ = support.environment("sat", "env.sat.variables=1 env.sat.literals=1 env.sat.clauses=1")
  with pytest.raises(InputError, match="too few different tasks"):
    [env.reset(env.tasks(split)[0]) for split in ("train", "eval")]


@pytest.mark.parametrize(
  "name", ["quickstart", "searchgym", "word_problems", "frozen_lake", "sokoban"]
)
def test_each_of_the_oracles_steps_makes_progress_and_nonsense_makes_none(name):
  env, turns = support.environment(name, "env.block.context=window")
  for task in env.tasks("eval")[:8]:
    (state, _), rng = env.reset(task), random.Random(0)
    for _ in range(turns):
      before = env.progress(state)
      assert env.progress(env.step(state, "?", rng)[0]) == before
      state, feedback = env.step(state, env.oracle(state), rng)
      if feedback.done:
        break
      assert env.progress(state) > before
    assert feedback.success


def test_a_truncated_episode_is_scored_in_baselines_and_in_play(capsys):
  class Endless(Environment):
    def reset(self, task):
      return 0, "go"

    def step(self, state, action, rng):
      return state + 1, Feedback("on", 0.5)

    def score_truncated(self, state):
      return Feedback(reward={"env": 1, "turns": state}, success=True)

  env, player = Endless(), lambda state, rng: "x"
  assert conformance.score(env, player, max_turns=2, tasks=1) == conformance.Score(1, 4)
  assert conformance.reward_names(env, max_turns=2) == {"env", "turns"}
  playing.play(env, Task("t"), player, max_turns=2, seed=0)
  assert capsys.readouterr().out.splitlines()[-1] == outcome_line(True, 4, "max_turns")
