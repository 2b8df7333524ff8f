"""This module computes the loss of one micro-batch, and accumulates its gradient."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.algos import losses
from agentrl_jax.algos.batch_losses import BatchInputs, BatchLoss, loss_and_metrics
from agentrl_jax.algos.logit_losses import LogitObjective
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.learner.logits import PolicyTokens, token_losses
from agentrl_jax.learner.optimizer import abstract_trained
from agentrl_jax.learner.packing import MicroBatch
from agentrl_jax.learner.scoring import Scores, head_outputs, predictor_states, score
from agentrl_jax.models import fused_head, lora, transformer
from agentrl_jax.models.compiling import Jit
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.sharding import shard_like

Array = jax.Array | np.ndarray
Statistics = dict[str, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
  """This holds the terms and coefficients of the training loss.

  The loss is objective + kl_coef KL - entropy_coef entropy + value_coef value loss + batch loss.
  Coefficients are traced, so changing one compiles nothing. A term with None is left out.
  """

  objective: losses.Objective | LogitObjective = dataclasses.field(metadata={"static": True})
  kl_estimator: str = dataclasses.field(default="k3", metadata={"static": True})
  kl_coef: float | None = None
  entropy_coef: float | None = None
  value_coef: float | None = None
  value_clip: float = 0.5
  value_detach: bool = dataclasses.field(default=False, metadata={"static": True})
  importance: str = dataclasses.field(default="none", metadata={"static": True})
  importance_cap: float = 2.0
  batch: BatchLoss | None = dataclasses.field(default=None, metadata={"static": True})

  @property
  def reads_reference(self) -> bool:
    """This says whether some term needs the reference model's log-probabilities."""
    return self.kl_coef is not None or bool(
      self.batch and getattr(self.batch, "reads_reference", True)
    )

  def follows_advantages(self, targets: "LossInputs") -> bool:
    """This says whether each token's gradient is proportional to its advantage."""
    others = self.kl_coef, self.entropy_coef, self.value_coef, self.batch, targets.kl_weights
    return isinstance(self.objective, losses.Surrogate) and all(x is None for x in others)

  def cotangents(self, targets: "LossInputs", weights: Array) -> Array | None:
    """This returns the loss's gradient for the log-probabilities [E, L], if it is known already."""
    surrogate = dataclasses.replace(self, objective=losses.Surrogate())
    if self.importance != "none" or not surrogate.follows_advantages(targets):
      return None
    if self.objective is losses.negative_log_likelihood:
      return -weights
    if isinstance(self.objective, losses.Surrogate) and targets.old_logprobs is None:
      # Every ratio is exactly 1.
      return -weights * (0 if targets.advantages is None else targets.advantages)
    return None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LossInputs:
  """These are the arrays that are fixed before an update.

  Each is [E, L] float32, and is 0 past an episode's end.
  """

  advantages: Array | None = None  # Demonstrations have none of these.
  sampler_logprobs: Array | None = None  # These are NaN in a replayed or guided episode.
  old_logprobs: Array | None = None  # A single update needs none, as its policy is the old one.
  reference_logprobs: Array | None = None
  old_values: Array | None = None
  value_targets: Array | None = None
  kl_weights: Array | None = None
  turn: Array | None = None  # It is int32, and is set only for an objective that `reads_turns`.


def micro_batch_loss(
  decoder: Decoder,
  params: Params,
  loss: Loss,
  sampling: Sampling,
  batch: MicroBatch,
  targets: LossInputs,
  weights: jax.Array,
  others: BatchInputs | None = None,
  tokens: PolicyTokens | None = None,
) -> tuple[jax.Array, Statistics]:
  """This returns the micro-batch's share of the loss and of the statistics. `weights` is [E, L].

  A batch loss reads the other micro-batches' log-probabilities from `others`. They are constants
  here, so the gradients of all micro-batches add up to that of the whole. Its value does not add
  up, and so the statistics have this micro-batch's "logprobs" [E, L] instead. A logit objective
  needs `tokens`.
  """
  cotangents = loss.cotangents(targets, weights)
  with_entropy, detach = loss.entropy_coef is not None, loss.value_detach
  if tokens and isinstance(objective := loss.objective, LogitObjective):
    scores, by_token = token_losses(decoder, objective, params, batch, tokens, sampling)
    loss = dataclasses.replace(loss, objective=lambda _: by_token)
  else:
    scores = score(decoder, with_entropy, params, batch, sampling, cotangents, detach_values=detach)
  here = jnp.asarray(batch.slots >= 0)
  total, statistics = _loss_of_scores(loss, scores, here, targets, weights)
  if loss.batch and others is not None:
    logprobs = others.mask * jnp.where(here, scores.logprobs, others.logprobs)
    total += loss_and_metrics(loss.batch, dataclasses.replace(others, logprobs=logprobs))[0]
    statistics["logprobs"] = scores.logprobs
  return total, statistics


@functools.partial(jax.jit, static_argnums=0)
def batch_statistics(loss: BatchLoss, inputs: BatchInputs) -> Statistics:
  """This returns the value and the metrics of a batch loss."""
  value, metrics = loss_and_metrics(loss, inputs)
  return {f"batch/{name}": x for name, x in metrics.items()} | {"loss/batch": value}


