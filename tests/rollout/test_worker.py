"""These tests cover the rollout loop and its episodes, on a scripted engine."""

import dataclasses
import threading

import pytest

from agentrl_jax.analysis import metrics
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.data.conversations import Conversation
from agentrl_jax.envs import Environment, Feedback, Message, Task, TurnLimits
from agentrl_jax.envs.blocks import Blocks
from agentrl_jax.learner import batches
from agentrl_jax.rollout.demonstrations import tokenize
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from agentrl_jax.tools import ToolUnavailableError
from tests import support
from tests.scripted import ScriptedEngine, random_tokens

BUDGETS = Budgets(max_turns=3, max_tokens=320, max_turn_tokens=12, max_observation_tokens=32)
SHORT, ONE_TOKEN, UNENDING = random_tokens(1, 6), random_tokens(1), random_tokens(99)


class Endless(Environment):
  """A task's data says how it behaves. By default it is never done."""

  def __init__(self):
    self.opened, self.closed, self.draws = 0, 0, []

  def reset(self, task):
    if task.data.get("raises") == "reset":
      raise KeyError("no such world")
    self.opened += 1
    return task, task.data.get("prompt", "ab").format(self.opened)

  def step(self, task, action, rng):
    if task.data.get("raises") == "step":
      raise ValueError("not an integer")
    if task.data.get("raises") == "outage":
      raise ToolUnavailableError
    task.data.get("call", lambda: None)()
    self.draws.append(rng.random())
    return task, Feedback(
      task.data.get("observation", "a"),
      task.data.get("reward", 1.0),
      task.data.get("done", False),
      success=True,
    )

  def close(self, state):
    self.closed += 1


@pytest.fixture
def roll(chatml):
  def roll(
    *data, size=2, script=SHORT, engine=None, env=None, terms=None, step=1, worker=(), **budgets
  ):
    budgets = dataclasses.replace(BUDGETS, **budgets)
    worker = RolloutWorker(
      EpisodeSpec(env or Endless(), chatml, budgets, terms or {}), **dict(worker)
    )
    tasks = {(step, index): Task(str(index), data=entry) for index, entry in enumerate(data)}
    return worker.roll_out(engine or ScriptedEngine(script), tasks, size, Sampling())

  return roll


def test_the_limit_on_sampled_tokens_spans_rewritten_contexts(roll):
  env = Blocks(Endless(), context="window", window=1)
  [group] = roll({}, env=env, script=ONE_TOKEN, max_turns=9, max_sampled_tokens=5)
  assert {(e.stop, e.policy_tokens) for e in group.episodes} == {("max_tokens", 5)}


class Limiting(Endless):
  def turn_limits(self, task):
    return task.data["limits"]


def test_each_turn_has_the_stop_strings_and_token_limit_that_its_environment_sets(roll):
  engine, stops = ScriptedEngine(UNENDING), []
  generate = engine.generate
  engine.generate = lambda *args, **more: stops.append(args[1].strings) or generate(*args, **more)
  limits = TurnLimits(("a",), 3), TurnLimits(("b",), 99), TurnLimits("c"), TurnLimits((), -1)
  env = Blocks(Limiting())
  groups = roll(*({"limits": each} for each in limits), size=1, env=env, engine=engine)
  short, long, *malformed = metrics.episodes_of(groups)
  assert sorted(stops) == [("a",)] * 3 + [("b",)]
  assert (short.stop, short.policy_tokens) == ("max_turns", 3 * 3)
  assert (long.stop, long.policy_tokens) == ("max_turn_tokens", BUDGETS.max_turn_tokens)
  assert "`stop_strings` must" in malformed[0].error and "max_tokens must" in malformed[1].error


def actions(groups):
  return [tuple(t.action.tokens for t in e.turns) for e in metrics.episodes_of(groups)]


