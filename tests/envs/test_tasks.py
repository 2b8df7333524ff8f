"""Bandits, blocks, SAT, the search worlds, memory and customer service."""

import itertools
import random
import re
import statistics

import pytest

from agentrl_jax.envs import Bandit, GraphSearch, Memory, Sat, SearchGym, Support
from agentrl_jax.envs.bandit import BanditState, Pull
from agentrl_jax.envs.blocks import Blocks
from agentrl_jax.envs.conformance import score
from agentrl_jax.envs.protocol import players
from agentrl_jax.envs.sat import Formula
from agentrl_jax.rollout.demonstrations import demonstrate
from agentrl_jax.tools import ToolUnavailableError
from tests.support import played

TASK = Bandit().tasks("train")[0]


@pytest.mark.parametrize(("payouts", "contexts"), [("bernoulli", 1), ("gaussian", 2)])
def test_bandit_players_earn_what_theory_says(payouts, contexts):
  env = Bandit(pulls=60, gap=0, payouts=payouts, contexts=contexts)
  earned = {name: score(env, player, 60, 200).reward for name, player in players(env).items()}
  assert (earned["random"], earned["oracle"]) == pytest.approx((1 / 2, 3 / 4), abs=0.035)
  for name in ("ucb1", "thompson"):
    assert earned["random"] + 0.08 < earned[name] < earned["oracle"]


def test_ucb1_by_hand():
  def choice(wins):  # b lost its one pull of 9, so its bound is 2.096. That of a is mean + 0.741.
    history = (Pull(0, "b", -0.5), *(Pull(0, "a", n < wins) for n in range(8)), Pull(1, "b", 9))
    state = BanditState(({"a": 0, "b": 0},) * 2, (0,), history)
    return Bandit().baselines()["ucb1"](state, random.Random(0))

  assert (choice(6), choice(7)) == ("b", "a")  # 1.491 < 1.596 < 1.616


def test_a_block_keeps_its_hidden_task_unless_told_not_to():
  def best_arms(**settings):
    env = Blocks(Bandit(pulls=2, instructions=False), episodes=8, **settings)
    exchanges = demonstrate(env, TASK, players(env)["oracle"], random.Random(0), 99).exchanges
    assert [f.boundary for _, f in exchanges] == [False, True] * 8
    assert [f.done for _, f in exchanges] == [False] * 15 + [True]
    assert 0.6 < sum(f.reward["payout"] for _, f in exchanges) <= 1
    return {action for action, _ in exchanges}

  assert len(best_arms()) == 1 < len(best_arms(same_task=False))


def test_context_policies():
  def contexts(**settings):
    env = Blocks(Bandit(pulls=2, instructions=False), episodes=3, **settings)
    return [f.context and [m.content for m in f.context] for f in played(env, TASK, *"xyz")[1]]

  assert contexts() == [None] * 3
  assert contexts(context="episode") == [None, ["arms a b c"], None]
  last = ["arms a b c", "y", "invalid\nnew episode\narms a b c", "z", "invalid"]
  assert contexts(context="window", window=2) == [None, None, last]


def test_sat_has_saturns_difficulty_and_chance_rates():
  assert Sat(3, 5, 5).difficulty == pytest.approx(5.63, abs=0.005)
  for clauses, chance in [(5, 0.509), (13, 0.172)]:
    env = Sat(3, 5, clauses)
    formulas = [env.reset(task)[0] for task in env.tasks("train")[:400]]
    solved = [f.holds(values) for f in formulas for values in itertools.product((0, 1), repeat=5)]
    assert statistics.fmean(solved) == pytest.approx(chance, abs=0.012)


@pytest.mark.parametrize(
  ("action", "reward"),
  [
    (r"\boxed{111}", 1),
    (" !A !B C", 1),
    (r"<answer>\boxed{111}</answer>", 1),
    (r"\boxed{010}", 0),
    (r"\boxed{11}", -1),
    (r"\boxed{121}", -1),
    (r"\boxed{010} \boxed{111}", -1),
  ],
)
def test_any_satisfying_assignment_of_the_right_length_counts(action, reward):
  formula = Formula((((0, True), (1, False)),), (True, False, False))
  assert sum(Sat(2, 3, 1).step(formula, action, None)[1].reward.values()) == reward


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


