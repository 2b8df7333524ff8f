"""This module holds the losses of learned PRMs, which are functions of a whole batch's outputs."""

import dataclasses

import jax
import jax.numpy as jnp
import optax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PrmTargets:
  """These are the outcomes and labels that a learned PRM's loss compares its outputs with.

  There are E episodes of up to L policy tokens. A label is the chance of success, and is known
  before each turn's first token and after its last. Without Monte Carlo labels it is the outcome.
  """

  returns: jax.Array  # [E] float32, each episode's return without shaping.
  group: jax.Array  # [E] int32, equal for the episodes of one group.
  last: jax.Array  # [E, L] bool, true on each turn's last token.
  labels: jax.Array  # [E, L, 2] float32, the labels before and after each token, or NaN.


def _mean(values: jax.Array, counted: jax.Array) -> jax.Array:
  return jnp.where(counted, values, 0).sum() / jnp.maximum(counted.sum(), 1)


def _pairs(targets: PrmTargets) -> jax.Array:
  returns, group = targets.returns, targets.group
  return (group[:, None] == group) & (returns[:, None] > returns)


def _preference(scores: jax.Array, targets: PrmTargets) -> jax.Array:
  return _mean(-jax.nn.log_sigmoid(scores[:, None] - scores), _pairs(targets))


def trajectory_preference(rewards: jax.Array, targets: PrmTargets) -> jax.Array:
  """This loss teaches token rewards [E, L] to rank a group's episodes by return (OPRL).

  It is the mean of -log sigmoid(S_i - S_j) over a group's pairs with R_i > R_j, where S is the sum
  of an episode's token rewards.
  """
  return _preference(rewards.sum(-1), targets)


def outcome_cross_entropy(rewards: jax.Array, targets: PrmTargets) -> jax.Array:
  """This loss teaches the sum of an episode's token rewards [E, L] to predict its outcome (PRIME).

  It is the cross-entropy between the sigmoid of that sum and the return, clipped to [0, 1].
  """
  outcomes = jnp.clip(targets.returns, 0, 1)
  return optax.sigmoid_binary_cross_entropy(rewards.sum(-1), outcomes).mean()


def _turn_totals(head: jax.Array, targets: PrmTargets) -> jax.Array:
  return jnp.where(targets.last, head[..., 1], 0).sum(-1)


def squared_total(head: jax.Array, targets: PrmTargets) -> jax.Array:
  """This loss teaches the turns' contributions to add up to the return (SPA-RL).

  It is (sum_t c_t - R)^2, where c_t is the output of the head [E, L, 2] after turn t.
  """
  return ((_turn_totals(head, targets) - targets.returns) ** 2).mean()


def centred_total(outputs: jax.Array, targets: PrmTargets) -> jax.Array:
  """This loss teaches the turns' shares c to explain how a return differs from the batch's mean.

  It is (sum_t (c_t - mean c_t) - (R - mean R))^2 over all turns but the last, so neither the rate
  of success nor an episode's length needs to be learned. A second term holds each mean c_t near 0.
  `outputs` [E, L, 2] are by turn, and the first of each pair is the share.
  """
  shares = outputs[..., 0]
  counted = jnp.arange(shares.shape[1]) < targets.last.sum(-1, keepdims=True) - 1
  means = jnp.where(counted, shares, 0).sum(0) / jnp.maximum(counted.sum(0), 1)
  totals = jnp.where(counted, shares - means, 0).sum(-1)
  errors = totals - (targets.returns - targets.returns.mean())
  return (errors**2 + (counted * means**2).sum(-1)).mean()


def step_cross_entropy(head: jax.Array, targets: PrmTargets) -> jax.Array:
  """This is the cross-entropy of sigmoid(head) [E, L, 2] with each label (Math-Shepherd, PAV)."""
  losses = optax.sigmoid_binary_cross_entropy(head, jnp.nan_to_num(targets.labels))
  return _mean(losses, ~jnp.isnan(targets.labels))


def score_preference(outputs: jax.Array, targets: PrmTargets) -> jax.Array:
  """This is the Bradley-Terry loss of a reward model, whose scores f are in outputs[:, 0].

  It is the mean of -log sigmoid(f_i - f_j) over a group's pairs with R_i > R_j.
  """
  return _preference(outputs[:, 0], targets)


def score_gap(outputs: jax.Array, targets: PrmTargets) -> jax.Array:
  """This loss raises a demonstration's score above its task's samples' (DR-IRL).

  It is the mean over pairs of f_sample - f_demonstration, with f in outputs[:, 0]. That has no
  minimum, so it adds 0.1 times the mean of f^2.
  """
  scores = outputs[:, 0]
  return _mean(scores - scores[:, None], _pairs(targets)) + 0.1 * (scores**2).mean()


def trace_and_preference(outputs: jax.Array, targets: PrmTargets) -> jax.Array:
  """This is the traces' cross-entropy for each token, plus half the Bradley-Terry loss (Themis).

  `outputs` [E, L, 2] has the scores in [:, 0, 0], and the log-probabilities in [..., 1].
  """
  in_trace = jax.lax.cummax(targets.last.astype(jnp.int32), axis=1, reverse=True) > 0
  return -_mean(outputs[..., 1], in_trace) + 0.5 * _preference(outputs[:, 0, 0], targets)


def verdict_preference(head: jax.Array, targets: PrmTargets) -> jax.Array:
  """This loss teaches a verifier to score a right answer above a wrong one (Cooper).

  It is -log sigmoid(f+ - f-), where f is the output of the head [E, L, 2] after an episode's only
  turn.
  """
  return _preference(_turn_totals(head, targets), targets)
