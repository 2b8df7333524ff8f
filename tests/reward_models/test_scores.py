"""The reward models' losses by hand, what they read, and how a report shows over-optimisation."""

import dataclasses
import math
import types

import jax
import numpy as np
import pytest

from agentrl_jax import Step
from agentrl_jax.algos import prm_losses
from agentrl_jax.analysis import figures
from agentrl_jax.analysis.diagnosis import warnings_of
from agentrl_jax.core.records import MEMBER, Feedback, Message, Origin, Segment, Task, Turn
from agentrl_jax.learner.gradients import LossInputs
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.learner.update import Batch
from agentrl_jax.prm import Models, ModelScorer, PrmTargets
from agentrl_jax.prm.difficulty import DifficultyScaling
from agentrl_jax.prm.protocol import scorable, targets_of
from agentrl_jax.prm.reward_models import InverseReward, RewardModel, ToolAugmented, messages_of
from agentrl_jax.prm.scorer import LIKELIHOOD
from tests import support
from tests.offline.test_batch_losses import learner_of, softplus


def sigmoid(x):
  return 1 / (1 + math.exp(-x))


def test_the_losses_by_hand():
  last = np.array([[1, 0, 1], [1, 0, 0], [0, 1, 0]], bool)
  targets = PrmTargets(np.float32([1, 0, 0]), np.zeros(3, int), last, None)
  scores = np.float32([[2, 0, 0], [1, 0, 0], [3, 0, 0]])
  preference = (softplus(-1) + softplus(1)) / 2
  assert prm_losses.score_preference(scores, targets) == pytest.approx(preference)
  assert prm_losses.score_gap(scores, targets) == pytest.approx((-1 + 1) / 2 + 0.1 * 14 / 3)
  outputs = np.stack([scores, [[-1, -2, -3], [-4, 0, 0], [-1, -1, 0]]], -1)
  assert prm_losses.trace_and_preference(outputs, targets) == pytest.approx(2 + preference / 2)


@pytest.fixture(scope="module")
def scorer():
  plain = {"loss": LIKELIHOOD, "aggregation": lambda mask, turn: mask}
  return ModelScorer(dataclasses.replace(learner_of(None), **plain))


def test_the_head_reads_the_templates_end_whether_or_not_the_reply_closed_itself(scorer, chatml):
  params, closing = support.random_params(support.decoder()), chatml.closing
  assert chatml.decode(closing[1:]) == "\n" and closing[0] == chatml.end_token
  episodes = [support.episode([5], [6], [7], last) for last in ([8], [8, chatml.end_token])]
  scores = RewardModel(scorer, chatml).read(Models({}, {}, params), episodes)[:, 0]
  value = support.plain_forward(params, np.array([5, 6, 7, 8, *closing]))[1][-1]
  np.testing.assert_allclose(scores, [value - params["value_bias"][0]] * 2, atol=1e-5)


def said(text, reward=0.0, task=None):
  episode = support.episode([5], [6], rewards=[reward])
  turn = dataclasses.replace(episode.turns[0], text=text)
  return dataclasses.replace(episode, turns=(turn,), task=task or episode.task)


def test_dr_irl_learns_from_no_outcome():
  model = InverseReward(None, None, lambda task: said("right", 0.3))
  [group] = model.examples([support.group(said("lucky", 9), said("wrong"))])
  assert [(e.turns[0].text, e.reward) for e in group.episodes] == [
    *(("right", 1), ("lucky", 0), ("wrong", 0))
  ]


