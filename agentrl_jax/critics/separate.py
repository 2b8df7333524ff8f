"""This update hook trains PPO's critic as a model of its own (Ouyang et al. 2022)."""

import dataclasses

import jax
import numpy as np

from agentrl_jax.algos.losses import clipped_value_loss
from agentrl_jax.core.copies import CRITIC
from agentrl_jax.core.step import Step
from agentrl_jax.learner import batches
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.models.decoder import Params


def train_critic(learning_rate: float, plan: UpdatePlan, params: Params, step: Step) -> UpdatePlan:
  """This moves the value loss from the policy to the critic, with the same epochs and weights."""
  learner, batch, critic = plan.learner, plan.batch, step.models[CRITIC]
  rng, history = np.random.default_rng(step.rng(CRITIC).getrandbits(64)), []
  for _ in range(learner.epochs):
    for chosen in np.array_split(rng.permutation(batch.trained_indices()), learner.minibatches):
      if not (episodes := [batch.episodes[index] for index in chosen]):
        continue
      head, trained = critic.head(episodes), np.asarray(batch.trained)[chosen]
      weights = learner.aggregation(trained, batches.turn_indices(episodes, trained.shape))
      known = (
        np.asarray(x)[chosen] for x in (batch.targets.old_values, batch.targets.value_targets)
      )
      # A minibatch's size varies, and padding it spares a compilation for each.
      padding = (0, learner.batch_size - len(chosen)), (0, 0)
      inputs = (np.pad(x, padding).astype(np.float32) for x in (head[..., 0], *known, weights))
      loss, slopes = jax.device_get(_loss_and_cotangents(*inputs, learner.loss.value_clip))
      cotangents = np.stack([slopes[: len(chosen)], np.zeros(trained.shape)], -1)
      cotangents *= learner.loss.value_coef
      history.append((loss, critic.update(episodes, cotangents, learning_rate)))
  if history:
    step.metrics["loss/value"], step.metrics["critic/grad_norm"] = np.mean(history, 0).tolist()
  batch = dataclasses.replace(
    batch, targets=dataclasses.replace(batch.targets, old_values=None, value_targets=None)
  )
  return dataclasses.replace(plan.with_loss(value_coef=None), batch=batch)


@jax.jit
@jax.value_and_grad
def _loss_and_cotangents(
  values: jax.Array, old: jax.Array, targets: jax.Array, weights: jax.Array, clip: float
) -> jax.Array:
  return (weights * clipped_value_loss(values, old, targets, clip)).sum()
