"""The objectives that read logits, by hand, and their gradients against a dense forward pass."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agentrl_jax import Step
from agentrl_jax.algos import advantages, losses
from agentrl_jax.algos.logit_losses import BCoder, IqLearn, LogitInputs, SoftTargets
from agentrl_jax.learner.gradients import Loss
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.learner.teachers import BCoderBatches, hinted_teacher
from agentrl_jax.training import cold_start
from tests import support
from tests.offline.test_batch_losses import learner_of

LN2, LN3 = math.log(2), math.log(3)


def by_hand(objective, logits, tokens, teacher=None, values=None, rewards=None):
  """This is one episode's loss for each token, with one place of padding behind it."""
  logits, zeros = jnp.asarray(logits, float), np.zeros(len(tokens))
  readings = objective.read(logits, logits if teacher is None else jnp.asarray(teacher, float))
  logprobs = jax.nn.log_softmax(logits)[np.arange(len(tokens)), np.asarray(tokens)]
  values, rewards = (zeros if x is None else jnp.asarray(x, float) for x in (values, rewards))
  fields = zeros == 0, logprobs, readings, values, rewards
  padded = (jnp.pad(x, [(0, 1), (0, 0)][: x.ndim])[None] for x in fields)
  return objective(LogitInputs(*padded))[0, :-1]


def test_iq_learn_by_hand():
  """The values are ln 4 and ln 3, so the rewards are ln 3 - ln 3 / 2 and ln 2."""
  found = by_hand(IqLearn(weight=0.1, gamma=0.5), [[0, LN3], [LN2, 0]], [1, 0])
  expected = [math.log(4 / 3) + 0.1 * (LN3 / 2) ** 2, math.log(3 / 2) + 0.1 * LN2**2]
  np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_soft_targets_by_hand():
  """At the temperature 2 the teacher has 3/4 and 1/4, and the policy 1/3 and 2/3."""
  found = by_hand(SoftTargets(2.0), [[0, 2 * LN2]], [0], teacher=[[2 * LN3, 0]])
  np.testing.assert_allclose(found, [4 * (0.75 * math.log(9 / 4) + 0.25 * math.log(3 / 8))], 1e-5)


def test_b_coder_by_hand():
  """V is 1 - ln 2 and 1 - ln 4. The teacher's second token is 3 below the policy's best."""
  inputs = [[2, 0], [0, 3]], [1, 1], [[0, 0], [1, 0]], [0, -LN3], [0, 1]
  first, second = 1 - LN2, 1 - 2 * LN2
  errors = 0.9 * (0.5 * -3 + second) - (0.5 * -2 + first), 1 - second
  np.testing.assert_allclose(by_hand(BCoder(0.5, 0.9), *inputs), np.square(errors), rtol=1e-5)
  shown = by_hand(BCoder(0.5, 0.9, 0.1, 0.5), *inputs) - np.square(errors)
  np.testing.assert_allclose(shown, 0.5 * np.log1p(np.exp([2, -3])) + [0.1, 0], rtol=1e-4)
  slopes = jax.grad(lambda x: by_hand(BCoder(0.5, 0.9), *inputs[:3], x, inputs[4])[0])(jnp.zeros(2))
  assert slopes[0] and not slopes[1]  # The target is a constant.


def episodes_after(prompt):
  """The first two share a first action, and the others need further rows."""
  rng = np.random.default_rng(0)
  long = [[rng.integers(1, 50, n).tolist() for n in (20, 5, 15)] for _ in range(3)]
  parts = [[[3, 4], [5], [6, 7]], [[3, 4], [5], [8]], *long]
  return [support.episode(prompt(n), *x, rewards=[0.5, n % 2]) for n, x in enumerate(parts)]


EPISODES, HINTED = episodes_after(lambda n: [1, 2]), episodes_after(lambda n: [1, 2, 10 + n])


def dense(params, episode):
  tokens = episode.turns[-1].action.all_tokens()
  logits, values = support.plain_forward(params, np.pad(tokens, (0, 48 - len(tokens))))
  starts = [(len(t.action.parent.all_tokens()) - 1, len(t.action.tokens)) for t in episode.turns]
  places = np.array([start + n for start, count in starts for n in range(count)])
  return logits[places], values[places], np.array(tokens)[places + 1]


