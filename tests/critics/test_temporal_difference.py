"""ArCHer's and Digi-Q's critics on numbers worked by hand, with tables in place of models."""

import dataclasses

import numpy as np
import pytest

from agentrl_jax import Step
from agentrl_jax.algos import advantages
from agentrl_jax.core.records import Feedback, Origin, Segment, Source, StopReason, Turn
from agentrl_jax.core.step import next_step
from agentrl_jax.critics.off_policy import Archer, DigiQ
from agentrl_jax.critics.temporal_difference import TurnValues, TwinCritics, squared_errors
from agentrl_jax.learner import batches
from agentrl_jax.rollout.buffer import ReplayBuffer
from tests import support

# The states are the tokens 1 and 2. The logged actions end in 11 and 12, and earn 0.25 and 1.
LOGGED = support.episode([1], [9, 11], [2], [12], rewards=[0.25, 1])


class Table:
  """Its head gives each token's entry, before the next token and after that token itself."""

  def __init__(self, values):
    self.values, self.updates = values, []

  def head(self, episodes):
    outputs = np.zeros((len(episodes), 4, 2), np.float32)
    for row, episode in zip(outputs, episodes, strict=True):
      sides = [
        pair
        for turn in episode.turns
        for pair in zip(
          turn.action.all_tokens()[-len(turn.action.tokens) - 1 :], turn.action.tokens, strict=False
        )
      ]
      row[: len(sides)] = [[self.values.get(token, 0) for token in pair] for pair in sides]
    return outputs

  def update(self, episodes, cotangents, learning_rate):
    self.updates.append(cotangents)
    return 0.0


class Policy:
  """Its draw n is the token 20 + 10 n + the state."""

  def sample(self, contexts, draw):
    actions = (Segment((20 + 10 * draw + x.tokens[-1],), Origin.POLICY, x) for x in contexts)
    return [Turn(action, "", Feedback()) for action in actions]


def step_with(first, second, slow, number=1):
  models = {"critic_1": Table(first), "critic_2": Table(second), "policy": Policy()}
  return Step(number, models=models | {f"slow_critic_{n}": Table(slow) for n in (1, 2)})


CRITICS = TwinCritics(count=2, gamma=0.5, learning_rate=1, updates=1, batch_size=8)
SLOW = {1: 9, 2: 0.6, 11: 0.1, 12: 0.2, 21: 0.3, 22: 0.4}


def paid(groups):
  return [(t.action.tokens, t.feedback.reward) for g in groups for t in g.episodes[0].turns]


def test_the_loss_is_the_mean_over_turns_of_two_squared_errors():
  head, targets = Table({1: 1, 2: 2, 11: 3, 12: 4}).head([LOGGED]), np.float32([[[0, 1]], [[1, 1]]])
  loss, cotangents = squared_errors(head, [LOGGED], TurnValues(*targets))
  assert loss == (1 + 1 + 4 + 9) / 2
  assert cotangents[0].tolist() == [[1, 0], [0, 2], [1, 3], [0, 0]]


def test_archer_fits_v_to_new_actions_and_pays_them_min_q_less_min_v():
  step = step_with({1: 0.5, 2: 0.1, 21: 0.2, 22: 0.9}, {1: 0.4, 2: 0.3, 21: 0.7, 22: 0.8}, SLOW)
  groups = Archer(CRITICS, warmup=0, room=8)([support.group(LOGGED)], step)
  # Q's targets are 0.25 + 0.5 x 0.6 and 1. V's are the slow Q of the new actions, 0.3 and 0.4.
  errors = [[0.5 - 0.3, 0], [0, 0 - 0.55], [0.1 - 0.4, 0 - 1], [0, 0]]
  np.testing.assert_allclose(step.models["critic_1"].updates, [[errors]], atol=1e-6)
  assert paid(groups) == [((21,), pytest.approx(0.2 - 0.4)), ((22,), pytest.approx(0.8 - 0.1))]
  [episode] = groups[0].episodes
  assert episode.source is Source.RESAMPLED
  assert [turn.action.parent for turn in episode.turns] == [t.action.parent for t in LOGGED.turns]
  estimate = advantages.immediate(batches.experience([episode], [0], 4))
  np.testing.assert_allclose(estimate.advantages, [[-0.2, 0.7, 0, 0]], atol=1e-6)


def test_archer_waits_for_its_critics_and_keeps_to_the_learners_room():
  groups, step = [support.group(LOGGED)], step_with({}, {}, SLOW, number=2)
  assert Archer(CRITICS, warmup=2, room=8)(groups, step) == [] and step.models["critic_2"].updates
  assert len(paid(Archer(CRITICS, warmup=1, room=1)(groups, step))) == 1


def test_digi_q_fits_v_to_logged_actions_and_keeps_the_best_above_its_threshold():
  first, second = {1: 0.1, 11: 0.3, 31: 0.2, 32: 0.54}, {1: 0.2, 2: 0.5, 41: 0.6, 12: 0.52}
  step, stage = step_with(first, second, SLOW), DigiQ(CRITICS, 0, 8, actions=3, threshold=0.05)
  assert paid(stage([support.group(LOGGED)], step)) == [((41,), pytest.approx(0.6 - 0.2))]
  np.testing.assert_allclose(step.models["critic_1"].updates[0][0, [0, 2], 0], [0, -0.2], atol=1e-6)
  assert step.metrics["critic/imitated"] == 0.5
  alone = dataclasses.replace(stage, actions=1, threshold=0.01)
  assert [tokens for tokens, _ in paid(alone([support.group(LOGGED)], step))] == [(9, 11), (12,)]


def test_the_buffer_replays_only_earlier_groups_with_their_rewards_and_forgets_the_oldest():
  buffer, step, seen = ReplayBuffer(groups=9, capacity=5), Step(0), []
  failed = dataclasses.replace(LOGGED, stop=StopReason.ERROR)
  for number in range(4):
    own = dataclasses.replace(LOGGED, shaping={"bonus": number})
    new, *old = buffer([support.group(own, own, failed)], step := next_step(step))
    assert len(new.episodes) == 3 and all(len(group.episodes) == 2 for group in old)
    assert {e.source for group in old for e in group.episodes} <= {Source.REPLAY}
    seen.append(sorted(group.episodes[0].reward - 1.25 for group in old))
  assert seen == [[], [0], [0, 1], [1, 2]] and step.metrics["replay/buffer"] == 4
