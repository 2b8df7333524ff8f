"""This module takes episodes through scoring passes, epochs, minibatches and micro-batches."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from agentrl_jax.algos.aggregation import Aggregation
from agentrl_jax.algos.batch_losses import BatchInputs
from agentrl_jax.algos.experience import AdvantageEstimate, Estimator, Experience
from agentrl_jax.algos.logit_losses import LogitObjective
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Episode, Group, StopReason, Task
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.learner import batches, images, logits, packing, routing, scoring
from agentrl_jax.learner.gradients import (
  Array,
  Loss,
  LossInputs,
  add_gradient,
  add_logprob_gradient,
  batch_statistics,
  micro_batch_loss,
  statistics_of,
  zero_gradient,
)
from agentrl_jax.learner.optimizer import Optimizer, TrainState, apply_gradient, reset_optimizer
from agentrl_jax.models.compiling import Jit, is_small, on_one_cpu
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.sharding import shard_count

_score = Jit(scoring.score, static_argnums=(0, 1))
_predictor_states = Jit(scoring.flat_predictor_states, static_argnums=0)
_SKIPPED = Episode(Task(""), (), (), StopReason.DONE)  # It has no turns, so no row holds it.


@dataclasses.dataclass(frozen=True)
class Batch:
  """A batch holds the episodes of one update, with the arrays that their loss needs."""

  episodes: Sequence[Episode]
  targets: LossInputs  # They have one row for each episode.
  trained: np.ndarray | None = None  # [E, L] bool. With None, all policy tokens are trained.
  groups: Sequence[int] = ()  # This has each episode's group number.
  weight: float = 1.0  # The batch's loss is multiplied by this.
  teacher: logits.Teacher | None = None  # A logit objective may need one.

  def with_targets(self, **changes: np.ndarray) -> "Batch":
    """This returns a copy in which these fields of `targets` are changed."""
    return dataclasses.replace(self, targets=dataclasses.replace(self.targets, **changes))

  @classmethod
  def joined(cls, batches: Sequence["Batch"]) -> "Batch":
    """This concatenates batches from `prepare_batch`, and keeps their groups apart."""
    if len(batches) == 1:
      return batches[0]

    def rows(name: str) -> np.ndarray | None:
      arrays = [getattr(each.targets, name) for each in batches]
      if all(x is None for x in arrays):
        return None
      zeros = (np.zeros_like(each.trained, np.float32) for each in batches)
      return np.concatenate([z if x is None else x for x, z in zip(arrays, zeros, strict=True)])

    groups: list[int] = []
    for each in batches:
      first = max(groups, default=-1) + 1
      groups += [first + number for number in each.groups]
    targets: Any = {field.name: rows(field.name) for field in dataclasses.fields(LossInputs)}
    episodes = [episode for each in batches for episode in each.episodes]
    trained = np.concatenate([np.asarray(each.trained) for each in batches])
    return cls(episodes, LossInputs(**targets), trained, groups)

  def trained_indices(self) -> np.ndarray:
    """This returns the indices [n] of the episodes that have a token in the loss."""
    indices = np.arange(len(self.episodes))
    return indices if self.trained is None else indices[self.trained.any(-1)]

  def split_by_group(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """This deals the groups into `count` minibatches, and returns each one's `trained_indices`."""
    indices = self.trained_indices()
    groups = np.asarray(self.groups, int)[indices]
    dealt = np.array_split(rng.permutation(np.unique(groups)), count)
    return [indices[np.isin(groups, own)] for own in dealt]

  def inputs_of(self, chosen: np.ndarray, size: int) -> BatchInputs:
    """This returns what a batch loss reads of the episodes `chosen` [n], padded to `size` rows.

    The policy's log-probabilities are left at 0.
    """
    assert self.trained is not None
    zeros, reference = np.zeros(self.trained.shape, np.float32), self.targets.reference_logprobs
    returns = np.array([episode.reward for episode in self.episodes], np.float32)
    reference = zeros if reference is None else self.trained * reference
    whole = BatchInputs(self.trained, zeros, reference, returns, np.array(self.groups, np.int32))
    padding = [(0, size - len(chosen)), (0, 0)]
    inputs = jax.tree.map(lambda x: np.pad(x[chosen], padding[: x.ndim]), whole)
    inputs.group[len(chosen) :] = -1
    return inputs