class Reference:
  def __init__(self, params):
    self.params = params


LONGER = [pytest.mark.slow, pytest.mark.ci]


@pytest.mark.parametrize(
  ("objective", "mesh"),
  [
    (SoftTargets(2.0), (1, 1, 1)),
    pytest.param(IqLearn(0.1, 0.9), (1, 1, 1), marks=LONGER),
    pytest.param(BCoder(0.5, 0.9, 0.1, 0.5), (2, 1, 2), marks=LONGER),
  ],
)
def test_packed_chunks_give_the_gradient_of_dense_logits(objective, mesh):
  learner = dataclasses.replace(learner_of(None, mesh), loss=Loss(objective))
  params, reference = (support.random_params(learner.decoder, seed) for seed in (0, 1))
  batch = learner.prepare_batch(params, None, [support.group(*EPISODES)], advantages.none)
  if objective.has_teacher:
    hinted, step = dict(zip(map(id, EPISODES), HINTED, strict=True)), Step()
    step = dataclasses.replace(step, models={"reference": Reference(reference)})
    batch = hinted_teacher(lambda e: hinted[id(e)], UpdatePlan(learner, batch, 0), {}, step).batch
  assert len(learner.pack(EPISODES, learner.minibatch_shape)) > 1
  gradient, statistics = learner.gradient(params, batch, np.array([3, 1, 4, 0, 2]))

  def plain(params, reference):
    total = 0
    for episode, seen in zip(EPISODES, HINTED, strict=True):
      (logits, values, tokens), teacher = dense(params, episode), dense(reference, seen)[0]
      rewards = [
        turn.feedback.reward * (n == 1)
        for turn in episode.turns
        for n in range(len(turn.action.tokens), 0, -1)
      ]
      total += by_hand(objective, logits, tokens, teacher, values, rewards).sum()
    return total / sum(episode.policy_tokens for episode in EPISODES)

  loss, expected = jax.jit(jax.value_and_grad(plain))(*jax.device_get((params, reference)))
  assert statistics["loss"] == pytest.approx(float(loss), rel=1e-4)
  support.assert_trees_close(gradient, expected, atol=2e-4)


@pytest.mark.slow
@pytest.mark.ci
def test_iq_learn_without_its_penalty_is_the_cold_starts_loss():
  def gradient(objective):
    learner = dataclasses.replace(learner_of(None), loss=Loss(objective))
    batch = cold_start.as_batch(EPISODES, learner)
    return learner.gradient(support.random_params(learner.decoder), batch, np.arange(5))[0]

  expected = gradient(losses.negative_log_likelihood)
  support.assert_trees_close(gradient(IqLearn(0.0, 1.0)), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.ci
def test_b_coder_first_fits_its_value_head_and_half_of_its_loss_is_on_demonstrations():
  objective, unpaid = BCoder(0.5, 0.9, 0.1, 0.5), support.episode([1], [2, 3])
  learner = dataclasses.replace(learner_of(None), loss=Loss(objective))
  params = support.random_params(learner.decoder)
  hook = BCoderBatches(
    learner, lambda n: cold_start.as_batch([unpaid], learner), objective, 1, True
  )
  batch = learner.prepare_batch(params, None, [support.group(*EPISODES)], advantages.none)
  step = Step(1, models={"reference": Reference(params)})
  plan = hook(UpdatePlan(learner, batch, 0), params, step)
  [(supervised, shown)] = plan.auxiliary_losses
  assert (plan.batch.weight, shown.weight, shown.episodes[0].reward) == (0.5, 0.5, 1)
  assert plan.learner.loss.objective.likelihood_weight == 0
  gradient = supervised.gradient(params, shown, np.arange(1))[0]
  moved = {path[0].key for path, x in jax.tree.leaves_with_path(gradient) if x.any()}
  assert moved == {"value_head", "value_bias"}
  later = hook(UpdatePlan(learner, batch, 0), params, dataclasses.replace(step, number=2))
  assert later.learner.loss.objective.trains_trunk