@pytest.mark.parametrize("unseen", [False, True])
def test_search_questions_are_held_out_only_on_request(unseen):
  env = GraphSearch(unseen_questions=unseen)
  trained, held_out = (
    set(map(env.question, env.tasks(split)[:count]))
    for split, count in (("train", 1200), ("eval", 150))
  )
  assert len(trained | held_out) == 16 * 3 * 3
  assert trained.isdisjoint(held_out) if unseen else held_out <= trained
  # Training asks about each person, and follows each pair of relations.
  assert len({question.split()[-2] for question in trained}) == 16
  assert len({question.rsplit(maxsplit=2)[0] for question in trained}) == 3 * 3


def test_searchgym_questions_are_answered_by_reading_just_their_supporting_pages():
  env, kinds = SearchGym(hops=3, parallel=0.5, entities=3600, worlds=1), set()
  for task in env.tasks("eval")[:30]:
    (search, open_), question, values, read = env.tools(task), env.question(task), [], []
    operation, chains = re.fullmatch(r"Find (?:the (sum|larger) of )?(.*)\.", question).groups()
    for chain in chains.split(" and "):
      *facts, value = chain.removeprefix("the ").replace(" of the ", " of ").split(" of ")
      for fact in reversed(facts):
        read.append(search(f"tell me about {value}").partition(":")[0])
        value = re.search(rf"The {fact} of {value} is (\w+)", open_(read[-1]))[1]
      values.append(value)
    answer = {"sum": sum, "larger": max}[operation](map(int, values)) if operation else values[0]
    assert env.is_correct(task, str(answer)) and not env.is_correct(task, f"-{answer}0")
    assert read == env.supporting_pages(task) and str(answer) not in question
    kinds.add(operation)
  assert len(kinds) == 3
  assert env.puzzle(task).world.facts != env.puzzle(TASK).world.facts


def test_memory_actions_edit_all_that_the_policy_sees():
  actions = ["add x", "add y", "add z", "update 1 w", "update 3 v", "delete 2", "delete", "noop"]
  _, feedbacks = played(Memory(events=9, notes=2, instructions=False), TASK, *actions)
  notes = [f.context[0].content.partition(" news")[0].removeprefix("notes ") for f in feedbacks]
  assert notes == ["1 x", *["1 x 2 y"] * 2, *["1 w 2 y"] * 2, *["1 w"] * 3]
  assert [n for n, f in enumerate(feedbacks) if not f.valid] == [2, 4, 6]
  assert all(len(f.context) == 1 for f in feedbacks)


def a_cancellation(env):
  cases = ((task, Support(1).reset(task)[0].case) for task in env.tasks("train"))
  return next(
    (task, case, case.wishes[0]) for task, case in cases if case.wishes[0].kind == "cancel"
  )


def test_support_is_graded_on_the_database_and_on_what_was_told():
  env = Support(requests=1)
  task, case, wish = a_cancellation(env)
  cancel, told = f"<cancel> {wish.number} </cancel>", f"You get ${wish.order.price}."
  other = f"<take_back> {wish.number % 4 + 1} </take_back>"
  assert case.email not in str(env.reset(task)[1])
  assert case.email in played(env, task, "Your e-mail?")[1][0].observation
  for actions, passes in [
    ([cancel, told], True),
    ([cancel, "Done."], False),
    ([cancel, f"You get 1{wish.order.price}."], False),
    ([told], False),
    ([cancel, str([order.price for order in case.orders])], False),
    ([cancel + other, told], False),
  ]:
    last = played(env, task, *actions)[1][-1]
    assert (last.done, last.success) == (True, passes)


def test_the_customer_can_be_a_model_whose_outage_is_not_a_wrong_answer(serve, monkeypatch):
  def answer(route, body):
    requests.append((route, body))
    line = "###STOP###" if "$" in body["messages"][-1]["content"] else "Cancel it."
    return {"choices": [{"message": {"role": "assistant", "content": line}}]}

  monkeypatch.setenv("AGENTRL_USER_API_KEY", "key")
  env, requests = Support(1, f"{serve(answer)}/v1", "model"), []
  task, case, wish = a_cancellation(env)
  actions = "Yes?", f"<cancel> {wish.number} </cancel>", f"${wish.order.price}"
  assert played(env, task, *actions)[1][-1].success
  route, body = requests[-1]
  assert (route, body["model"], len(requests)) == ("/v1/chat/completions", "model", 3)
  assert [m["role"] for m in body["messages"][2:]] == ["assistant", "user"] * 2
  assert case.email in body["messages"][0]["content"] and "<cancel>" not in str(body)
  assert serve.headers["Authorization"] == "Bearer key"
  serve.stop()
  with pytest.raises(ToolUnavailableError):
    env.reset(task)
