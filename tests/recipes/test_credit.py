"""Credit by rank, by mark, by span and by fact, and the hooks that reweight an update, by hand."""

import dataclasses
import itertools
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agentrl_jax import Step
from agentrl_jax.algos import AdvantageEstimate, advantages, losses, refinements, step_credit
from agentrl_jax.core.records import Feedback, Group, Message, Source, Task
from agentrl_jax.core.step import next_step
from agentrl_jax.data.conversations import Conversation
from agentrl_jax.learner import batches, reweighting
from agentrl_jax.learner.gradients import LossInputs
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.learner.scoring import Scores
from agentrl_jax.learner.update import Batch
from agentrl_jax.prm import critiques, judges, shapley
from agentrl_jax.prm.protocol import Models, assessed
from agentrl_jax.rollout import filters
from agentrl_jax.rollout.demonstrations import tokenize_whole
from agentrl_jax.tools.http import ChatEndpoint
from tests import support
from tests.prm.test_models import TEMPERATURE, scorer_on
from tests.recipes.test_rewards import reporting

HALF = math.sqrt(0.5)


def test_by_turn_compares_the_returns_from_each_rank_on():
  # The third list ends after one item. The returns from rank 1 are 2, 1, 0 and from rank 2 1, 1, 0.
  mask, turn = [[1, 1, 1], [1, 1, 0], [1, 0, 0]], [[0, 0, 1], [0, 1, 0], [0, 0, 0]]
  batch = support.experience(mask, turn=turn, rewards=[[0, 1, 1], [0, 1, 0], [0, 0, 0]])
  third = 1 / math.sqrt(3)
  expected = [[1, 1, third], [0, third, 0], [-1, 0, 0]]
  np.testing.assert_allclose(advantages.by_turn(batch).advantages, expected, atol=1e-5)
  expected = [[2 * third, 2 * third, third], [-third, third, 0], [-third, 0, 0]]
  np.testing.assert_allclose(advantages.by_turn(batch, gamma=0.0).advantages, expected, atol=1e-5)


def test_turn_gspo_clips_each_turn_by_its_own_mean_ratio():
  moved, turn = jnp.array([[0.3, -0.2, 0.1, 0.1, 0.0]]), jnp.array([[0, 0, 1, 1, 0]])
  mask = jnp.array([[1, 1, 1, 1, 0]], bool)

  def loss(logprobs):
    inputs = losses.ObjectiveInputs(mask, logprobs, jnp.zeros((1, 5)), 1.0 * mask, turn)
    return losses.TurnGspo(0.06, 0.08)(inputs)

  first = math.exp(0.05)  # The second turn's ratio is exp(0.1), which is above 1.08.
  np.testing.assert_allclose(loss(moved), [[-first, -first, -1.08, -1.08, 0]], rtol=1e-6)
  gradient = jax.grad(lambda x: loss(x).sum())(moved)
  np.testing.assert_allclose(gradient, [[-first, -first, 0, 0, 0]], rtol=1e-6)


def test_agent_evolver_weights_episodes_equally():
  # The episodes' mean marks are 1 and -1/3, so the mean is 1/3 and the variance 8/9.
  marks = [[1, 0, 0], [-1, 1, -1]]
  batch = support.experience(
    [[1, 0, 0], [1, 1, 1]], turn=[[0] * 3, [0, 1, 2]], process_rewards=marks
  )
  found = step_credit.accumulated_by_episode(advantages.none, 0.1, batch).advantages
  expected = [[HALF, 0, 0], [-3 * HALF, -HALF, -2 * HALF]]
  np.testing.assert_allclose(found, 0.1 * np.array(expected), atol=1e-6)
  assert judges.Marked(None, None, None).rewards(np.array([0.9, 0.5, 0.2]), None).tolist() == [
    1,
    0,
    -1,
  ]


def test_c3po_keeps_exactly_its_budget_from_episodes_in_a_random_order():
  mask = np.arange(4) < np.array([[4], [1], [3], [2]])
  estimate, seen = AdvantageEstimate(mask * 1.0, trained=mask), set()
  for seed in range(20):
    kept = refinements.within_budget(5, None, estimate, step := Step(seed=seed)).trained
    assert kept.sum() == 5 and not (kept & ~mask).any() and step.metrics == {"budget_share": 0.5}
    assert ((0 < kept.sum(-1)) & (kept.sum(-1) < mask.sum(-1))).sum() <= 1  # Only one is cut.
    seen.add(kept.tobytes())
  assert len(seen) > 4