@pytest.mark.parametrize("worker", [{}, {"workers": 3}, {"workers": 3, "wait_for_tools": False}])
def test_scheduling_does_not_change_what_is_sampled(roll, worker):
  tasks = [{"prompt": "ab" * n, "done": n % 2} for n in range(1, 6)]
  one_by_one = roll(*tasks, size=3, engine=ScriptedEngine(SHORT, capacity=1))
  assert actions(roll(*tasks, size=3, worker=worker)) == actions(one_by_one)


def test_a_finished_episode_gives_its_slot_to_the_next_while_others_go_on(roll):
  calls = []
  tasks = [{"done": n > 0, "call": lambda n=n: calls.append(n)} for n in range(7)]
  roll(*tasks, size=1, script=ONE_TOKEN)
  assert calls == [0, 1, 2, 3, 0, 4, 5, 6, 0]


def test_a_slow_tool_holds_up_no_other_episode(roll):
  others_done, count = threading.Event(), iter(range(5 * 3 - 1, -1, -1))

  def slow():
    assert others_done.wait(60)

  def quick():
    if next(count) == 0:
      others_done.set()

  worker = {"workers": 4, "wait_for_tools": False}
  groups = roll({"call": slow}, *[{"call": quick}] * 5, size=1, worker=worker)
  assert [episode.stop for episode in metrics.episodes_of(groups)] == ["max_turns"] * 6


@pytest.mark.parametrize("workers", [0, 2])
def test_an_abandoned_rollout_closes_its_environments_and_frees_the_cache(roll, workers):
  env, engine = Endless(), ScriptedEngine(lambda context, rng: 1 / 0 if context.parent else [5])
  with pytest.raises(ZeroDivisionError):
    roll({}, {}, {}, env=env, engine=engine, worker={"workers": workers})
  assert env.closed == env.opened == 4 and not engine.idle


def test_every_episode_and_turn_has_its_own_randomness(roll):
  env = Endless()
  first, again, later = (roll({}, {}, {}, env=env, step=step) for step in (1, 1, 2))

  assert actions(first) == actions(again) and len(set(actions(first) + actions(later))) == 12
  assert len(env.draws) == 54 and len(set(env.draws)) == 36
  left, right = first[0].episodes
  assert left.turns[0].action.parent is right.turns[0].action.parent


def test_no_two_turns_share_a_sampling_key_and_a_group_shares_its_task(roll, monkeypatch):
  engine, worlds, reset = ScriptedEngine(SHORT), [], Endless.reset
  monkeypatch.setattr(Endless, "reset", lambda *a: worlds.append(a[-1]) or reset(*a))
  groups = [group for step in (1, 2) for group in roll({}, {}, engine=engine, step=step)]
  seeds = [request.seed for request in engine.requests]
  assert len(seeds) == len(set(seeds)) == 2 * 2 * 2 * BUDGETS.max_turns
  assert worlds == [group.task for group in groups for _ in range(2)]


def test_siblings_with_different_prompts_are_still_one_group(roll, chatml):
  groups = roll({"prompt": "scratch/{}"}, {"prompt": "scratch/{}"})
  assert [[e.prompt[0].content[-1] for e in g.episodes] for g in groups] == [["1", "2"], ["3", "4"]]


def test_ten_tasks_in_four_slots_are_each_run_once(roll):
  groups = roll(*[{}] * 10, size=1)
  assert [e.task.id for e in metrics.episodes_of(groups)] == list(map(str, range(10)))


def test_each_ending_has_its_reason(roll, chatml):
  def ending(*data, **settings):
    [episode] = roll(*data, size=1, **settings)[0].episodes
    return episode.stop, len(episode.turns)

  prompt = len(chatml.prompt([Message("user", "ab")]))
  between = len(chatml.follow_up("a", closed=False))
  assert ending({}) == ("max_turns", 3)
  assert ending({"done": True}) == ("done", 1)
  assert (
    ending({}, script=UNENDING) == ending({"done": True}, script=UNENDING) == ("max_turn_tokens", 1)
  )
  assert ending({}, script=UNENDING, max_tokens=prompt + 2) == ("max_tokens", 1)
  assert ending({}, script=ONE_TOKEN, max_tokens=prompt + 1 + between) == ("max_tokens", 1)
  assert ending({}, script=ONE_TOKEN, max_tokens=prompt + 2 + between) == ("max_tokens", 2)
  assert ending({}, max_tokens=prompt) == ("prompt_too_long", 0)