def test_dr_irls_scales_by_hand():
  scores = {"x y": 2.0, "x z": 1.0, "w": -1.0}

  def read(models, episodes):
    return np.array([[scores[episode.turns[0].text]] for episode in episodes])

  hook = DifficultyScaling(types.SimpleNamespace(read=read), lambda task: said("x y"))
  step = Step(models={"prm": types.SimpleNamespace(params={})})

  def scales(*texts):
    episodes = [said(text, task=Task("", data={MEMBER: member})) for member, text in texts]
    batch = Batch(episodes, LossInputs(np.full((len(texts), 1), 2.0)), groups=range(len(texts)))
    return hook(UpdatePlan(None, batch, 0), {}, step).batch.targets.advantages[:, 0] / 2

  # The distances are 0.5 and 1, and the gaps 1 and 3. The other member has its own means.
  first = scales(("a", "x z"), ("b", "x y"), ("a", "w"))
  np.testing.assert_allclose(first, [sigmoid(0.5) / sigmoid(0.75), 1, sigmoid(1) / sigmoid(0.75)])
  expected = sigmoid(1) / sigmoid(2.5 / 3) * sigmoid(3) / sigmoid(7 / 3)
  np.testing.assert_allclose(scales(("a", "w")), [expected], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.ci
def test_themis_scores_its_own_trace_and_learns_from_the_oracles(scorer):
  params, asked = support.random_params(support.decoder()), []

  def trace(hint, call):
    return support.episode([len(hint)], [call, 2], [3], [4])

  def play(params, hinted):
    asked.extend(hint for _, hint in hinted)
    return [trace(hint, 40) for _, hint in hinted]

  model = ToolAugmented(scorer, lambda task, hint: trace(hint, 30), play)
  group = support.group(said("good", 1), said("bad"), said("good", 1))
  scores = model.read(Models({}, {}, params), group.episodes)[:, 0, 0]
  own = [support.plain_forward(params, np.array([n, 40, 2, 3, 4]))[1][-1] for n in (11, 10, 11)]
  np.testing.assert_allclose(scores, own, atol=1e-5)
  assert asked == ["check: good", "check: bad"]

  def plain(params):
    outputs = [support.plain_forward(params, np.array([n, 30, 2, 3, 4])) for n in (11, 10)]
    chosen = [jax.nn.log_softmax(x)[np.array([0, 1, 3]), np.array([30, 2, 4])] for x, _ in outputs]
    return -sum(chosen).sum() / 6 - jax.nn.log_sigmoid(outputs[0][1][-1] - outputs[1][1][-1]) / 2

  examples = model.examples([group])
  outputs = model.read(Models({}, {}, params), traces := scorable(examples))
  cotangents = jax.grad(model.loss)(outputs, targets_of(examples, outputs.shape[1]))
  gradient = model.gradient(params, traces, np.asarray(cotangents))
  support.assert_trees_close(gradient, jax.jit(jax.grad(plain))(params), atol=1e-4)


def test_a_classifier_gets_the_conversation_that_led_to_the_last_action():
  def conversation(*feedbacks):
    action = Segment((1,), Origin.POLICY)
    turns = tuple(
      Turn(action, f"a{n}", each) for n, each in enumerate((*feedbacks, Feedback("end")))
    )
    episode = dataclasses.replace(said(""), prompt=(Message("user", "q"),), turns=turns)
    return " ".join(f"{message.role[0]}:{message.content}" for message in messages_of(episode))

  inline, tool, new = Feedback("+", inline=True), Feedback("r", role="tool"), Message("user", "n")
  assert conversation(inline, tool, inline) == "u:q a:a0+a1 t:r a:a2+a3"
  assert conversation(inline, Feedback(context=(new,))) == "u:n a:a2"
  assert conversation(tool, Feedback(context=(new,), follows=1)) == "u:q a:a0 u:n a:a2"


def rows_of(successes):
  return [
    {"step": n + 1, "success": x + n % 2 / 100, "prm/reward": n / 4, "trained/tokens": n > 1}
    for n, x in enumerate(successes)
  ]


def test_a_frozen_models_rising_reward_draws_a_warning_if_success_falls():
  def warned(successes, **more):
    found = warnings_of({"prm.name": "reward_model", **more}, rows_of(successes))
    return any("over-optimised" in warning for warning in found)

  falling, frozen = [0.6] * 12 + [0.3] * 12, {"prm.freeze": True}
  assert warned(falling, **frozen) and not warned(falling) and not warned(falling[::-1], **frozen)


def test_the_report_traces_each_run_from_when_its_policy_learns():
  run = types.SimpleNamespace(settings={}, metrics=rows_of([0.1, 0.2, 0.3, 0.4]))
  np.testing.assert_allclose(figures.proxy_points(run), [(0.5, 0.3), (0.75, 0.41)])
  assert "true success" in figures.of_proxy({"frozen": [run]})
