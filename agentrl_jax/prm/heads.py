"""This module holds the PRMs that are a scalar head on a language model.

The head's output at the end of an action has not yet seen that action's result. Only
`Redistribution` reads it on the tokens of the result.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from agentrl_jax.algos import prm_losses
from agentrl_jax.core.records import Episode
from agentrl_jax.core.trees import successors
from agentrl_jax.models.decoder import Params
from agentrl_jax.prm import Assessment, Learned, Models, ProcessReward, on_turn_ends
from agentrl_jax.prm.protocol import sigmoid, turn_ends, turn_starts
from agentrl_jax.prm.scorer import has_result, observations_as_actions

_AGGREGATES: Mapping[str, Callable[[np.ndarray], float]] = {
  "last": lambda values: values[-1],
  "min": np.min,
  "product": np.prod,
}


class _Head(Learned):
  """This is the base of the learned PRMs whose outputs are their own model's scalar head."""

  def read(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    return self.reader.head(models.prm, episodes)


@dataclasses.dataclass(frozen=True)
class ProgressEstimator(_Head):
  """SPA-RL rewards each turn with its predicted share of the return, and a bonus if valid."""

  valid_bonus: float

  loss = staticmethod(prm_losses.squared_total)

  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    shares = outputs[turn_ends(episode), 1]
    bonus = self.valid_bonus * np.array([turn.feedback.valid for turn in episode.turns], bool)
    return Assessment(on_turn_ends(episode, shares + bonus), shares.sum())


@dataclasses.dataclass(frozen=True)
class StepValues(_Head):
  """This PRM predicts the chance of success before and after each action, and rewards the change.

  Math-Shepherd rewards the chance itself, which pays for filler steps. PAV's prover takes the best
  of several tries, and so succeeds with the chance 1 - (1 - p)^best_of.
  """

  best_of: int
  aggregate: str

  loss = staticmethod(prm_losses.step_cross_entropy)

  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    before = sigmoid(outputs[turn_starts(episode), 0])
    after = sigmoid(outputs[turn_ends(episode), 1])
    # A step ends with its observation, but the last one's could give the outcome away.
    later, ends = successors(episode), after.copy()
    ends[list(later)] = before[list(later.values())]
    gains = (1 - before) ** self.best_of - (1 - ends) ** self.best_of
    return Assessment(on_turn_ends(episode, gains), _AGGREGATES[self.aggregate](after))


class Redistribution(Learned):
  """This PRM splits the return among the steps by their results (Arjona-Medina et al. 2019).

  A step's share is the head's mean over the tokens of its observation. The last step gets 0, since
  its result could give the outcome away.
  """

  loss = staticmethod(prm_losses.centred_total)

  def read(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns each turn's share and then its reward, [E, L, 2].

    The reward is the share less its mean at that turn index, unless the episode is alone. A small
    offset would otherwise outweigh the shares, and reward or punish the end of an episode.
    """
    observed = list(map(observations_as_actions, episodes))
    values = self.reader.head(models.prm, observed)[..., 1]
    shares = np.zeros((len(episodes), self.reader.length_for(episodes)), np.float32)
    for row, own, episode in zip(shares, values, observed, strict=True):
      turns, weights = _turn_means(episode)
      np.add.at(row, turns, own[: len(turns)] * weights)
    counted = has_result(episodes, shares.shape[1])
    means = shares.sum(0) / np.maximum(counted.sum(0), 1) * (len(episodes) > 1)
    return np.stack([shares, (shares - means) * counted], -1, dtype=np.float32)

  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    shares, rewards = outputs[: len(episode.turns)].T
    return Assessment(on_turn_ends(episode, rewards), np.clip(0.5 + shares.sum(), 0, 1))

  def gradient(self, params: Params, episodes: Sequence[Episode], cotangents: np.ndarray) -> Params:
    observed = list(map(observations_as_actions, episodes))
    by_token = np.zeros((len(observed), self.reader.length_for(observed), 2), np.float32)
    for row, own, episode in zip(by_token, cotangents, observed, strict=True):
      turns, weights = _turn_means(episode)
      row[: len(turns), 1] = own[turns, 0] * weights
    return self.reader.head_gradient(params, observed, by_token)


def _turn_means(episode: Episode) -> tuple[np.ndarray, np.ndarray]:
  """This returns each policy token's turn, and its weight in that turn's mean."""
  sizes = np.array([len(turn.action.tokens) for turn in episode.turns], int)
  return np.repeat(np.arange(len(sizes)), sizes), 1 / np.repeat(sizes, sizes)


class Critic(ProcessReward):
  """This PRM uses the policy's own value head to guide a search.

  That head is trained only on its output before a token.
  """

  def read(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    return self.reader.head(models.policy, episodes)[..., 0]

  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    before, after = outputs[turn_starts(episode)], outputs[turn_ends(episode)]
    return Assessment(on_turn_ends(episode, after - before), after[-1])