def said(chat, *exchanges, task="elk"):
  exchanges = tuple((text, x if isinstance(x, Feedback) else Feedback(x)) for text, x in exchanges)
  return tokenize_whole(Conversation(task, (Message("user", "q"),), exchanges), chat, 256, ())


def test_text2grad_pays_the_tokens_of_each_quote(chatml):
  episode = said(chatml, ("café cat", "?"), ("a cat, not catfish", Feedback(done=True)))
  critique = {"good": ["cat", "unsaid"], "poor": ["é", "not catfish", " "]}
  prm = critiques.SpanRewards(None, lambda _: critique, lambda f, xs: list(map(f, xs)), chatml)
  [[scored]] = (
    g.episodes for g in assessed(prm, prm.read(None, [episode]), [support.group(episode)])
  )

  def paid(sign):
    pairs = (
      pair for t in scored.turns for pair in zip(t.action.tokens, t.process_rewards, strict=True)
    )
    return chatml.decode([token for token, reward in pairs if reward == sign]).replace(" ", "")

  assert (paid(1), paid(-1)) == ("catcat", "énotcatfish")
  wrong = dataclasses.replace(prm, judge=lambda _: {"good": "cat", "poor": []})
  assert wrong.statistics(wrong.read(None, [episode])) == {"prm/unjudged": 1}


def test_a_model_writes_the_critique(chatml, serve):
  reply = 'Not {"good": 1}, but: {"poor": ["b } c"], "good": ["a"]} I think.'
  url = serve(lambda route, body: {"choices": [{"message": {"content": reply}}]})
  critic = critiques.model_critic(ChatEndpoint("url", f"{url}/v1", "m", 5, "NO_KEY"))
  assert critic(said(chatml, ("a", ""))) == {"good": ["a"], "poor": ["b } c"]}


def test_shapley_values_credit_facts_that_help_only_together():
  sets = (frozenset(x) for n in range(4) for x in itertools.combinations(range(3), n))
  worth = {known: 4.0 * ({0, 1} <= known) + (2 in known) for known in sets}
  assert shapley.shapley_values(shapley.orders_of(3, "task"), worth).tolist() == [2, 2, 1]
  assert len(shapley.orders_of(5, "task")) == 50 != len(shapley.orders_of(4, "task"))


def test_promed_pays_each_fact_once_by_a_plain_computation_of_its_value(chatml):
  params, win = support.random_params(support.decoder()), Feedback(done=True, success=True)
  facts, lead = [("a?", "one"), ("b?", "two")], chatml.tokenizer.encode("<answer>")
  answer = chatml.tokenizer.encode("<answer> elk")[len(lead) :]

  def worth(*known):
    context = support.context_of(said(chatml, *(facts[n] for n in known), ("x", win)).turns[-1])
    return float(support.plain_logprobs(params, context + lead, answer, TEMPERATURE).mean())

  gap = worth(0) - worth(1)  # With two facts, this is the difference of their Shapley values.
  first = 1 / (1 + math.exp(-gap / 2))
  expert = said(chatml, *facts, ("elk", win))
  prm = shapley.ShapleyGain(scorer_on(), chatml, lambda task: "elk", lambda task: expert)
  episodes = (
    said(chatml, ("b", "two"), ("b", "two"), ("a", "one"), ("elk", win)),
    said(chatml, facts[0], ("ox", "")),
  )
  [scored] = assessed(
    prm, prm.read(Models(params, {}, {}), episodes), [Group(Task("elk"), episodes)]
  )
  assert abs(first - 0.5) > 0.01
  assert [t.score for t in scored.episodes[0].turns] == pytest.approx(
    [2 - 2 * first, 0, 2 * first, 3], abs=1e-3
  )
  assert [t.score for t in scored.episodes[1].turns] == pytest.approx([first, 0], abs=1e-3)


def plan_of(episodes, advantages, logprobs=None, entropies=None, groups=None):
  """The learner gives these log-probabilities and entropies."""
  advantages = np.array(advantages, np.float32)
  sampled = batches.as_sampled(episodes, advantages.shape[1], "logprobs")
  batch = Batch(
    episodes, LossInputs(advantages, sampled), advantages != 0, groups or [0] * len(episodes)
  )
  scores = Scores(np.array(logprobs), np.array(entropies), None)
  return UpdatePlan(SimpleNamespace(score=lambda *_, **__: scores), batch, 0.1)


