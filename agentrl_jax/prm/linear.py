"""This module holds the PRMs that regress an episode's return on features of its observations.

They split the return among the steps, as RUDDER does (Arjona-Medina et al. 2019). A step is scored
by its result. The last step's result could give the outcome away, so that step gets 0.
"""

import abc
import dataclasses
import functools
import re
import zlib
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax.sharding import Mesh

from agentrl_jax.algos.ridge import ridge_update
from agentrl_jax.core.records import Episode
from agentrl_jax.learner.optimizer import TrainState
from agentrl_jax.models.sharding import constrain, sharding_for
from agentrl_jax.prm.protocol import Assessment, Models, ProcessReward, on_turn_ends
from agentrl_jax.prm.scorer import has_result

_BUCKETS = 1024  # Words are hashed into this many features.
_WORD = re.compile(r"\w+|[^\w\s]")


@dataclasses.dataclass(frozen=True)
class Linear(ProcessReward):
  """A linear PRM is a ridge regression on all the episodes so far, of which it keeps only sums.

  Its weights start at 0, so at first it gives every step the same score.
  """

  penalty: float

  reads: ClassVar[tuple[str, ...]] = ("prm",)

  @property
  @abc.abstractmethod
  def size(self) -> int:
    """This is the number of features, F."""

  @abc.abstractmethod
  def features(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns each turn's features, [E, T, F], with 0 from an episode's last turn on."""

  def read(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns each turn's features and then its score, [E, T, F + 1]."""
    features = self.features(models, episodes)
    scores = (features * np.asarray(models.prm["weights"])).sum(-1) - float(models.prm["offset"])
    return np.concatenate([features, (scores * _observed(episodes))[..., None]], -1)

  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    steps = outputs[: len(episode.turns), -1]
    return Assessment(on_turn_ends(episode, steps), np.clip(0.5 + steps.sum(), 0, 1))

  def abstract_state(self) -> TrainState:
    """This returns the shapes of the train state. The regression's sums are its optimizer's."""
    replicated = sharding_for(self.reader.mesh, (), ())
    like: Any = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32, sharding=replicated)
    sums = {"gram": like((self.size,) * 2), "moment": like((self.size,))}
    params = {"weights": like((self.size,)), "offset": like(())}
    return TrainState(params, sums, like((), dtype=np.int32))

  def first_state(self) -> TrainState:
    """This returns the train state before any episode."""
    return jax.tree.map(
      lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), self.abstract_state()
    )

  def fit(self, state: TrainState, outputs: np.ndarray, episodes: Sequence[Episode]) -> TrainState:
    """This adds a batch, with what `read` returned for it, and solves the regression again."""
    features, observed = outputs[..., :-1], _observed(episodes)[..., None]
    # Centring within a turn index keeps position and length from explaining the return.
    means = features.sum(0) / np.maximum(observed.sum(0), 1)
    returns = np.array([episode.unshaped_reward for episode in episodes], np.float32)
    padding = 0, (1 << (len(episodes) - 1).bit_length()) - len(episodes)  # Few shapes compile.
    x = np.pad(((features - means) * observed).sum(1), (padding, (0, 0)))
    y, typical = np.pad(returns - returns.mean(), padding), features.sum((0, 1))
    return _fitted(self.reader.mesh, state, x, y, typical / max(observed.sum(), 1), self.penalty)


@functools.partial(jax.jit, static_argnums=0)
def _fitted(
  mesh: Mesh, state: TrainState, x: jax.Array, y: jax.Array, typical: jax.Array, penalty: float
) -> TrainState:
  """The offset gives a step with the `typical` features, [F], a score of 0."""
  gram, moment, weights = ridge_update(**state.optimizer_state, x=x, y=y, penalty=penalty)
  params = {"weights": weights, "offset": (weights * typical).sum()}
  fitted = TrainState(params, {"gram": gram, "moment": moment}, state.skipped)
  return jax.tree.map(lambda array: constrain(array, mesh), fitted)


def _observed(episodes: Sequence[Episode]) -> np.ndarray:
  """This marks the turns whose results are read, [E, T] float32."""
  return has_result(episodes, max(len(episode.turns) for episode in episodes)).astype(np.float32)


class WordCounts(Linear):
  """This PRM's features count the words of an observation. It runs no model."""

  size = _BUCKETS

  def features(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    counts = np.zeros((*_observed(episodes).shape, self.size), np.float32)
    for rows, episode in zip(counts, episodes, strict=True):
      for row, turn in zip(rows, episode.turns[:-1], strict=False):
        for word in _WORD.findall(turn.feedback.observation.casefold()):
          row[zlib.crc32(word.encode(errors="replace")) % self.size] += 1
    return counts


class LinearProbe(Linear):
  """This PRM's features are a frozen model's last hidden states, averaged over an observation.

  The model is the policy before RL, and it sees all that came before the observation too.
  """

  reads = ("prm", "reference")

  @property
  def size(self) -> int:
    return self.reader.width

  def features(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    return self.reader.observation_states(models.reference, episodes)