@dataclasses.dataclass(frozen=True)
class Learner:
  """A learner computes the advantages and gradients of a batch, and updates the weights."""

  decoder: Decoder
  optimizer: Optimizer
  loss: Loss
  aggregation: Aggregation
  sampling: Sampling
  batch_size: int  # A batch has at most this many episodes.
  max_policy_tokens: int  # An episode has at most this many. These two fix the compiled shapes.
  micro_batch_tokens: int
  epochs: int = 1
  minibatches: int = 1
  resets_optimizer: bool = False  # The optimizer's state is reset before each batch.
  replays_routing: bool = False  # The policy's tokens go to the experts that the sampler chose.

  @property
  def minibatch_shape(self) -> tuple[int, int]:
    """This is the shape (E, L) to which a minibatch's arrays are padded."""
    parts = 1 if self.loss.batch else self.minibatches  # Whole groups may not split evenly.
    return -(-self.batch_size // parts), self.max_policy_tokens

  def prepare_batch(
    self,
    params: Params,
    reference: Params | None,
    groups: Sequence[Group],
    estimator: Estimator,
    refine: Callable[[Experience, AdvantageEstimate], AdvantageEstimate] = lambda _, same: same,
    head: Callable[[Sequence[Episode]], np.ndarray] | None = None,
  ) -> Batch:
    """This computes the advantages and all else that an update needs, without failed episodes.

    `head` is the scalar head of a separate critic, which gives [E, L, 2].
    """
    episodes = [episode for group in groups for episode in group.scored]
    ids, length = [i for i, g in enumerate(groups) for _ in g.scored], self.max_policy_tokens
    several_updates, critic = self.epochs * self.minibatches > 1, self.loss.value_coef is not None
    needs_old = several_updates or (critic and not head)
    old = self.score(params, episodes, as_sampled=True) if needs_old else None
    reference = reference if self.loss.reads_reference else None
    values = np.asarray(old.values) if old and critic else None
    values = head(episodes)[..., 0] if head else values
    estimate = estimator(experience := batches.experience(episodes, ids, length, values))
    trained = batches.unmasked(episodes, length)
    estimate = _checked("advantage.name", estimate, experience, trained, critic=critic)
    refined = refine(experience, estimate)
    estimate = _checked("loss.cov", refined, experience, estimate.trained, critic=critic)
    targets = LossInputs(
      advantages=np.where(estimate.trained, estimate.advantages, 0),
      sampler_logprobs=experience.logprobs,
      old_logprobs=old.logprobs if old and several_updates else None,
      reference_logprobs=self.score(reference, episodes).logprobs if reference else None,
      old_values=values,
      value_targets=estimate.value_targets if critic else None,
      kl_weights=estimate.kl_weights,
    )
    targets = jax.tree.map(lambda x: np.asarray(x, np.float32), targets)
    return Batch(episodes, targets, estimate.trained, ids)

  def update(
    self,
    state: TrainState,
    batch: Batch,
    learning_rate: float,
    seed: int,
    auxiliary_losses: Sequence[tuple["Learner", Batch]] = (),
  ) -> tuple[TrainState, dict[str, float]]:
    """This trains on a batch, and returns the new state and the mean metrics of its minibatches.

    It consumes `state`. The `auxiliary_losses` are added to the learner's own, and each has a share
    of its batch in every minibatch.
    """
    rng, history = np.random.default_rng(seed), []
    if self.resets_optimizer:
      state = reset_optimizer(self.decoder, self.optimizer, state)
    for _ in range(self.epochs):
      if self.loss.batch:
        parts = batch.split_by_group(self.minibatches, rng)
      else:
        parts = np.array_split(rng.permutation(batch.trained_indices()), self.minibatches)
      for index, chosen in enumerate(parts):
        shares = [b.trained_indices()[index :: self.minibatches] for _, b in auxiliary_losses]
        if not any(map(len, [chosen, *shares])):
          continue
        gradient, statistics = self.gradient(state.full_params, batch, chosen)
        for (learner, other), share in zip(auxiliary_losses, shares, strict=True):
          gradient, _ = learner.gradient(state.full_params, other, share, gradient)
        state, norm = apply_gradient(self.decoder, self.optimizer, state, gradient, learning_rate)
        history.append({**statistics, "grad_norm": norm})
        del gradient  # Before the next one is allocated.
    names = history[0] if history else ()
    means = {name: float(np.mean([row[name] for row in history if name in row])) for name in names}
    means |= routing.load_metrics(self.decoder.architecture, batch.episodes)
    return jax.block_until_ready(state), {**means, "skipped_updates": int(state.skipped)}

  def gradient(
    self, params: Params, batch: Batch, chosen: np.ndarray, total: Params | None = None
  ) -> tuple[Params, dict[str, float]]:
    """This returns the gradient and the metrics of the episodes with the indices `chosen` [n].

    If `total` is given, it is consumed and added to the gradient.
    """
    episodes, shape = [batch.episodes[index] for index in chosen], self.minibatch_shape
    padding = ((0, shape[0] - len(chosen)), (0, 0))
    targets, trained = jax.tree.map(
      lambda array: np.pad(array[chosen], padding), (batch.targets, batch.trained)
    )
    mask = batches.policy_mask(episodes, shape) if trained is None else trained
    weights = self.aggregation(mask, turn := batches.turn_indices(episodes, shape))
    if getattr(self.loss.objective, "reads_turns", False):
      targets = dataclasses.replace(targets, turn=turn)
    weights = (batch.weight * weights).astype(np.float32)
    if self.loss.follows_advantages(targets) and targets.advantages is not None:
      # Episodes without an advantage are skipped. One always stays, for the statistics.
      idle = ~np.any(targets.advantages * weights, axis=-1)
      idle[idle.argmin()] = False
      weights[idle] = 0
      episodes = [_SKIPPED if skip else e for e, skip in zip(episodes, idle, strict=False)]
    gradient = zero_gradient(self.decoder) if total is None else total
    statistics = collections.Counter[str]()
    others = batch.inputs_of(chosen, shape[0]) if self.loss.batch else None
    groups = others.group if others else None
    micro_batches = self.pack(episodes, shape, params, as_sampled=True, groups=groups)
    others = others and self._with_logprobs(params, episodes, micro_batches, others)
    truncates = self.sampling.top_k or self.sampling.top_p < 1
    cotangents = self.loss.cotangents(targets, weights)
    if cotangents is None or truncates or not on_one_cpu(self.decoder):
      for micro_batch in micro_batches:
        tokens = self._listed(batch, chosen, micro_batch)
        inputs = self.loss, self.sampling, micro_batch, targets, weights, others, tokens
        gradient, share = add_gradient(micro_batch_loss, self.decoder, gradient, params, *inputs)
        statistics.update(jax.device_get(share))  # Waiting frees this micro-batch's activations.
    elif micro_batches:
      gradient, logprobs, mask = self._backpropagate(gradient, params, micro_batches, cotangents)
      statistics.update(statistics_of(self.decoder, self.loss, logprobs, mask, targets, weights))
    if others and micro_batches:
      others = dataclasses.replace(others, logprobs=others.mask * statistics.pop("logprobs"))
      own = jax.device_get(batch_statistics(self.loss.batch, others))
      statistics.update(own, loss=own["loss/batch"])
    return gradient, {name: float(value) for name, value in statistics.items()}

  def batch_statistics(self, params: Params, batch: Batch) -> dict[str, float]:
    """This returns the batch loss and its metrics, without a gradient."""
    inputs = batch.inputs_of(np.arange(count := len(batch.episodes)), self.batch_size)
    inputs.logprobs[:count] = inputs.mask[:count] * self.score(params, batch.episodes).logprobs
    return {name: float(x) for name, x in batch_statistics(self.loss.batch, inputs).items()}

  def _listed(
    self, batch: Batch, chosen: np.ndarray, packed: packing.MicroBatch
  ) -> logits.PolicyTokens | None:
    """This gives what a logit objective needs of a micro-batch of the episodes `chosen` [n]."""
    if not isinstance(self.loss.objective, LogitObjective):
      return None
    rewards = np.zeros(self.minibatch_shape, np.float32)
    episodes = [batch.episodes[index] for index in chosen]
    rewards[: len(chosen)] = batches.token_rewards(episodes, self.max_policy_tokens)
    teacher = batch.teacher and batch.teacher._replace(
      states=[batch.teacher.states[n] for n in chosen]
    )
    return logits.policy_tokens(packed, rewards, teacher)

  def _with_logprobs(
    self,
    params: Params,
    episodes: Sequence[Episode],
    packed: Sequence[packing.MicroBatch],
    inputs: BatchInputs,
  ) -> BatchInputs:
    """This fills in the log-probabilities that one micro-batch's gradient needs of the others.

    That takes a further forward pass, which a loss over pairs needs only for those that are split.
    """
    if len(packed) < 2:
      return inputs
    places = np.argmax([(each.slots >= 0).any(-1) for each in packed], 0)
    split = inputs.pairs & (places[:, None] != places)
    is_needed = split.any(0) | split.any(1) | (not getattr(self.loss.batch, "by_pair", False))
    needed = [e if is_in else _SKIPPED for e, is_in in zip(episodes, is_needed, strict=False)]
    logprobs = np.zeros_like(inputs.logprobs)
    logprobs[: len(episodes)] = self.score(params, needed, as_sampled=True).logprobs
    return dataclasses.replace(inputs, logprobs=logprobs)

  def _backpropagate(
    self, total: Params, params: Params, packed: Sequence[packing.MicroBatch], cotangents: Array
  ) -> tuple[Params, np.ndarray, np.ndarray]:
    """This adds the gradient for known cotangents [E, L] to `total`, which it consumes.

    It also returns the log-probabilities, and the mask of the tokens that have one, [E, L] each.
    """
    logprobs, mask = np.zeros(cotangents.shape, np.float32), np.zeros(cotangents.shape, bool)
    for batch in packed:
      here, rows = batch.slots >= 0, dataclasses.replace(batch, slots=np.zeros((0, 0), np.int32))
      summed = np.bincount(batch.slots[here], cotangents[here], batch.targets.size)
      inputs = rows, summed.astype(np.float32), float(self.sampling.temperature)
      total, scores = add_logprob_gradient(self.decoder, total, params, *inputs)
      logprobs[here], mask[here] = np.asarray(scores)[batch.slots[here]], True
    return total, logprobs, mask

  def score(
    self,
    params: Params,
    episodes: Sequence[Episode],
    *,
    as_sampled: bool = False,
    with_entropy: bool = False,
  ) -> scoring.Scores:
    """This runs the model over episodes, and returns NumPy arrays of [len(episodes), L].

    `as_sampled` says that the weights are the policy's, to which the sampler's routing applies.
    """
    shape = (self.batch_size, self.max_policy_tokens)
    total = scoring.Scores(*np.zeros((3, *shape), np.float32))
    for micro_batch in self.pack(episodes, shape, params, as_sampled=as_sampled):
      share = _score(self.decoder, with_entropy, params, micro_batch, self.sampling)
      total = jax.tree.map(np.add, total, jax.device_get(share))
    return jax.tree.map(lambda array: array[: len(episodes)], total)

  def predictor_states(self, params: Params, episodes: Sequence[Episode]) -> list[np.ndarray]:
    """This returns, for each episode, the hidden state before each policy token, [n, width]."""
    found = [np.zeros((0, self.decoder.architecture.width), np.float32)] * len(episodes)
    for batch in self.pack(episodes, (self.batch_size, self.max_policy_tokens), params):
      states = np.asarray(_predictor_states(self.decoder, params, batch))
      for row in np.flatnonzero(batch.slots[:, 0] >= 0).tolist():
        found[row] = states[batch.slots[row, : episodes[row].policy_tokens]]
    return found

  def pack(
    self,
    episodes: Sequence[Episode],
    shape: tuple[int, int],
    params: Params | None = None,
    *,
    as_sampled: bool = False,
    groups: np.ndarray | None = None,
  ) -> list[packing.MicroBatch]:
    """This packs episodes into micro-batches that have one row for each shard of the batch axis.

    With the episodes' `groups` [E], each group stays in one row if it can. A frozen tower in
    `params` gives the features of any images.
    """
    rows = shard_count(self.decoder.mesh, "batch")
    # For a small model, one more compilation costs more than the padding of a whole run.
    bucket = packing.SMALLEST_BUCKET * (2 if is_small(self.decoder) else 1)
    tiles = images.tiles_of(episodes) if self.decoder.architecture.tower else []
    packed = packing.pack(episodes, shape, rows, self.micro_batch_tokens, bucket, groups, tiles)
    if tiles:
      packed = [images.with_images(self.decoder, params or {}, tiles, each) for each in packed]
    if as_sampled and self.replays_routing:
      return [routing.with_routing(self.decoder.architecture, episodes, x) for x in packed]
    return packed


def _checked(
  key: str, estimate: AdvantageEstimate, experience: Experience, kept: np.ndarray, *, critic: bool
) -> AdvantageEstimate:
  """This returns the estimate of the part in `key`, which may train only `kept` tokens, [E, L]."""
  is_estimate, mask = isinstance(estimate, AdvantageEstimate), np.asarray(experience.mask)
  found = np.shape(estimate.advantages) if is_estimate else type(estimate).__name__
  if found != mask.shape:
    raise InputError(
      f"{key} must return an AdvantageEstimate with advantages shaped like the mask, {mask.shape}, "
      f"not {found}. From one value per episode, give values[:, None] * experience.mask."
    )
  if not np.isfinite(np.asarray(estimate.advantages)[mask]).all():
    raise InputError(
      f"{key} gave advantages that are not finite. Does it divide by a tied group's spread, or "
      "read the NaN log-probabilities of a replayed episode?"
    )
  if critic and estimate.value_targets is None:
    raise InputError(f"{key} gives no value targets. Set loss.value_coef=0.")
  trained = np.asarray(estimate.trained is None or estimate.trained, bool)
  return dataclasses.replace(estimate, trained=kept & trained)
