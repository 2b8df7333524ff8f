"""Each PRM on a small random model, against a plain forward pass over one episode at a time."""

import dataclasses
import http
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agentrl_jax import InputError
from agentrl_jax.analysis.step_scores import auc, prm_metrics
from agentrl_jax.core.records import Feedback, Group, Message, StopReason, Task
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.data.conversations import Conversation
from agentrl_jax.learner.optimizer import Optimizer, init_state
from agentrl_jax.learner.update import Learner
from agentrl_jax.models import lora
from agentrl_jax.prm import Models, ModelScorer, gold, heads, implicit, judges
from agentrl_jax.prm.protocol import assessed, scorable, targets_of
from agentrl_jax.prm.scorer import LIKELIHOOD
from agentrl_jax.prm.trainer import PrmTrainer, ScoredGroups
from agentrl_jax.rollout.demonstrations import tokenize_whole
from agentrl_jax.tools.http import ChatEndpoint
from tests import support

E, L, TEMPERATURE, BETA = 6, 64, 0.8, 0.3
LEARNED = ["oprl", "prime", "spa_rl", "step_values", "rudder", "cooper"]


def scorer_on(mesh=(1, 1, 1), **settings):
  parts = support.decoder(mesh, **settings), Optimizer(), LIKELIHOOD, lambda mask, turn: mask
  return ModelScorer(Learner(*parts, Sampling(TEMPERATURE), E, L, 256))


def answer_of(task):
  return task.id


def make(name, chat, scorer):
  return {
    "oprl": implicit.Oprl(scorer, BETA),
    "prime": implicit.Prime(scorer, BETA),
    "spa_rl": heads.ProgressEstimator(scorer, 0.5),
    "step_values": heads.StepValues(scorer, 2, "min"),
    "rudder": heads.Redistribution(scorer),
    "cooper": gold.Verifier(scorer, chat, answer_of),
    "igpo": gold.InformationGain(scorer, chat, answer_of),
    "critic": heads.Critic(scorer),
  }[name]


@pytest.fixture(scope="module")
def models():
  return Models(*(support.random_params(support.decoder(), seed) for seed in range(3)))


@pytest.fixture(scope="module")
def groups(chatml):
  def episode(task, *actions):
    won = actions[-1] == task
    end = Feedback(reward=float(won), done=True, success=won, answer=actions[-1])
    exchanges = [(text, Feedback(f"no {text}", valid=text != "?")) for text in actions[:-1]]
    said = Conversation(task, (Message("user", task[0]),), (*exchanges, (actions[-1], end)))
    return tokenize_whole(said, chatml, 256, ())

  failed = dataclasses.replace(episode("ox", "x"), stop=StopReason.ERROR)
  return [
    Group(Task("ox"), (episode("ox", "a", "?", "ox"), failed, episode("ox", "a", "elk"))),
    Group(Task("elk"), tuple(episode("elk", *x) for x in [("b", "ox"), ("elk",), ("c", "d", "e")])),
  ]


@jax.jit
def _plain(params, tokens):
  logits, values = support.plain_forward(params, tokens)
  return jax.nn.log_softmax(logits / TEMPERATURE), values


def plain(params, episode):
  """For each turn: its tokens' log-probabilities, and the head before it and after."""
  tokens = episode.turns[-1].action.all_tokens()
  logprobs, values = _plain(params, np.pad(tokens, (0, 192 - len(tokens))))
  for turn in episode.turns:
    places = np.arange(len(turn.action.tokens)) + len(support.context_of(turn))
    yield (
      logprobs[places - 1, np.array(turn.action.tokens)],
      values[places[0] - 1],
      values[places[-1]],
    )


def shares(params, episode):
  """For each turn but the last: the head's mean over the tokens of its observation."""
  tokens = episode.turns[-1].action.all_tokens()
  values = _plain(params, np.pad(tokens, (0, 192 - len(tokens))))[1]
  spans = zip(episode.turns, episode.turns[1:], strict=False)
  return [values[len(a.action.all_tokens()) : len(support.context_of(b))].mean() for a, b in spans]


def ratios(params, other, episode):
  pairs = zip(plain(params, episode), plain(other, episode), strict=True)
  return [BETA * (own[0] - theirs[0]) for own, theirs in pairs]


def scores(prm, models, groups):
  return scorable(assessed(prm, prm.read(models, scorable(groups)), groups))


