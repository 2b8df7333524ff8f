"""This module holds the update hook that adds T2MIR's losses on the last layer's router.

Both losses compare episodes that may be in different micro-batches, so they take two passes, as a
PRM's do. The first reads the router's inputs. The second backpropagates the losses' gradient.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.algos import router_losses
from agentrl_jax.core.step import Step
from agentrl_jax.learner import batches, scoring
from agentrl_jax.learner.gradients import Statistics, add_gradient, zero_gradient
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.learner.packing import MicroBatch
from agentrl_jax.learner.update import Batch, Learner
from agentrl_jax.models.compiling import Jit
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.sharding import constrain

_router_inputs = Jit(scoring.router_inputs, static_argnums=0)


class _Read(NamedTuple):
  """These are the arrays that the losses read, or the gradients for them."""

  inputs: Any  # [E, L, width] the router's input before each policy token.
  router: Any  # [experts, width]
  similarity: Any  # [task experts, task experts]

  @classmethod
  def of(cls, inputs: Any, params: Params) -> "_Read":
    """This takes the two weights from the model's."""
    return cls(inputs, *(params["layers"][name][-1] for name in ("router", "router_similarity")))


@dataclasses.dataclass(frozen=True)
class RouterLosses:
  """This hook adds a balancing loss on the first mixture, and a contrastive one on the second.

  They cover the positions that predict a policy token, since the last layer's experts change
  nothing elsewhere. The slow copy of the second mixture's router is kept in the step's memory.
  """

  balance: float
  contrast: float
  slow_rate: float

  def __call__(self, plan: UpdatePlan, params: Params, step: Step) -> UpdatePlan:
    learner, episodes, shape = plan.learner, plan.batch.episodes, plan.learner.minibatch_shape
    if not (packed := learner.pack(episodes, shape, params)):
      return plan
    inputs = sum(np.asarray(_router_inputs(learner.decoder, params, each)) for each in packed)
    slow = step.memory.get("_slow_router")
    slow = None if slow is None else np.array(slow, np.float32)
    arrays = batches.policy_mask(episodes, shape), partners(plan.batch.groups, shape[0]), slow
    gradient, slow, metrics = _losses(learner.decoder, self, params, inputs, *arrays)
    if np.isfinite(slow := np.asarray(slow)).all():
      step.memory["_slow_router"] = slow.tolist()
    step.metrics.update({f"router/{name}": float(value) for name, value in metrics.items()})
    second_pass = _SecondPass(**vars(learner), packed=packed, cotangents=gradient), plan.batch
    return dataclasses.replace(plan, auxiliary_losses=(*plan.auxiliary_losses, second_pass))


def partners(groups: Sequence[int], size: int) -> np.ndarray:
  """This returns the `partner` [size, size] of `router_losses.contrast`, from episodes' groups.

  An episode's partner is the next of its group. Its negatives are those of the other groups.
  """
  partner, numbers = np.full((size, size), -1), np.asarray(groups)
  partner[: len(groups), : len(groups)] = np.where(numbers[:, None] == numbers, -1, 0)
  for group in set(groups):
    if len(own := np.flatnonzero(numbers == group)) > 1:
      partner[own, np.roll(own, -1)] = 1
  return partner


@functools.partial(Jit, static_argnums=(0, 1))
def _losses(
  decoder: Decoder,
  hook: RouterLosses,
  params: Params,
  inputs: jax.Array,
  mask: jax.Array,
  partner: jax.Array,
  slow: jax.Array | None,
) -> tuple[_Read, jax.Array, Statistics]:
  """This returns the weighted losses' gradient, the slow copy after its move, and the metrics."""
  a, read = decoder.architecture, _Read.of(inputs, params)
  (first, second), active = a.mixtures, a.active_experts // 2
  target = read.router[second]
  moved = target if slow is None else slow + hook.slow_rate * (target - slow)

  def loss(read: _Read) -> tuple[jax.Array, Statistics]:
    logits = read.inputs @ read.router.T
    balance = router_losses.balance(logits[..., first], mask, active)
    pair = logits[..., second], inputs @ moved.T
    contrast, matched = router_losses.contrast(*pair, mask, read.similarity, partner)
    metrics = {"balance": balance, "contrast": contrast, "matched": matched}
    return hook.balance * balance + hook.contrast * contrast, metrics

  gradient, metrics = jax.grad(loss, has_aux=True)(read)
  return constrain((gradient, moved, metrics), decoder.mesh)


def _linearized(
  decoder: Decoder, params: Params, batch: MicroBatch, cotangents: _Read, share: float
) -> tuple[jax.Array, Statistics]:
  """This has the losses' gradient for a micro-batch's inputs, and a share of the weights' own."""
  params = jax.tree.map(jnp.copy, params)  # JAX 0.10 cannot add a slice's gradient in place.
  read = _Read.of(scoring.router_inputs(decoder, params, batch), params)
  of_inputs, *of_weights = map(jnp.vdot, read, cotangents)
  return of_inputs + share * sum(of_weights), {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SecondPass(Learner):
  """This learner backpropagates known cotangents, as one of an update's auxiliary losses."""

  packed: Sequence[MicroBatch]
  cotangents: _Read

  def gradient(
    self, params: Params, batch: Batch, chosen: np.ndarray, total: Params | None = None
  ) -> tuple[Params, dict[str, float]]:
    total = zero_gradient(self.decoder) if total is None else total
    for each in self.packed:
      inputs = each, self.cotangents, 1 / len(self.packed)
      total, _ = add_gradient(_linearized, self.decoder, total, params, *inputs)
      jax.block_until_ready(total)  # Waiting frees this micro-batch's activations.
    return total, {}
