"""This module holds losses that give a value for each token, [E, L] in and out.

`aggregation.py` has the weights that sum them. In the formulas A is the advantage, p is the token's
probability, r is the ratio of the policy to the old policy, and sg stops the gradient.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ObjectiveInputs:
  """These are the arrays from which a policy objective computes a loss for each token.

  They cover some whole episodes of a minibatch, and are 0 where the mask is false.
  """

  mask: jax.Array  # [E, L] bool, true on the policy's tokens.
  logprobs: jax.Array  # [E, L] float32, the only field that carries a gradient.
  old_logprobs: jax.Array  # [E, L] float32, under the weights before this step's first update.
  advantages: jax.Array  # [E, L] float32
  turn: Any = None  # [E, L] int32, each token's turn, if the objective has `reads_turns = True`.


Objective = Callable[[ObjectiveInputs], jax.Array]

_MAX_LOG_RATIO = 20.0  # It applies before exp, because clipping an infinity gives a NaN gradient.


def _bounded(log_ratio: jax.Array) -> jax.Array:
  return jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _ratio(inputs: ObjectiveInputs) -> jax.Array:
  return jnp.exp(_bounded(inputs.logprobs - inputs.old_logprobs))


def _episode_mean(inputs: ObjectiveInputs, x: jax.Array) -> jax.Array:
  """This averages over each episode's tokens, [E, L] -> [E, 1]."""
  return x.sum(-1, keepdims=True) / jnp.maximum(inputs.mask.sum(-1, keepdims=True), 1)


@dataclasses.dataclass(frozen=True)
class Surrogate:
  """This is the unclipped importance-weighted policy-gradient loss, -A r.

  Here and in each subclass, a token's gradient is proportional to A, and is -A where r is 1.
  """

  def __call__(self, inputs: ObjectiveInputs) -> jax.Array:
    return -inputs.advantages * _ratio(inputs)


@dataclasses.dataclass(frozen=True)
class ClippedSurrogate(Surrogate):
  """This is PPO's clipped loss (Schulman et al. 2017).

  It is max(-A r, -A clip(r, 1 - low, 1 + high)). With `dual` above 1, the loss is at most -A dual
  where A < 0 (Ye et al. 2020).
  """

  low: float = 0.2
  high: float = 0.2
  dual: float = 0.0

  def __call__(self, inputs: ObjectiveInputs) -> jax.Array:
    return -inputs.advantages * self._clipped(_ratio(inputs), inputs.advantages)

  def _clipped(self, ratio: jax.Array, advantages: jax.Array) -> jax.Array:
    ceiling = jnp.where(advantages >= 0, 1 + self.high, self.dual or jnp.inf)
    floor = jnp.where(advantages >= 0, 0, 1 - self.low)
    return jnp.where(ratio > ceiling, ceiling, jnp.where(ratio < floor, floor, ratio))


class Gspo(ClippedSurrogate):
  """GSPO clips one ratio for the whole episode (Zheng et al. 2025).

  That ratio is exp(the episode's mean log r). This is the paper's token-level form.
  """

  def __call__(self, inputs: ObjectiveInputs) -> jax.Array:
    fixed = jax.lax.stop_gradient(inputs.logprobs)
    log_ratio = jnp.minimum(self._mean(inputs, fixed - inputs.old_logprobs), 10)  # As in verl.
    ratio = jnp.exp(log_ratio + (inputs.logprobs - fixed))
    return -inputs.advantages * self._clipped(ratio, inputs.advantages)

  def _mean(self, inputs: ObjectiveInputs, x: jax.Array) -> jax.Array:
    return _episode_mean(inputs, x)


class TurnGspo(Gspo):
  """This clips one ratio for each turn, which is exp(the turn's mean log r) (Rank-GRPO)."""

  reads_turns = True

  def _mean(self, inputs: ObjectiveInputs, x: jax.Array) -> jax.Array:
    place = jnp.arange(len(x))[:, None], inputs.turn
    total, count = (jnp.zeros(x.shape).at[place].add(y * inputs.mask) for y in (x, 1.0))
    return (total / jnp.maximum(count, 1))[place]


