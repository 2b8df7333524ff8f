"""The loss of one micro-batch, and its gradient."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.algos import losses
from agentrl_jax.learner.packing import MicroBatch
from agentrl_jax.learner.scoring import score
from agentrl_jax.models.distribution import Sampling
from agentrl_jax.models.sharding import shard_like
from agentrl_jax.models.transformer import Decoder, Params, abstract_params

Array = jax.Array | np.ndarray
Statistics = dict[str, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
  """objective + kl_coef KL - entropy_coef entropy + value_coef value loss.

  Coefficients are traced, so changing one compiles nothing. None leaves a term out.
  """

  objective: losses.Objective = dataclasses.field(metadata={"static": True})
  kl_estimator: str = dataclasses.field(default="k3", metadata={"static": True})
  kl_coef: float | None = None
  entropy_coef: float | None = None
  value_coef: float | None = None
  value_clip: float = 0.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Targets:
  """What is fixed before an update: [E, L] float32 each, and 0 past an episode's end."""

  advantages: Array | None = None  # Demonstrations have none of these.
  sampler_logprobs: Array | None = None
  old_logprobs: Array | None = None  # None while the weights are still those that sampled.
  reference_logprobs: Array | None = None
  old_values: Array | None = None
  value_targets: Array | None = None


def _micro_batch_loss(
  params: Params,
  decoder: Decoder,
  loss: Loss,
  sampling: Sampling,
  batch: MicroBatch,
  targets: Targets,
  weights: jax.Array,
) -> tuple[jax.Array, Statistics]:
  """This micro-batch's share of the loss and of the statistics. `weights` is [E, L]."""
  mask = jnp.asarray(batch.slots >= 0)

  def here(array: Array | None) -> jax.Array:
    return jnp.where(mask, 0.0 if array is None else array, 0)

  def weighted(token_loss: jax.Array) -> jax.Array:
    return here(weights * token_loss).sum()

  scores = score(decoder, loss.entropy_coef is not None, params, batch, sampling)
  current, advantages = jax.lax.stop_gradient(scores.logprobs), here(targets.advantages)
  old = current if targets.old_logprobs is None else here(targets.old_logprobs)

  def policy_loss(logprobs: jax.Array) -> jax.Array:
    return weighted(loss.objective(losses.Tokens(mask, logprobs, old, advantages)))

  total = policy_loss(scores.logprobs)
  statistics = {"loss/policy": total}
  if loss.kl_coef is not None:
    log_ratio = scores.logprobs - here(targets.reference_logprobs)
    statistics["kl"] = weighted(losses.KL_ESTIMATORS[loss.kl_estimator](log_ratio))
    total += loss.kl_coef * statistics["kl"]
  if loss.entropy_coef is not None:
    total -= loss.entropy_coef * weighted(scores.entropies)
  if loss.value_coef is not None:
    statistics["loss/value"] = weighted(
      losses.clipped_value_loss(
        scores.values, here(targets.old_values), here(targets.value_targets), loss.value_clip
      )
    )
    total += loss.value_coef * statistics["loss/value"]

  if targets.sampler_logprobs is not None:
    tokens = (weights != 0).sum()
    # Whatever the objective, a token is clipped if it has an advantage and yet no gradient.
    clipped = (jax.grad(policy_loss)(current) == 0) & (advantages != 0)
    statistics["clip_fraction"] = clipped.sum() / tokens
    statistics["logprob_gap"] = here(jnp.abs(old - targets.sampler_logprobs)).sum() / tokens
  return total, {"loss": total, **statistics}


@functools.partial(jax.jit, static_argnums=0)
def micro_batch_gradient(
  decoder: Decoder,
  params: Params,
  loss: Loss,
  sampling: Sampling,
  batch: MicroBatch,
  targets: Targets,
  weights: jax.Array,
) -> tuple[Params, Statistics]:
  gradient, statistics = jax.grad(_micro_batch_loss, has_aux=True)(
    params, decoder, loss, sampling, batch, targets, weights
  )
  return shard_like(abstract_params(decoder), gradient), statistics


@functools.partial(jax.jit, donate_argnums=0)
def add(
  total: tuple[Params, Statistics], share: tuple[Params, Statistics]
) -> tuple[Params, Statistics]:
  return jax.tree.map(jnp.add, total, share)
