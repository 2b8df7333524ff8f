"""This module runs a model over any episodes, and backpropagates through it."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from agentrl_jax.algos.losses import ClippedSurrogate
from agentrl_jax.core import aliases
from agentrl_jax.core.records import Episode, Feedback, Origin, Segment, Turn
from agentrl_jax.core.trees import successors
from agentrl_jax.learner import scoring
from agentrl_jax.learner.gradients import Loss, LossInputs, add_gradient, head_loss, zero_gradient
from agentrl_jax.learner.packing import MicroBatch
from agentrl_jax.learner.update import Batch, Learner
from agentrl_jax.models.compiling import Jit
from agentrl_jax.models.decoder import Params

# At a ratio of 1, this loss's gradient is minus the advantage times that of the log-probability.
LIKELIHOOD = Loss(ClippedSurrogate())
_head_outputs = Jit(scoring.head_outputs, static_argnums=0)
_target_states = Jit(scoring.target_states, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class ModelScorer:
  """The scorer runs a model over episodes, and backpropagates cotangents through it.

  Cotangents are the gradients of a loss with respect to the model's outputs. Because they are
  computed between the two passes, a loss can compare episodes that never share a micro-batch.
  Arrays have E episodes by L policy tokens, and are padded with 0.
  """

  _learner: Learner  # It has the loss LIKELIHOOD, summed over tokens, in one minibatch.

  @property
  def max_policy_tokens(self) -> int:
    """This is L, unless some episode has more policy tokens."""
    return self._learner.max_policy_tokens

  @property
  def mesh(self) -> Mesh:
    """This is the mesh on which the model runs."""
    return self._learner.decoder.mesh

  @property
  def width(self) -> int:
    """This is the size of the model's hidden states."""
    return self._learner.decoder.architecture.width

  def length_for(self, episodes: Sequence[Episode]) -> int:
    """This returns L for these episodes."""
    return _doubled(self.max_policy_tokens, max((e.policy_tokens for e in episodes), default=0))

  def logprobs(self, params: Params, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns the log-probability of each policy token under `params`, [E, L]."""
    learner = self._wide_enough(episodes)
    return np.concatenate([learner.score(params, part).logprobs for part in self._parts(episodes)])

  def head(self, params: Params, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns the scalar head's outputs before and after each policy token, [E, L, 2]."""
    learner, parts = self._wide_enough(episodes), []
    for part in self._parts(episodes):
      total = np.zeros((*learner.minibatch_shape, 2), np.float32)
      for batch in learner.pack(part, learner.minibatch_shape, params):
        total += jax.device_get(_head_outputs(learner.decoder, params, batch))
      parts.append(total[: len(part)])
    return np.concatenate(parts)

  def observation_states(self, params: Params, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns the mean last hidden state of each turn's observation, [E, T, width].

    T is the most turns. An episode's last observation has no tokens, so it gets 0.
    """
    shape = len(episodes), max(len(episode.turns) for episode in episodes), self.width
    means, observed = np.zeros(shape, np.float32), list(map(observations_as_actions, episodes))
    learner = self._large_enough(observed)
    for batch in learner.pack(observed, learner.minibatch_shape, params):
      states = np.asarray(_target_states(learner.decoder, params, _without_slots(batch)))
      for row in np.flatnonzero(batch.slots[:, 0] >= 0):
        sizes = np.array([len(turn.action.tokens) for turn in observed[row].turns])
        [turns], own = sizes.nonzero(), states[batch.slots[row, : sizes.sum()]]
        sums = np.add.reduceat(own, (sizes.cumsum() - sizes)[turns])
        means[row, turns] = sums / sizes[turns, None]
    return means

  @aliases.old_keywords
  def logprob_gradient(
    self, params: Params, episodes: Sequence[Episode], cotangents: np.ndarray
  ) -> Params:
    """This returns the gradient of the weights, given the cotangents [E, L] of `logprobs`."""
    batch = Batch(episodes, LossInputs(-cotangents, sampler_logprobs=np.zeros_like(cotangents)))
    return self._large_enough(episodes).gradient(params, batch, np.arange(len(episodes)))[0]

  @aliases.old_keywords
  def head_gradient(
    self, params: Params, episodes: Sequence[Episode], cotangents: np.ndarray
  ) -> Params:
    """This returns the gradient of the weights, given the cotangents [E, L, 2] of `head`.

    An episode whose cotangents are all 0 is skipped.
    """
    learner, [chosen] = self._large_enough(episodes), np.nonzero(cotangents.any((1, 2)))
    cotangents = np.pad(cotangents[chosen], ((0, learner.batch_size - len(chosen)), (0, 0), (0, 0)))
    total = zero_gradient(learner.decoder)
    own = [episodes[index] for index in chosen.tolist()]
    for batch in learner.pack(own, learner.minibatch_shape, params):
      total, _ = add_gradient(head_loss, learner.decoder, total, params, batch, cotangents)
      jax.block_until_ready(total)  # Waiting frees this micro-batch's activations.
    return total

  def _parts(self, episodes: Sequence[Episode]) -> list[Sequence[Episode]]:
    size = self._learner.batch_size
    return [episodes[start : start + size] for start in range(0, max(len(episodes), 1), size)]

  def _wide_enough(self, episodes: Sequence[Episode]) -> Learner:
    return dataclasses.replace(self._learner, max_policy_tokens=self.length_for(episodes))

  def _large_enough(self, episodes: Sequence[Episode]) -> Learner:
    size = _doubled(self._learner.batch_size, len(episodes))
    return dataclasses.replace(self._wide_enough(episodes), batch_size=size)


def observations_as_actions(episode: Episode) -> Episode:
  """Packing finds the tokens of actions, so this puts what the policy saw next in their place.

  The last turn is left out, and in a tree any other whose result was never seen has no tokens.
  """
  turns = episode.turns
  after = {n: turns[later].action.parent for n, later in successors(episode).items()}
  seen = (after.get(n) or Segment((), Origin.OBSERVATION, x.action) for n, x in enumerate(turns))
  return dataclasses.replace(episode, turns=tuple(Turn(x, "", Feedback()) for x in seen)[:-1])


def has_result(episodes: Sequence[Episode], length: int) -> np.ndarray:
  """This marks the turns whose results the policy saw, [E, length] bool. The last is never one."""
  marks = np.zeros((len(episodes), length), bool)
  for row, episode in zip(marks, episodes, strict=True):
    row[list(successors(episode))] = True
  return marks


def _without_slots(batch: MicroBatch) -> MicroBatch:
  """The shape of `slots` follows the observations' lengths, and would be compiled for."""
  return dataclasses.replace(batch, slots=batch.slots[:0, :0])


def _doubled(size: int, needed: int) -> int:
  """This doubles `size` until it is at least `needed`, so that few shapes are compiled."""
  return size << (max(needed - 1, 0) // size).bit_length()