def test_step_rewards_and_prm_scores(chatml, models, groups):
  names = ("oprl", "prime", "spa_rl", "step_values", "rudder", "critic")
  found = {name: scores(make(name, chatml, scorer_on()), models, groups) for name in names}

  def check(name, steps, prm_score):
    if n == 0:  # Its second action is invalid, and so ranks last in its group.
      others = [turn.score for e in found[name][:2] for turn in e.turns if turn.text != "?"]
      steps = np.where([False, True, False], min(steps[1], 0, *others), steps)
    np.testing.assert_allclose([turn.score for turn in found[name][n].turns], steps, atol=1e-4)
    assert found[name][n].prm_score == pytest.approx(float(prm_score), abs=1e-4)

  for n, episode in enumerate(scorable(groups)):
    steps = np.array([ratio.sum() for ratio in ratios(models.prm, models.policy, episode)])
    check("oprl", steps, jax.nn.sigmoid(steps.sum()))
    assert not any(any(turn.process_rewards[:-1]) for turn in found["oprl"][n].turns)
    for turn, ratio in zip(
      found["prime"][n].turns, ratios(models.prm, models.reference, episode), strict=True
    ):
      if turn.text != "?":
        np.testing.assert_allclose(turn.process_rewards, ratio, atol=1e-4)
    before, after = np.array([sides for _, *sides in plain(models.prm, episode)]).T
    check("spa_rl", after + [0.5 * (turn.text != "?") for turn in episode.turns], after.sum())
    before, after = jax.nn.sigmoid(before), jax.nn.sigmoid(after)
    chances = np.append(before, after[-1])
    check("step_values", np.diff(chances * (2 - chances)), after.min())
    steps = np.array([*shares(models.prm, episode), 0])
    rows = [shares(models.prm, each) for each in scorable(groups)]
    means = [np.mean([row[t] for row in rows if t < len(row)]) for t in range(len(steps) - 1)]
    check("rudder", steps - [*means, 0], np.clip(0.5 + steps.sum(), 0, 1))
    assert found["critic"][n].prm_score != found["spa_rl"][n].prm_score


def test_information_gain_is_the_rise_in_belief_in_the_answer(chatml, models, groups):
  episode = scores(make("igpo", chatml, scorer_on()), models, groups)[-1]
  lead, whole = (chatml.tokenizer.encode(text) for text in ("<answer>", "<answer> elk"))
  beliefs = [
    np.exp(
      support.plain_logprobs(
        models.policy, support.context_of(turn) + lead, whole[len(lead) :], TEMPERATURE
      ).mean()
    )
    for turn in episode.turns
  ]
  np.testing.assert_allclose([t.score for t in episode.turns], [*np.diff(beliefs), 0], rtol=2e-3)


def plain_loss(name, params, models, groups):
  def total(episode):
    if name == "spa_rl":
      return sum(after for *_, after in plain(params, episode))
    reference = models.policy if name == "oprl" else models.reference
    return sum(ratio.sum() for ratio in ratios(params, reference, episode))

  def entropy(logit, label):
    return jax.nn.softplus(-logit if label else logit)

  def centred_errors():
    rows, mean = [shares(params, e) for e in episodes], np.mean([e.reward for e in episodes])
    columns = [[row[n] for row in rows if n < len(row)] for n in range(2)]
    totals = [sum(x - sum(c) / len(c) for x, c in zip(row, columns, strict=False)) for row in rows]
    offsets = [sum((sum(c) / len(c)) ** 2 for c in columns[: len(row)]) for row in rows]
    sides = zip(totals, episodes, offsets, strict=True)
    return [(x - (e.reward - mean)) ** 2 + offset for x, e, offset in sides]

  (won, lost), (wrong, right, astray) = (scorable([group]) for group in groups)
  episodes = scorable(groups)
  terms = {
    "oprl": lambda: [
      entropy(total(a) - total(b), 1) for a, b in [(won, lost), (right, wrong), (right, astray)]
    ],
    "prime": lambda: [entropy(total(e), e.success) for e in episodes],
    "spa_rl": lambda: [(total(e) - e.reward) ** 2 for e in episodes],
    "rudder": centred_errors,
    "step_values": lambda: [
      entropy(side, e.success) for e in episodes for _, *sides in plain(params, e) for side in sides
    ],
  }[name]()
  return sum(terms) / len(terms)


def gradient_of(prm, models, groups):
  episodes = scorable(groups)
  outputs = prm.read(models, episodes)
  loss, cotangents = jax.value_and_grad(prm.loss)(outputs, targets_of(groups, L))
  return loss, prm.gradient(models.prm, episodes, np.asarray(cotangents))


