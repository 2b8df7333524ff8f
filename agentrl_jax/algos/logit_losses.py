"""This module holds the objectives that read all of a token's logits, and not only its probability.

All logits never exist at once. So `read` reduces each token's to a few numbers, a chunk at a time,
and the objective then turns whole episodes of those into a loss for each token.
"""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp


class LogitInputs(NamedTuple):
  """These arrays cover some whole episodes of a minibatch, and are 0 where the mask is false."""

  mask: jax.Array  # [E, L] bool, true on the policy's tokens.
  logprobs: jax.Array  # [E, L] float32
  readings: jax.Array  # [E, L, K] float32, what `read` made of each token's logits.
  values: jax.Array  # [E, L] float32, the value head's output before each token.
  rewards: jax.Array  # [E, L] float32; a turn's reward is on its last token.


class LogitObjective(abc.ABC):
  """A logit objective may also read the logits that a teacher gives the same tokens."""

  has_teacher: ClassVar[bool] = False
  trains_trunk: bool = True  # If not, only the value head learns.

  @abc.abstractmethod
  def read(self, logits: jax.Array, teacher: jax.Array) -> jax.Array:
    """This reduces logits [..., V] to [..., K]. Without a teacher, `teacher` repeats `logits`."""

  @abc.abstractmethod
  def __call__(self, inputs: LogitInputs) -> jax.Array:
    """This returns each token's loss, [E, L]."""


def _at_next_token(x: jax.Array) -> jax.Array:
  """This shifts [E, L] by one policy token, across any observation. It is 0 after the last."""
  return jnp.pad(x[:, 1:], ((0, 0), (0, 1)))


@dataclasses.dataclass(frozen=True)
class IqLearn(LogitObjective):
  """IQ-Learn is the likelihood loss with a penalty on its implied rewards (Wulfmeier et al. 2024).

  With v = logsumexp(logits) and r = v + log p - gamma v_next, the loss is -log p + weight r^2.
  """

  weight: float
  gamma: float

  def read(self, logits: jax.Array, teacher: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logits, -1, keepdims=True)

  def __call__(self, inputs: LogitInputs) -> jax.Array:
    values = inputs.readings[..., 0]
    rewards = values + inputs.logprobs - self.gamma * _at_next_token(values)
    return -inputs.logprobs + self.weight * rewards**2


@dataclasses.dataclass(frozen=True)
class SoftTargets(LogitObjective):
  """This distills a teacher exactly, with T^2 KL(teacher_T || policy_T) (Hinton et al. 2015)."""

  temperature: float
  has_teacher = True

  def read(self, logits: jax.Array, teacher: jax.Array) -> jax.Array:
    own, theirs = (jax.nn.log_softmax(x / self.temperature) for x in (logits, teacher))
    return (jnp.exp(theirs) * (theirs - own)).sum(-1, keepdims=True)

  def __call__(self, inputs: LogitInputs) -> jax.Array:
    return self.temperature**2 * inputs.readings[..., 0]


@dataclasses.dataclass(frozen=True)
class BCoder(LogitObjective):
  """B-Coder reads the logits as advantages, and learns them by Q-learning (Yu et al. 2024).

  Q(s, a) = alpha (logit_a - max logit) + V(s), where V = 1 - softplus(-value head) stays below 1.
  The loss is (r + gamma sg(Q(s', a')) - Q(s, a))^2, where a' is the teacher's likeliest token. A
  demonstration's adds advantage_weight |Q - V| - likelihood_weight log p.
  """

  alpha: float
  gamma: float
  advantage_weight: float = 0.0
  likelihood_weight: float = 0.0
  trains_trunk: bool = True
  has_teacher = True

  def read(self, logits: jax.Array, teacher: jax.Array) -> jax.Array:
    """This gives the log-probabilities of the policy's likeliest token and of the teacher's."""
    logprobs = jax.nn.log_softmax(logits)
    is_teachers = jnp.arange(logits.shape[-1]) == teacher.argmax(-1, keepdims=True)
    return jnp.stack([logprobs.max(-1), jnp.where(is_teachers, logprobs, 0).sum(-1)], -1)

  def __call__(self, inputs: LogitInputs) -> jax.Array:
    best, teachers = inputs.readings[..., 0], inputs.readings[..., 1]
    values = jnp.where(inputs.mask, 1 - jax.nn.softplus(-inputs.values), 0)
    advantages = self.alpha * (inputs.logprobs - best)
    later = jax.lax.stop_gradient(_at_next_token(self.alpha * (teachers - best) + values))
    errors = inputs.rewards + self.gamma * later - (advantages + values)
    # An advantage is never positive, so its size is its negative.
    return errors**2 - self.advantage_weight * advantages - self.likelihood_weight * inputs.logprobs