class Cispo(ClippedSurrogate):
  """CISPO clips the importance weight, so that no token loses its gradient (MiniMax 2025).

  The loss is -sg(clip(r, 1 - low, 1 + high)) A log p.
  """

  def __call__(self, inputs: ObjectiveInputs) -> jax.Array:
    weights = jax.lax.stop_gradient(jnp.clip(_ratio(inputs), 1 - self.low, 1 + self.high))
    return -weights * inputs.advantages * inputs.logprobs


class Aepo(ClippedSurrogate):
  """AEPO's loss has the value of PPO's, but keeps more gradients (Dong et al. 2025).

  A token with A > 0 still has a gradient when r is above 1 + high.
  """

  def __call__(self, inputs: ObjectiveInputs) -> jax.Array:
    ratio, advantages = _ratio(inputs), inputs.advantages
    capped = (1 + self.high) * ratio / jax.lax.stop_gradient(ratio)
    above = (advantages > 0) & (ratio > 1 + self.high)
    return -advantages * jnp.where(above, capped, self._clipped(ratio, advantages))


@dataclasses.dataclass(frozen=True)
class MirrorDescent:
  """This loss penalizes the episode's squared log-ratio instead of clipping (Kimi k1.5, 2025).

  An episode's token losses add up to -A log p + tau (sum log r)^2 / 2.
  """

  tau: float

  def __call__(self, inputs: ObjectiveInputs) -> jax.Array:
    drift = (inputs.logprobs - inputs.old_logprobs).sum(-1, keepdims=True)
    return -inputs.advantages * inputs.logprobs + _episode_mean(inputs, self.tau * drift**2 / 2)


def negative_log_likelihood(inputs: ObjectiveInputs) -> jax.Array:
  """This is the supervised loss, -log p, which ignores the advantages."""
  return -inputs.logprobs


def clipped_value_loss(
  values: jax.Array, old_values: jax.Array, targets: jax.Array, clip: float
) -> jax.Array:
  """This is PPO's clipped loss for the critic's values V and their targets Y.

  It is max((V - Y)^2, (clip(V, V_old - c, V_old + c) - Y)^2) / 2, where c is `clip`.
  """
  clipped = jnp.clip(values, old_values - clip, old_values + clip)
  return jnp.maximum((values - targets) ** 2, (clipped - targets) ** 2) / 2


def _truncated(log_ratio: jax.Array, cap: float) -> jax.Array:
  return jnp.minimum(jnp.exp(_bounded(log_ratio)), cap)


def _masked(log_ratio: jax.Array, cap: float) -> jax.Array:
  ratio = jnp.exp(_bounded(log_ratio))
  return jnp.where(ratio > cap, 0, ratio)


# These weight the objective for tokens that were sampled off-policy. Each takes log old policy -
# log sampler, and a cap. The objective's own ratio stays centred on the old policy, as in the
# decoupled loss of Hilton et al. 2022. Above the cap, truncated importance sampling uses the cap as
# the weight, and AReaL's mask drops the token.
IMPORTANCE_WEIGHTS: Mapping[str, Callable[[jax.Array, float], jax.Array]] = {
  "none": lambda log_ratio, cap: jnp.ones_like(log_ratio),
  "truncate": _truncated,
  "mask": _masked,
}


def _k3(log_ratio: jax.Array) -> jax.Array:
  log_ratio = _bounded(log_ratio)
  return jnp.minimum(jnp.expm1(-log_ratio) + log_ratio, 10)  # verl has the same cap.


# These estimate KL(policy || reference), from log policy - log reference at a sampled token.
KL_ESTIMATORS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
  "k1": lambda log_ratio: log_ratio,
  "k2": lambda log_ratio: log_ratio**2 / 2,
  "k3": _k3,
}