def _loss_of_scores(
  loss: Loss, scores: Scores, mask: jax.Array, targets: LossInputs, weights: jax.Array
) -> tuple[jax.Array, Statistics]:
  def masked(array: Array | None) -> jax.Array:
    return jnp.where(mask, 0.0 if array is None else array, 0)

  def weighted(token_loss: jax.Array) -> jax.Array:
    return masked(weights * token_loss).sum()

  advantages, current = masked(targets.advantages), jax.lax.stop_gradient(scores.logprobs)
  old = current if targets.old_logprobs is None else masked(targets.old_logprobs)

  sampler_gap = jnp.nan_to_num(old - masked(targets.sampler_logprobs))
  importance = losses.IMPORTANCE_WEIGHTS[loss.importance](sampler_gap, loss.importance_cap)

  def policy_loss(logprobs: jax.Array) -> jax.Array:
    assert not isinstance(loss.objective, LogitObjective)
    inputs = losses.ObjectiveInputs(mask, logprobs, old, advantages, targets.turn)
    return weighted(importance * loss.objective(inputs))

  total = policy_loss(scores.logprobs)
  statistics = {"loss/policy": total}
  if targets.kl_weights is not None:
    # jnp.abs has the derivative 1 at 0, which would move a policy that equals the old one.
    moved = scores.logprobs - old
    total += weighted(masked(targets.kl_weights) * jnp.sign(moved) * moved)
  if loss.kl_coef is not None:
    log_ratio = scores.logprobs - masked(targets.reference_logprobs)
    statistics["kl"] = weighted(losses.KL_ESTIMATORS[loss.kl_estimator](log_ratio))
    total += loss.kl_coef * statistics["kl"]
  if loss.entropy_coef is not None:
    total -= loss.entropy_coef * weighted(scores.entropies)
  if loss.value_coef is not None:
    old_values, returns = masked(targets.old_values), masked(targets.value_targets)
    value_loss = losses.clipped_value_loss(scores.values, old_values, returns, loss.value_clip)
    statistics["loss/value"] = weighted(value_loss)
    total += loss.value_coef * statistics["loss/value"]

  if targets.sampler_logprobs is not None:
    counted = weights != 0
    tokens = jnp.maximum(counted.sum(), 1)
    # Whatever the objective, a token is clipped if it has an advantage and yet no gradient.
    clipped = (jax.grad(policy_loss)(current) == 0) & (advantages != 0) & counted
    statistics["clip_fraction"] = clipped.sum() / tokens
    statistics["logprob_gap"] = masked(counted * jnp.abs(sampler_gap)).sum() / tokens
  return total, {"loss": total, **statistics}


@functools.partial(Jit, static_argnums=0)
def statistics_of(
  decoder: Decoder, loss: Loss, logprobs: Array, mask: Array, targets: LossInputs, weights: Array
) -> Statistics:
  """This returns the statistics of a loss that needs only log-probabilities. Arrays are [E, L]."""
  scores = Scores(jnp.asarray(logprobs), *jnp.full((2, *logprobs.shape), jnp.nan))
  return _loss_of_scores(loss, scores, jnp.asarray(mask), targets, jnp.asarray(weights))[1]


def head_loss(
  decoder: Decoder, params: Params, batch: MicroBatch, cotangents: jax.Array
) -> tuple[jax.Array, Statistics]:
  """This returns a loss whose gradient with respect to `head_outputs` is `cotangents` [E, L, 2]."""
  return (cotangents * head_outputs(decoder, params, batch)).sum(), {}


@functools.partial(Jit, static_argnums=0)
def zero_gradient(decoder: Decoder) -> Params:
  """This returns zeros with the shapes and sharding of the trained weights."""
  like = abstract_trained(decoder)
  return shard_like(like, jax.tree.map(jnp.zeros_like, like))


@functools.partial(Jit, static_argnums=(0, 1), donate_argnums=2)
def add_gradient(
  loss: Callable[..., Any], decoder: Decoder, total: Params, params: Params, *inputs: Any
) -> tuple[Params, Statistics]:
  """This returns `total` plus the gradient of `loss(decoder, params, *inputs)`, and the statistics.

  It donates `total` and adds to it in place, so that no second copy of the gradient ever exists.
  """
  trained, frozen = lora.split(decoder, params)

  def loss_of(trained: Params) -> tuple[jax.Array, Statistics]:
    return loss(decoder, lora.join(trained, frozen), *inputs)

  pull_back: Any
  _, pull_back, statistics = jax.vjp(loss_of, trained, has_aux=True)
  sums = jax.tree.map(jax.new_ref, total)
  pull_back.with_refs(sums)(jnp.ones(()))
  return shard_like(abstract_trained(decoder), jax.tree.map(jax.freeze, sums)), statistics


@functools.partial(Jit, static_argnums=0, donate_argnums=1)
def add_logprob_gradient(
  decoder: Decoder,
  total: Params,
  params: Params,
  batch: MicroBatch,
  cotangents: jax.Array,
  temperature: float,
) -> tuple[Params, jax.Array]:
  """This is `add_gradient` for one row on a CPU, when the targets' `cotangents` [P] are known.

  It returns the sum and the targets' log-probabilities [P]. It sees neither the loss nor the number
  of episodes, so the cold start and RL share one compiled program.
  """
  trained, frozen = lora.split(decoder, params)

  def hidden_of(trained: Params) -> jax.Array:
    hidden = predictor_states(decoder, lora.join(trained, frozen), batch)[0]
    return hidden / jnp.where(temperature > 0, temperature, 1)

  pull_back: Any
  hidden, pull_back = jax.vjp(hidden_of, trained)
  name, count = transformer.output_name(params), jnp.asarray(batch.target_count)
  inputs = hidden, params[name], jnp.asarray(batch.targets[0]), cotangents, count, total.get(name)
  logprobs, d_hidden, d_table = fused_head.backpropagate(decoder, *inputs)
  sums = jax.tree.map(jax.new_ref, total if d_table is None else total | {name: d_table})
  pull_back.with_refs(sums)(d_hidden)
  return shard_like(abstract_trained(decoder), jax.tree.map(jax.freeze, sums)), logprobs