def with_action(episode, **changes):
  turn = episode.turns[-1]
  last = dataclasses.replace(turn, action=dataclasses.replace(turn.action, **changes))
  return dataclasses.replace(episode, turns=(*episode.turns[:-1], last))


def test_fun_rl_adds_the_entropy_of_the_thoughts_up_to_half_the_advantage():
  pieces = [b"hm", b"</think>", b"call"]
  thinks = with_action(support.episode([0], [0, 1, 2]), entropies=(0.25, 0.75, 9.0))
  plain = with_action(support.episode([0], [2, 2, 2]), entropies=(1.0, 2.0, 3.0))
  plan = plan_of([thinks, thinks, plain, plain], np.array([[1], [-0.2], [-2], [0]]) * np.ones(3))
  found = reweighting.add_thought_entropy(pieces, 0.4, plan, None, Step()).batch.targets.advantages
  np.testing.assert_allclose(found, np.array([[1.2], [-0.1], [-1.2], [0]]) * np.ones(3), rtol=1e-6)


def test_duration_weights_undo_the_clock():
  fast, slow = reporting({"seconds": 1}), reporting({"seconds": 2}, {"seconds": 3}, {})
  plan = plan_of([fast, slow], [[1, 0, 0], [-1, -1, -1]])
  found = reweighting.weight_by_duration(plan, None, Step()).batch.targets.advantages
  np.testing.assert_allclose(found, [[1 / 3, 0, 0], [-5 / 3] * 3], rtol=1e-6)
  kept = [
    e for g in filters.by_clock([support.group(fast, slow)] * 2000, Step()) for e in g.episodes
  ]
  assert sum(e is fast for e in kept) == 2000
  assert sum(e is slow for e in kept) == pytest.approx(2000 / 5, abs=55)


def test_rex_rag_takes_ratios_against_the_mixture():
  own = [support.episode([0], [1, 1]), *[reporting(Feedback(success=True))] * 2]
  probe = support.episode([0], [1, 1], [0], [7, 8, 2])
  probe = with_action(probe, logprobs=(math.nan, math.nan, -1.0))
  episodes = [*own, dataclasses.replace(probe, source=Source.PROBE)]
  plan = plan_of(episodes, np.ones((4, 5)), np.full((4, 5), math.log(0.1)))
  pool = [[7, 8], [7, 9], [7, 8], [5]]
  old = np.exp(reweighting.correct_for_probes(pool, plan, None, Step()).batch.targets.old_logprobs)
  # A quarter are probes, a third of the others failed, and the probe copied two tokens.
  probes = np.array([0.1 * math.sqrt(3), 0.1 * math.sqrt(3), 3 / 4, 2 / 3, 0.1])
  np.testing.assert_allclose(old[3], 0.075 + probes / 4, rtol=1e-6)
  np.testing.assert_allclose(old[0], [0.075, 0.075, 1, 1, 1], rtol=1e-6)
  without = plan_of(own, np.ones((3, 5)))
  assert reweighting.correct_for_probes(pool, without, None, Step()) is without


def test_red_trusts_a_demonstration_more_where_the_policy_fails():
  won, lost = reporting(Feedback(success=True)), reporting({})
  shown = dataclasses.replace(won, source=Source.OFFLINE)
  episodes, groups = [won, lost, lost, lost, shown, lost, lost, shown], [0] * 5 + [1] * 3
  step = Step()
  for own, theirs in [(1.0, 2.0), (0.9, 1.4)]:  # They fall by 10% and 30%.
    entropies = [[theirs if e is shown else own] for e in episodes]
    plan = plan_of(episodes, np.ones((8, 1)), np.full((8, 1), math.log(0.2)), entropies, groups)
    targets = reweighting.blend_demonstrations(plan, None, step := next_step(step)).batch.targets
  expected = [0.2] * 4 + [0.25 * 0.2 + 0.75, 0.2, 0.2, 1]
  np.testing.assert_allclose(np.exp(targets.old_logprobs[:, 0]), expected, rtol=1e-6)
  np.testing.assert_allclose(targets.advantages[:, 0], [1, 1, 1, 1, 3, 1, 1, 2], rtol=1e-6)
