"""An agent's requests become a tree of the exact tokens that were sampled."""

import json
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from agentrl_jax.core.serialization import episode_from_json, episode_to_json
from agentrl_jax.learner import batches, packing
from agentrl_jax.prm import gold, heads, linear
from agentrl_jax.prm.protocol import turn_ends, turn_starts
from agentrl_jax.prm.scorer import observations_as_actions
from agentrl_jax.runs import transcripts
from tests.agent.support import (
  TOOLS,
  ask,
  leaving,
  letters,
  parents,
  post,
  result,
  roll,
  saying,
  user,
)
from tests.scripted import ScriptedEngine

CALL = '<tool_call>\n{"name": "add", "arguments": {"b": 2.0, "a": 1}}\n</tool_call>'


def test_a_history_goes_on_from_the_sampled_tokens_and_a_rewritten_one_starts_anew(chatml):
  def agent(task, url, key):
    first = ask(url, key, [user("one")])
    second = ask(url, key, history := [user("one"), first, user("two"), user("three")])
    ask(url, key, [user("a summary"), second, user("four")])
    ask(url, key, [*history, second, user("five " * 30)])
    ask(url, key, [*history, second | {"content": "edited"}, user("six")])
    return 1

  [episode] = roll(chatml, agent)
  assert parents(episode) == [None, 0, None, 1, 0] and episode.success
  texts = [chatml.tokenizer.decode(turn.action.parent.tokens) for turn in episode.turns]
  assert texts[1] == "\nuser\ntwo\nuser\nthree\nassistant\n"
  assert "five " * 30 in texts[3]  # The agent decides what the model sees, however long.
  assert texts[4].endswith("three\nassistant\nedited\nuser\nsix\nassistant\n")


@pytest.mark.parametrize(
  ("change", "parent"),
  [
    ({}, 0),
    ({"reasoning_content": None, "refusal": None}, 0),
    ({"content": [{"type": "text", "text": " Let me add.\n"}]}, 0),
    ({"content": "<think>Hm.</think> Let me add."}, 0),
    ({"arguments": '{"a":1,"b":2}'}, 0),
    ({"arguments": '{"a":1,"b":3}'}, None),
    ({"content": "Let me see."}, None),
    ({"tools": []}, None),
  ],
)
def test_what_clients_normalise_is_no_rewriting(chatml, change, parent):
  def agent(task, url, key):
    reply = ask(url, key, [user("?")], tools=TOOLS)
    assert (reply["content"], reply["reasoning_content"]) == ("Let me add.", "Hm.")
    [call] = reply["tool_calls"]
    call["function"]["arguments"] = change.get("arguments", call["function"]["arguments"])
    call["id"] = "renumbered"
    ask(url, key, [user("?"), reply | change, result(call, 3)], tools=change.get("tools", TOOLS))
    return 1

  script = saying(chatml, f"<think>Hm.</think>Let me add.\n{CALL}")
  [episode] = roll(chatml, agent, script, syntax="hermes")
  assert parents(episode) == [None, parent]
  first = episode.turns[0].feedback
  assert first.observation == "3"
  assert [(c.name, c.arguments, c.status, c.result) for c in first.calls] == [
    ("add", {"a": 1, "b": 2}, "ok", "3")
  ]


@pytest.mark.parametrize(
  ("text", "status"), [(CALL.replace("add", "sub"), "unknown_tool"), (CALL[:-20], "malformed")]
)
def test_a_bad_call_is_recorded(chatml, text, status):
  def agent(task, url, key):
    return ask(url, key, [user("?")], tools=TOOLS) and 0

  [episode] = roll(chatml, agent, saying(chatml, text), syntax="hermes")
  assert [call.status for call in episode.calls] == [status]


def branching(task, url, key):
  """It samples three replies, and then goes on from each, and from the first of those."""
  replies = [choice["message"] for choice in post(url, key, [user("go")], n=3)["choices"]]
  histories = [[user("go"), reply, user(f"result {n}")] for n, reply in enumerate(replies)]
  later = [ask(url, key, history) for history in histories]
  ask(url, key, [*histories[0], later[0], user("result 3")])
  return 1


def test_each_token_of_a_tree_is_trained_once_in_its_own_context(chatml):
  [episode] = roll(chatml, branching)
  assert parents(episode) == [None, None, None, 0, 1, 2, 3]
  assert len({turn.text for turn in episode.turns}) == 7
  [batch] = packing.pack([episode], (1, episode.policy_tokens), rows=1, limit=512)
  trained, tokens, ends = [], batch.tokens[0], batch.subtree_end[0]
  for slot in batch.slots[0]:
    last = batch.predictors[0, slot]
    seen = [tokens[i] for i in range(last + 1) if last < ends[i]]
    trained.append((*seen, batch.targets[0, slot]))
  whole = [(turn.action.all_tokens(), len(turn.action.tokens)) for turn in episode.turns]
  assert trained == [x[:n] for x, size in whole for n in range(len(x) - size + 1, len(x) + 1)]
  prefixes = {x[:n] for x, _ in whole for n in range(1, len(x) + 1)}
  assert ends[0] == len(prefixes)  # No token of the tree is stored twice.