@pytest.mark.parametrize("name", LEARNED[:5])
def test_the_gradient_is_that_of_the_plain_loss(name, chatml, models, groups):
  expected = jax.value_and_grad(plain_loss, 1)(name, models.prm, models, groups)
  found = gradient_of(make(name, chatml, scorer_on()), models, groups)
  support.assert_trees_close(found, expected, atol=3e-4, rtol=2e-3)


def test_a_mesh_gives_the_same_gradient(chatml, models, groups):
  scorer = scorer_on((2, 2, 2))
  sharded = Models(*(support.random_params(scorer._learner.decoder, seed) for seed in range(3)))
  found = gradient_of(make("step_values", chatml, scorer), sharded, groups)
  expected = gradient_of(make("step_values", chatml, scorer_on()), models, groups)
  support.assert_trees_close(found, expected, atol=1e-4, rtol=1e-3)
  assert not found[1]["layers"]["gate"].is_fully_replicated


def states_of(decoder, **weights):
  copies = jax.tree.map(jnp.copy, weights)
  return {name: init_state(decoder, Optimizer(), params) for name, params in copies.items()}


@pytest.mark.parametrize(("name", "rank"), [*((name, 0) for name in LEARNED), ("spa_rl", 2)])
def test_its_weights_move_and_its_loss_falls(name, rank, chatml, groups):
  scorer = scorer_on(lora_rank=rank)
  prm, decoder = make(name, chatml, scorer), scorer._learner.decoder
  first = support.random_params(decoder)
  states, losses = states_of(decoder, policy=first, prm=first), []
  trainer = PrmTrainer(prm, scorer._learner, learning_rate=5e-3)
  for _ in range(25):
    states, statistics = trainer.update(states, first, ScoredGroups(groups))
    losses.append(statistics["prm/loss"])
  assert losses[-1] < 0.7 * losses[0]
  state, (trained, frozen) = states["prm"], lora.split(decoder, first)
  assert all(
    jax.tree.leaves(
      jax.tree.map(lambda a, b: (a != b).any(), state.params["layers"], trained["layers"])
    )
  )
  support.assert_trees_close(state.frozen, frozen, rtol=0)


def test_with_nothing_to_learn_from_or_no_rate_it_takes_no_step(chatml, models, groups):
  prm = make("oprl", chatml, scorer := scorer_on())
  states = states_of(support.decoder(), policy=models.policy, prm=models.prm)
  tied = [Group(group.task, group.episodes[:1] * 2) for group in groups]
  for rate, examples, names in (1.0, tied, []), (0.0, groups, ["prm/loss"]):
    trainer = PrmTrainer(prm, scorer._learner, learning_rate=rate)
    same, statistics = trainer.update(states, None, ScoredGroups(examples))
    assert same is states and list(statistics) == names


def test_coopers_pairs_differ_in_the_answer_alone(chatml, groups):
  pairs = make("cooper", chatml, scorer_on()).examples(groups)
  assert [[(e.turns[-1].text, e.reward) for e in pair.episodes] for pair in pairs] == [
    [("ox", 1), ("elk", 0)],
    [("elk", 1), ("ox", 0)],
  ]
  right, wrong = (episode.turns[-1] for episode in pairs[0].episodes)
  assert support.context_of(right) == support.context_of(groups[0].episodes[0].turns[-1])
  assert support.context_of(right) == support.context_of(wrong)
  assert not make("cooper", chatml, scorer_on()).examples([groups[0], groups[0]])


def judged(kind, judge, groups):
  prm = kind(None, judge, lambda work, episodes: list(map(work, episodes)))
  outputs = prm.read(None, scorable(groups))
  steps = [[turn.score for turn in e.turns] for e in scorable(assessed(prm, outputs, groups))]
  return steps, prm.statistics(outputs)["prm/unjudged"]


def test_a_judges_scores_are_averaged_or_renormed(groups):
  def judge(episode):
    return [0.75, 0.0, 1.0][: len(episode.turns)]

  assert judged(judges.ReNormed, judge, groups[:1]) == ([[0.75, -1, 1], [-0.25, -1]], 0)
  assert judged(judges.Judged, judge, groups[:1]) == ([[0.25, 0, 1 / 3], [0.375, 0]], 0)