def test_an_episode_that_meets_a_limit_reaches_the_estimator_as_truncated(roll, chatml):
  prompt = len(chatml.prompt([Message("user", "ab")]))
  between = len(chatml.follow_up("a", closed=False))
  ended = roll({"done": True}, {}, size=1, script=ONE_TOKEN)
  filled, cut = (
    roll({}, size=1, script=ONE_TOKEN, max_tokens=prompt + between + spare) for spare in (1, 2)
  )
  episodes = metrics.episodes_of(ended + filled + cut)
  assert batches.experience(episodes, range(4), 36).truncated.tolist() == [False, True, True, True]


def test_a_prompt_that_is_too_long_is_counted_and_never_cut_to_fit(roll):
  groups = roll({"prompt": "x" * BUDGETS.max_tokens}, {})
  assert [len(group.scored) for group in groups] == [0, 2]
  assert not any(episode.turns for episode in groups[0].episodes)
  row = metrics.episode_metrics(metrics.episodes_of(groups))
  assert (row["stop/prompt_too_long"], row["failed_episodes"]) == (0.5, 2)


def test_a_huge_observation_is_shortened(roll):
  [episode] = roll({"observation": "x" * 2**20}, size=1)[0].episodes
  assert len(episode.turns) == 3 and "[...]" in episode.turns[0].feedback.observation


@pytest.mark.parametrize(
  ("fault", "message"),
  [
    ({"raises": "reset"}, "no such world"),
    ({"raises": "step"}, "not an integer"),
    ({"reward": float("nan")}, "is nan"),
    ({"reward": None}, "is None"),
    ({"observation": None}, "Feedback.observation must be text"),
    ({"bonus": None}, "'bonus' is None"),
  ],
)
def test_a_fault_costs_its_episode_and_is_counted(roll, fault, message):
  env, terms = Endless(), {"bonus": lambda episode: episode.task.data.get("bonus", 0.5)}
  broken, healthy = roll(fault, {}, env=env, terms=terms)
  assert all(e.stop == "error" and message in e.error for e in broken.episodes)
  row = metrics.episode_metrics(broken.episodes + healthy.episodes)
  assert (row["stop/error"], row["reward"], row["reward/bonus"]) == (0.5, 3.5, 0.5)
  assert (row["success"], row["failed_episodes"]) == (0.5, 2) and env.closed == env.opened


def test_an_outage_is_not_a_wrong_answer(roll):
  row = metrics.episode_metrics(metrics.episodes_of(roll({"raises": "outage"}, {})))
  assert (row["stop/unavailable"], row["success"], row["episodes"]) == (0.5, 1, 2)


def test_a_demonstration_trains_on_actions_and_their_end_tokens_alone(chatml):
  exchanges = (
    ("<s1>q</s1>", Feedback(" r ", inline=True)),
    ("first", Feedback("more")),
    ("last", Feedback(done=True)),
  )
  conversation = Conversation("here", (Message("user", "ab"),), exchanges)
  episode = tokenize(conversation, chatml, BUDGETS, ["</s1>"])
  encode, end = chatml.tokenizer.encode, chatml.end_token
  actions = [list(turn.action.tokens) for turn in episode.turns]
  assert actions == [encode("<s1>q</s1>"), [*encode("first"), end], [*encode("last"), end]]
  whole = [("user", "ab"), ("assistant", "<s1>q</s1> r first"), ("user", "more")]
  expected = chatml.prompt([Message(*message) for message in whole])
  assert support.context_of(episode.turns[-1]) == expected

  short = dataclasses.replace(BUDGETS, max_tokens=len(expected) + 1)
  cut = tokenize(conversation, chatml, short, ["</s1>"])
  assert (len(cut.turns), cut.stop) == (2, "max_tokens")