def test_a_result_belongs_to_the_turn_that_it_answers(chatml):
  [episode] = roll(chatml, branching)
  expected = [*(f"result {n}" for n in range(4)), "", "", ""]
  assert [turn.feedback.observation for turn in episode.turns] == expected
  read = [chatml.decode(turn.action.tokens) for turn in observations_as_actions(episode).turns]
  assert read == [text and f"\nuser\n{text}\nassistant\n" for text in expected[:-1]]
  experience = batches.experience([episode], [0], episode.policy_tokens)
  assert experience.state[0, ::9].tolist() == [0, 0, 0, 1, 2, 3, 4]  # Each action has 9 tokens.

  restored = episode_from_json(episode_to_json(episode), episode.task)
  assert parents(restored) == parents(episode)
  transcript = json.loads(json.dumps(transcripts.to_json(episode, chatml.tokenizer)))
  assert transcripts.to_text(transcript).count("the next turn goes on from turn") == 4


def test_a_prm_compares_a_turn_with_the_one_that_goes_on_from_it(chatml):
  [episode] = roll(chatml, branching)
  before, ends = np.array([0.1, 0.1, 0.1, 0.2, 0.4, 0.8, 0.7]), turn_ends(episode)
  gains = gold.InformationGain(None, chatml, str).assess(before, episode)[0]
  np.testing.assert_allclose(np.array(gains)[ends], [0.1, 0.3, 0.7, 0.5, 0, 0, 0])

  logits = np.zeros((episode.policy_tokens, 2))  # The chance after each action is a half.
  logits[turn_starts(episode), 0] = np.log(before / (1 - before))
  gains = heads.StepValues(None, 1, "min").assess(logits, episode)[0]
  np.testing.assert_allclose(np.array(gains)[ends], [0.1, 0.3, 0.7, 0.5, 0.1, -0.3, -0.2])


def test_a_turn_without_a_result_gets_no_share_of_the_return(chatml):
  def agent(task, url, key):
    history = [user("go")]
    choices = post(url, key, history, n=2)["choices"]
    ask(url, key, [*history, choices[task.seed]["message"], user("result")])
    return 1

  episodes = roll(chatml, agent, data=[{}] * 2)
  scorer = types.SimpleNamespace(head=lambda *_: np.ones((2, 99, 2)), length_for=lambda _: 3)
  models = types.SimpleNamespace(prm={"weights": 2.0, "offset": 1.0})
  shares = heads.Redistribution(scorer).read(models, episodes)
  np.testing.assert_allclose(shares[..., 0], [[1, 0, 0], [0, 1, 0]], atol=1e-6)
  np.testing.assert_allclose(shares[..., 1], 0, atol=1e-6)
  scores = linear.WordCounts(None, 1.0).read(models, episodes)[..., -1]
  assert scores.tolist() == [[1, 0, 0], [0, 1, 0]]


def test_the_order_of_parallel_calls_changes_no_sample(chatml):
  def samples(order):
    def agent(task, url, key):
      with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda text: ask(url, key, [user(text)]), order))
      for text, reply in zip(order, replies, strict=True):
        ask(url, key, [user(text), reply, user("more")])
      return 1

    [episode] = roll(chatml, agent)
    assert len({turn.text for turn in episode.turns}) == 6
    return {turn.action.all_tokens() for turn in episode.turns}

  assert samples("xyz") == samples("zxy")


def test_a_retry_gets_the_same_reply_and_a_repeat_a_new_one(chatml):
  replies = []

  def agent(task, url, key):
    for count in (0, 1, 2, 0):
      headers = {"x-stainless-retry-count": str(count)}
      replies.append(ask(url, key, [user("?")], headers=headers)["content"])
    headers = {"x-stainless-retry-count": "1"}  # Its first try never arrived.
    replies.append(ask(url, key, [user("!")], headers=headers)["content"])
    return 1

  [episode] = roll(chatml, agent)
  first, second, third = (turn.text for turn in episode.turns)
  assert replies == [first, first, first, second, third] and first != second


def test_a_client_that_gave_up_and_asks_again_is_trained_once(chatml):
  sampling, gave_up = threading.Event(), threading.Event()

  def slow(context, rng):
    sampling.set()
    assert gave_up.wait(30)
    return letters(chatml)(context, rng)

  def agent(task, url, key):
    with leaving(url, key, [user("?")]):
      assert sampling.wait(30)
    gave_up.set()
    return {"success": True, "answer": ask(url, key, [user("?")])["content"]}

  [episode] = roll(chatml, agent, slow)
  assert [turn.text for turn in episode.turns] == [episode.answer]


def test_a_request_sets_its_stops_and_its_length_and_the_run_sets_the_sampling(chatml):
  engine, asked, answers = ScriptedEngine(letters(chatml)), [], []
  generate = engine.generate
  engine.generate = lambda *args, **more: asked.append(args[1:5]) or generate(*args, **more)

  def agent(task, url, key):
    answers.append(post(url, key, [user("?")], max_tokens=2, temperature=0, top_p=0.1, stop="x"))
    history = [user("?"), answers[0]["choices"][0]["message"], user("more")]
    answers.append(post(url, key, history, logprobs=True))
    return 1

  [episode] = roll(chatml, agent, engine=engine)
  assert (episode.stop, parents(episode)) == ("done", [None, 0])
  assert [(stop.strings, budget) for stop, budget, *_ in asked] == [(("x",), 2), ((), 100)]
  assert {(sampling.temperature, sampling.top_p) for *_, sampling in asked} == {(1, 1)}
  assert [answer["choices"][0]["finish_reason"] for answer in answers] == ["length", "stop"]
  assert len(answers[1]["choices"][0]["logprobs"]["content"]) == 9
  for answer, turn in zip(answers, episode.turns, strict=True):
    assert answer["usage"]["total_tokens"] == len(turn.action.all_tokens())
    assert answer["usage"]["completion_tokens"] == len(turn.action.tokens)