def test_a_judge_that_fails_is_counted_and_one_that_always_does_stops_the_run(groups):
  expected = [[1, -0.5, 1], [-0.5] * 2], 0.5  # The invalid action gets the lowest score.
  assert judged(judges.ReNormed, lambda _: [1, 1, 1], groups[:1]) == expected
  with pytest.raises(InputError, match=r"5 of 5 .* from 0 to 1 for each"):
    judged(judges.ReNormed, lambda episode: [7] * len(episode.turns), groups)


def test_a_model_judges_the_steps_without_seeing_the_outcome(groups, serve, monkeypatch):
  asked, replies = [], ["Step [1] is weak.\n[0.2, 1, .5]", "No idea.", http.HTTPStatus.BAD_REQUEST]

  def answer(route, body):
    asked.append((route, body["model"], json.loads(body["messages"][1]["content"])))
    reply = replies[len(asked) - 1]
    return {"choices": [{"message": {"content": reply}}]} if isinstance(reply, str) else reply

  monkeypatch.setenv("KEY", "secret")
  judge = judges.model_judge(ChatEndpoint("url", serve(answer) + "/v1", "big", 5, "KEY"))
  three = [Group(Task(""), tuple(scorable(groups)[:3]))]
  steps, unjudged = judged(judges.ReNormed, judge, three)
  assert steps == [pytest.approx([0.2, -0.5, 0.5]), [-0.5] * 2, [-0.5] * 2] and unjudged == 2 / 3
  assert asked[0][:2] == ("/v1/chat/completions", "big")
  assert asked[0][2]["steps"][1:] == [{"action": "?", "result": "no ?"}, {"action": "ox"}]
  assert serve.headers["Authorization"] == "Bearer secret"


def test_auc_is_the_share_of_pairs_in_order():
  rng = np.random.default_rng(0)
  values, truths = rng.integers(5, size=60), rng.random(60) < 0.3
  expected = ((np.sign(values[truths][:, None] - values[~truths]) + 1) / 2).mean()
  assert auc([list(zip(values, truths, strict=True))]) == pytest.approx(expected)
  assert np.isnan(auc([[(1, True)], [(0, False)]]))


def test_the_metrics_show_a_prm_that_pays_for_failure(groups):
  def fooled(episode):
    turns = tuple(
      dataclasses.replace(
        turn, process_rewards=(2.0 - episode.success,), progressed=episode.success
      )
      for turn in episode.turns
    )
    return (
      episode if episode.failed else dataclasses.replace(episode, turns=turns, prm_score=len(turns))
    )

  assert prm_metrics([Group(g.task, tuple(map(fooled, g.episodes))) for g in groups]) == {
    "prm/reward": pytest.approx((3 + 4 + 4 + 1 + 6) / 5),
    "prm/reward_of_successes": 2,
    "prm/reward_of_failures": pytest.approx(14 / 3),
    "prm/ranking_accuracy": pytest.approx(1 / 3),
    "prm/progress_auc": 0,
  }
  assert prm_metrics(groups) == {}


def test_a_steps_position_alone_has_an_auc_of_a_half(groups):
  def by_position(episode):
    turns = tuple(
      dataclasses.replace(turn, process_rewards=(-n,), progressed=n < len(episode.turns) - 1)
      for n, turn in enumerate(episode.turns)
    )
    return dataclasses.replace(episode, turns=turns, prm_score=0)

  scored = [Group(Task(""), tuple(map(by_position, scorable(groups))))]
  assert prm_metrics(scored)["prm/progress_auc"] == 0.5


def test_an_invalid_action_is_never_paid(groups):
  steps, _ = judged(judges.Judged, lambda e: [0.6, 0.9, 0.3][: len(e.turns)], groups[:1])
  assert steps[0] == pytest.approx([0.2, 0, 0.1])


@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 2, 2)])
def test_observation_states_are_the_mean_of_a_plain_pass(mesh, models, groups):
  scorer, episodes = scorer_on(mesh), scorable(groups) * 2  # These are more than a batch.
  found = scorer.observation_states(support.random_params(scorer._learner.decoder, 1), episodes)
  expected, plain_states = np.zeros_like(found), jax.jit(support.plain_states)
  for rows, episode in zip(expected, episodes, strict=True):
    tokens = episode.turns[-1].action.all_tokens()
    states = plain_states(models.reference, np.pad(tokens, (0, 192 - len(tokens))))
    for row, turn, after in zip(rows, episode.turns, episode.turns[1:], strict=False):
      row[:] = states[len(turn.action.all_tokens()) : len(support.context_of(after))].mean(0)
  np.testing.assert_allclose(found, expected, atol=1e-4)
  assert found.shape[:2] == (10, 3) and found[0, :2].all()
