"""Takes episodes through scoring passes, epochs, minibatches and micro-batches."""

import collections
import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from agentrl_jax.algos.advantages import Credit, Estimator
from agentrl_jax.algos.aggregation import Aggregation
from agentrl_jax.errors import InputError
from agentrl_jax.learner import batches, gradients, packing, scoring
from agentrl_jax.learner.gradients import Loss, Targets
from agentrl_jax.learner.optimizer import Optimizer, TrainState, apply_gradient
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.distribution import Sampling
from agentrl_jax.models.sharding import shard_count
from agentrl_jax.records import Episode, Group

_score = jax.jit(scoring.score, static_argnums=(0, 1))


@dataclasses.dataclass(frozen=True)
class Batch:
  episodes: Sequence[Episode]
  targets: Targets  # One row for each episode.


@dataclasses.dataclass(frozen=True)
class Learner:
  decoder: Decoder
  optimizer: Optimizer
  loss: Loss
  aggregation: Aggregation
  sampling: Sampling
  batch_size: int  # The most episodes in a batch.
  max_policy_tokens: int  # In one episode. These two fix the compiled shapes.
  micro_batch_tokens: int
  epochs: int = 1
  minibatches: int = 1

  @property
  def minibatch_shape(self) -> tuple[int, int]:
    return self.batch_size // self.minibatches, self.max_policy_tokens

  def estimate(
    self, params: Params, reference: Params | None, groups: Sequence[Group], estimator: Estimator
  ) -> Batch:
    """Fixes advantages and all else that the update needs. Failed episodes are left out."""
    kept = [(i, e) for i, group in enumerate(groups) for e in group.episodes if not e.failed]
    episodes, length = [episode for _, episode in kept], self.max_policy_tokens
    several_updates, critic = self.epochs * self.minibatches > 1, self.loss.value_coef is not None
    old = self.score(params, episodes) if several_updates or critic else None
    anchor = None if self.loss.kl_coef is None else reference
    values = np.asarray(old.values) if old and critic else None
    credit = estimator(batches.experience(episodes, [i for i, _ in kept], length, values))
    if not isinstance(credit, Credit) or credit.advantages.shape != (len(episodes), length):
      raise InputError("advantage.name must return a Credit with advantages shaped like the mask.")
    if critic and credit.value_targets is None:
      raise InputError("advantage.name gives no value targets. Set loss.value_coef=0.")
    targets = Targets(
      advantages=credit.advantages,
      sampler_logprobs=batches.per_token(episodes, length, lambda _, turn: turn.action.logprobs),
      old_logprobs=old.logprobs if old and several_updates else None,
      reference_logprobs=self.score(anchor, episodes).logprobs if anchor else None,
      old_values=values,
      value_targets=credit.value_targets if critic else None,
    )
    return Batch(episodes, jax.tree.map(lambda x: np.asarray(x, np.float32), targets))

  def update(
    self, state: TrainState, batch: Batch, learning_rate: float, seed: int
  ) -> tuple[TrainState, dict[str, float]]:
    """Consumes `state`. The statistics are means over the minibatch updates."""
    rng, history = np.random.default_rng(seed), []
    for _ in range(self.epochs):
      order = rng.permutation(len(batch.episodes))
      for chosen in filter(len, np.array_split(order, self.minibatches)):
        gradient, statistics = self.gradient(state.policy, batch, chosen)
        state, norm = apply_gradient(self.decoder, self.optimizer, state, gradient, learning_rate)
        history.append({**statistics, "grad_norm": norm})
        del gradient  # Before the next one is allocated.
    names = history[0] if history else ()
    means = {name: float(np.mean([entry[name] for entry in history])) for name in names}
    return jax.block_until_ready(state), {**means, "skipped_updates": int(state.skipped)}

  def gradient(
    self, params: Params, batch: Batch, chosen: np.ndarray
  ) -> tuple[Params, dict[str, float]]:
    """The gradient of the minibatch whose episodes have the indices `chosen` [n]."""
    episodes = [batch.episodes[index] for index in chosen]
    shape = self.minibatch_shape
    padding = ((0, shape[0] - len(chosen)), (0, 0))
    targets = jax.tree.map(lambda array: np.pad(array[chosen], padding), batch.targets)
    weights = self.aggregation(batches.policy_mask(episodes, shape)).astype(np.float32)
    if self.loss.is_clipped_alone and targets.advantages is not None:
      # Tied groups cost no arithmetic. One episode always stays, for the statistics.
      idle = ~np.any(targets.advantages * weights, axis=-1)
      idle[idle.argmin()] = False
      weights[idle] = 0
      episodes = [
        dataclasses.replace(e, turns=()) if idle[i] else e for i, e in enumerate(episodes)
      ]
    gradient, statistics = gradients.zero_gradient(self.decoder), collections.Counter[str]()
    for micro_batch in self.pack(episodes, shape):
      gradient, share = gradients.add_gradient(
        self.decoder, gradient, params, self.loss, self.sampling, micro_batch, targets, weights
      )
      statistics.update(jax.device_get(share))  # Waiting frees this micro-batch's activations.
    return gradient, {name: float(value) for name, value in statistics.items()}

  def score(self, params: Params, episodes: Sequence[Episode]) -> scoring.Scores:
    """NumPy arrays of [len(episodes), L]."""
    shape = (self.batch_size, self.max_policy_tokens)
    total = scoring.Scores(*np.zeros((3, *shape), np.float32))
    for micro_batch in self.pack(episodes, shape):
      share = _score(self.decoder, False, params, micro_batch, self.sampling)
      total = jax.tree.map(np.add, total, jax.device_get(share))
    return jax.tree.map(lambda array: array[: len(episodes)], total)

  def pack(self, episodes: Sequence[Episode], shape: tuple[int, int]) -> list[packing.MicroBatch]:
    rows = shard_count(self.decoder.mesh, "batch")
    return packing.pack(episodes, shape, rows, self.micro_batch_tokens)
