"""These tests check the paged engine under the rollout worker, against the learner."""

import dataclasses
import gc
import weakref

import jax
import numpy as np
import pytest

from agentrl_jax.algos.aggregation import token_mean
from agentrl_jax.analysis import metrics
from agentrl_jax.core.records import Message, Task
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.envs.blocks import Blocks
from agentrl_jax.learner import batches
from agentrl_jax.learner.update import Learner
from agentrl_jax.prm.labelling import Labeller
from agentrl_jax.rollout.branching import Branching
from agentrl_jax.rollout.context import collect, independent
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import RolloutWorker
from agentrl_jax.text.chat import ChatFormat
from tests import support
from tests.inference.test_paged import actions_of, assert_as_in_a_full_pass, make
from tests.prm import test_forking as coins
from tests.rollout.test_worker import BUDGETS, Endless
from tests.scripted import ScriptedEngine


@pytest.fixture(scope="module")
def params():
  return support.random_params(support.decoder())


def roll(chat, env, sampling, **budgets):
  """Half of all tokens end a turn, so that a random model ends its turns."""
  worker = RolloutWorker(EpisodeSpec(env, chat, dataclasses.replace(BUDGETS, **budgets)))
  tasks = {(1, n): Task(str(n), data={"prompt": p}) for n, p in enumerate(["ab", "the result"])}
  return metrics.episodes_of(worker.roll_out(make(ends=range(0, 300, 2)), tasks, 2, sampling))


def learner_logprobs(params, episodes, sampling):
  learner = Learner(support.decoder(), None, None, token_mean, sampling, 4, 36, 256)
  return learner.score(params, episodes).logprobs


@pytest.mark.parametrize("sampling", [Sampling(0.6), Sampling(0.6, top_k=50, top_p=0.8)])
def test_the_learner_scores_what_was_sampled_with_ratio_one(params, chatml, sampling):
  episodes = roll(chatml, Endless(), sampling)
  sampled = batches.per_token(episodes, 36, lambda _, turn: turn.action.logprobs)
  np.testing.assert_allclose(learner_logprobs(params, episodes, sampling), sampled, atol=2e-5)
  # Encoding the text again would have given other ids.
  turns = [turn for episode in episodes for turn in episode.turns]
  assert any(tuple(chatml.tokenizer.encode(turn.text)) != turn.action.tokens for turn in turns)


def test_rewritten_contexts_are_sampled_from_and_each_token_is_trained_on_once(params, chatml):
  env = Blocks(Endless(), context="window", window=1)
  episodes = roll(chatml, env, Sampling(), max_turns=4, max_turn_tokens=9)
  for episode in episodes:
    assert [len(turn.action.path()) for turn in episode.turns] == [2, 4, 2, 2]
    *_, before, last = episode.turns
    assert list(last.action.parent.tokens) == chatml.prompt(before.feedback.context)
  assert_as_in_a_full_pass(params, actions_of(episodes), tolerance=2e-5)
  sampled = batches.per_token(episodes, 36, lambda _, turn: turn.action.logprobs)
  np.testing.assert_allclose(learner_logprobs(params, episodes, Sampling()), sampled, atol=2e-5)


@pytest.mark.parametrize("end", [0, 106], ids=["the padding id", "an ordinary id"])
def test_a_declared_end_token_closes_the_turn_and_is_trained_on(chatml, params, end, monkeypatch):
  chat = ChatFormat(chatml.tokenizer, support.CHATML, end_tokens=[0, 106])
  stops, generate = set(), ScriptedEngine.generate
  monkeypatch.setattr(
    ScriptedEngine, "generate", lambda *a, **kw: stops.add(a[2]) or generate(*a, **kw)
  )
  worker, reply = RolloutWorker(EpisodeSpec(Endless(), chat, BUDGETS)), [40, end]
  [group] = worker.roll_out(ScriptedEngine(lambda *_: reply), {(0,): Task("t")}, 1, Sampling())
  assert {(s.strings, s.tokens) for s in stops} == {((), frozenset([0, 106, chat.end_token]))}
  prompt = chat.prompt([Message("user", "ab")])
  between = chat.tokenizer.encode_markup("\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n")
  contexts = [prompt + (reply + between) * turn for turn in range(BUDGETS.max_turns)]
  assert [support.context_of(turn) for turn in group.episodes[0].turns] == contexts

  # Each context holds the template's own end tokens too, and those get no score.
  expected = np.concatenate([support.plain_logprobs(params, c, reply) for c in contexts])
  [scores] = learner_logprobs(params, group.episodes, Sampling())
  np.testing.assert_allclose(scores, np.pad(expected, (0, 30)), atol=2e-5)


def test_branches_sample_from_the_right_context_whether_at_once_or_queued(params, chatml):
  worker, always = coins.coins_worker(chatml), Branching(0.5, 1.0, 0.0, 0.0, False, 300)

  def episodes(tasks):
    with coins.context_for(worker, make(ends=range(300))) as context:
      requests = coins.requests_for(worker.spec.budgets, tasks, size=2)
      return metrics.episodes_of(collect(context, always, requests))

  roomy, crowded = episodes(1), episodes(8)
  assert [episode.inherited for episode in crowded] == [0, 1] * 8
  assert [a.tokens for a in actions_of(crowded[:2])] == [a.tokens for a in actions_of(roomy)]
  assert_as_in_a_full_pass(params, actions_of(roomy + crowded), coins.HOT.temperature)


def test_a_search_samples_each_fork_in_its_own_whole_context(params, chatml):
  def guide(episodes):
    return [float(coins.on_track(episode)) for episode in episodes]

  worker, engine = coins.coins_worker(chatml), make(ends=range(300))
  _, chosen = coins.searched(worker, coins.SEARCHES["beam"], guide, engine)
  assert_as_in_a_full_pass(params, actions_of(chosen), coins.HOT.temperature, tolerance=2e-5)


def test_a_rollout_frees_its_cache_and_its_weights_without_the_garbage_collector(chatml):
  worker, engine = coins.coins_worker(chatml), make(ends=range(300))
  requests, alive = coins.requests_for(worker.spec.budgets, 1), weakref.ref(engine)
  gc.disable()
  try:
    with coins.context_for(worker, engine) as context:
      Labeller(1, 1, False, False).roll_out(context, independent, requests, engine)
    assert not jax.tree.leaves(engine._cache)
    del engine, context
    assert alive() is None
  finally:
    gc.enable()
