"""The rewards for lists, queries, verdicts and predictions, by hand."""

import dataclasses
import math

import pytest

from agentrl_jax import Step
from agentrl_jax.core.records import Feedback, Source, StopReason
from agentrl_jax.core.step import next_step
from agentrl_jax.rewards.ranks import ndcg, relevance_score
from agentrl_jax.rewards.terms import Terms, balancing, lists, predictions, searching
from tests import support
from tests.rewards.test_terms import call, check, lost, with_env, won
from tests.support import group, tool_episode


def reporting(*feedbacks, text="", **fields):
  """An episode with a turn for each feedback, or for each dict of info."""
  plain = support.episode([1], *([[2], [3]] * len(feedbacks))[:-1])
  given = (x if isinstance(x, Feedback) else Feedback(info=x) for x in feedbacks)
  turns = (
    dataclasses.replace(t, feedback=x, text=text) for t, x in zip(plain.turns, given, strict=True)
  )
  return dataclasses.replace(plain, turns=tuple(turns), **fields)


def test_vpo_pays_for_candidates_that_differ():
  # With w uniform on [0, 1], the mean of max(w, 1 - w) is 3/4, and that of w is 1/2.
  diverse = reporting({"candidates": [[1, 0]]}, {"candidates": [[0, 1]]})
  copies, other = (reporting({"candidates": [x, x]}) for x in ([1, 0], [0, 1]))
  episodes = [diverse, copies, other, reporting({"candidates": []})]
  check(lists.Vpo(draws=2_000_000), episodes, [0.75, 0.5, 0.5, 0])
  first, second = lists.Vpo(draws=3)(group(copies, other), Step())
  assert first + second == pytest.approx(1) and abs(first - 0.5) > 0.01  # The draws are shared.


def test_erank_ranks_all_the_scores_of_a_query_together():
  def scoring(*scores):  # The first passage is the relevant one.
    infos = ({} if x is None else {"score": x, "relevant": n == 0} for n, x in enumerate(scores))
    return reporting(*(Feedback(reward=0.25, info=info) for info in infos))

  # In order, the scores are 9 (irrelevant), 8, 6 (irrelevant), 5, 2 (irrelevant).
  episodes = [scoring(8, 9, 2), scoring(5, 6, None)]
  values = lists.rank_rewards(episodes, [7, 7, 5])
  [paid] = Terms({"erank": lambda group, step: values}, {})([group(*episodes)], Step())
  rewards = [[sum(t.feedback.reward_parts.values()) for t in e.turns] for e in paid.episodes]
  assert rewards == [
    pytest.approx([1 / 2, -1 / 2, 1 - 9 / 100]),
    pytest.approx([1 / 4, -1 / 2, -1]),
  ]
  assert lists.rank_rewards([scoring(9, 9), scoring(9, 9)], [None] * 2)[0] == [0, -0.5]


def test_a_term_by_turn_must_give_each_turn_a_number():
  with pytest.raises(Exception, match="a number for each turn"):
    Terms({"mine": lambda group, step: [[1.0]]}, {})._with_terms(group(won(2)), Step())


def test_scores_and_ndcg():
  replies = "7", " <answer> 10 </answer>", "<think>9</think>0.", "11", "7 or 8", "-1", "7.5", ""
  assert list(map(relevance_score, replies)) == [7, 10, 0, *[None] * 5]
  assert ndcg([False, True, True], 2) == pytest.approx((0.6309 + 0.5) / 1.6309, abs=1e-4)


def test_rank_reward():
  ranks = [reporting({"rank": rank}) for rank in (1, 10, 11, 55, 100, 1000)]
  empty = reporting(Feedback(valid=False, info={"rank": 1000}))
  check(searching.RankReward(), [*ranks, empty], [2, 1, 89 / 90, 0.5, 0, 0, -0.1])


def test_chat_r1_pays_only_for_the_best_query():
  oracle = tool_episode(
    call("s", query="who"), call("s", query="capital of peru"), answer="old lima"
  )
  term = with_env(searching.ChatR1(), lambda task: oracle)
  twice = tool_episode(call("s", query="peru"), call("s", query="capital peru"), answer="lima")
  check(term, [twice, won(), lost()], [2 / 3 + 0.2 * 0.8, 1, 0])


def test_reseek():
  def judging(accepted, useful, success=False, repeated=False, answer="x"):
    info = {"accepted": accepted, "useful": useful, "repeated": repeated}
    return reporting(info, Feedback(reward=float(success), success=success, answer=answer))

  cases = [(True, True), (False, False), (True, False), (False, True)]
  check(searching.ReSeek(), [judging(*x) for x in cases], [0.3, 0.3, -0.6, -0.3])
  check(searching.ReSeek(), [judging(*x, True) for x in cases], [1.4, 1.4, 1.4, 0.7])
  unpaid = judging(True, True, repeated=True), judging(True, True, answer=None)
  check(searching.ReSeek(), unpaid, [0, 0])


def test_ur2_pays_for_searching_and_then_for_the_answer():
  closed = lost(1, source=Source.CLOSED_BOOK, stop=StopReason.MAX_TURNS)
  episodes = [won(), lost(1), won(3), closed]
  check(searching.Ur2(), episodes, [1, 6, 8, 0], step := Step(5, 8))
  check(searching.Ur2(), episodes, [3, 1, 3, 0], next_step(step))


def test_masa_scores_a_prediction_against_the_other_half():
  def solution(text, success, turns):
    return reporting(
      *[{}] * (turns - 1), Feedback(reward=float(success), success=success), text=text
    )

  def prediction(text):
    return reporting(Feedback(reward=1.0), text=text, source=Source.CLOSED_BOOK)

  solutions = [solution("Primes", True, 2), solution("primes, ratios", True, 4)]
  solutions += [solution("ratios", False, 9), solution("luck", False, 1)]
  replies = "4 ; 3 ; primes", "8 ; 5 ; primes, ratios", "<think>4</think>0", "9 ; many", "4;2;luck"
  expected = [1, (0.1 + 0 + 0.5) / 3, 0.1 / 3, 0, 2 / 3]
  check(predictions.Masa(), [*solutions, *map(prediction, replies)], [1, 1, 0, 0, *expected])


def test_dw_grpo_favours_the_part_that_lags():
  step, totals = Step(), []
  for rising, falling in [(0.0, 0.3), (0.1, 0.2), (0.2, 0.1)]:
    parts = {"rising": rising, "falling": falling, "flat": 1.0}
    [shaped] = balancing.balanced(3, 2.0, [group(reporting(Feedback(reward=parts)))], step)
    totals.append(shaped.episodes[0].reward)
    metrics, step = step.metrics, next_step(step)
  # Over the window the parts rise by 1, -1 and 0 times their ranges.
  odds = {"rising": math.exp(-0.5), "falling": math.exp(0.5), "flat": 1}
  weights = {name: 3 * x / sum(odds.values()) for name, x in odds.items()}
  assert metrics == pytest.approx({f"dynamic_weight/{name}": x for name, x in weights.items()})
  assert totals == pytest.approx([1.3, 1.3, sum(weights[name] * x for name, x in parts.items())])
