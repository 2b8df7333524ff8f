"""This module computes a logit objective on a micro-batch, with one chunk of logits at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.algos.logit_losses import LogitInputs, LogitObjective
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.learner.packing import MicroBatch
from agentrl_jax.learner.scoring import Scores, predictor_states
from agentrl_jax.models import transformer
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.distribution import entropy, logits_of
from agentrl_jax.models.head import CHUNK
from agentrl_jax.models.quantization import Weight
from agentrl_jax.models.sharding import constrain


class Teacher(NamedTuple):
  """This is enough to compute a teacher's logits for each token of some episodes."""

  states: Sequence[np.ndarray]  # Each episode has the hidden states before its tokens, [n, width].
  table: Weight  # This is the teacher's output embedding, [V, width].


class PolicyTokens(NamedTuple):
  """This lists a micro-batch's policy tokens, N for each of its R rows.

  Episodes that share a target each list it, since their teachers may differ.
  """

  targets: np.ndarray  # [R, N] int32, each one's index among its row's targets.
  slots: np.ndarray  # [E, L] int32, where each policy token is in the flattened list, or -1.
  rewards: np.ndarray  # [E, L] float32
  teacher_states: np.ndarray | None  # [R, N, width] float32
  teacher_table: Weight | None


def list_length(tokens: int) -> int:
  """This returns N for a row of so many tokens. It is a power of two, so that few are compiled."""
  return max(1 << (tokens - 1).bit_length(), CHUNK)


def policy_tokens(batch: MicroBatch, rewards: np.ndarray, teacher: Teacher | None) -> PolicyTokens:
  """This lists the tokens. `rewards` is [E, L], and `teacher` has the same episodes."""
  count, width = batch.targets.shape
  here = batch.slots >= 0
  rows, targets = np.divmod(batch.slots[here], width)
  size = list_length(int(np.bincount(rows).max()))
  columns = np.zeros_like(rows)
  for row in range(count):
    columns[rows == row] = np.arange((rows == row).sum())
  listed, index = np.zeros((count, size), np.int32), np.full(here.shape, -1, np.int32)
  listed[rows, columns], index[here] = targets, rows * size + columns
  if not teacher:
    return PolicyTokens(listed, index, rewards, None, None)
  states = np.zeros((count, size, teacher.states[0].shape[-1]), np.float32)
  states[rows, columns] = np.concatenate(
    [teacher.states[n] for n in np.flatnonzero(here[:, 0]).tolist()]
  )
  return PolicyTokens(listed, index, rewards, states, teacher.table)


def token_losses(
  decoder: Decoder,
  objective: LogitObjective,
  params: Params,
  batch: MicroBatch,
  tokens: PolicyTokens,
  sampling: Sampling,
) -> tuple[Scores, jax.Array]:
  """This returns what `scoring.score` does, and each token's loss, [E, L]."""
  mesh, (rows, size) = decoder.mesh, tokens.targets.shape
  hidden = predictor_states(decoder, params, batch)
  hidden = hidden if objective.trains_trunk else jax.lax.stop_gradient(hidden)
  table = constrain(transformer.output_table(params), mesh, "vocab")
  table = table if objective.trains_trunk else jax.lax.stop_gradient(table)
  hidden, ids = (
    constrain(jax.vmap(lambda row, index: row[index])(x, tokens.targets), mesh, "batch")
    for x in (hidden, jnp.asarray(batch.targets))
  )

  @jax.checkpoint
  def read(chunk: tuple[jax.Array, jax.Array, jax.Array | None]) -> jax.Array:
    hidden, ids, states = chunk
    logits = teacher = logits_of(decoder, hidden, table, sampling.temperature)
    if states is not None and tokens.teacher_table is not None:
      teacher = logits_of(decoder, states, tokens.teacher_table, sampling.temperature)
    logprobs = jax.nn.log_softmax(logits)
    own = jnp.where(jnp.arange(len(table)) == ids[..., None], logprobs, 0).sum(-1)
    scores = jnp.stack([own, entropy(logprobs)], -1)
    return jnp.concatenate([scores, objective.read(logits, teacher)], -1)

  def chunks(x: jax.Array) -> jax.Array:
    x = constrain(jnp.asarray(x), mesh, "batch")
    return x.reshape(rows, -1, CHUNK, *x.shape[2:]).swapaxes(0, 1)

  found = jax.lax.map(read, jax.tree.map(chunks, (hidden, ids, tokens.teacher_states)))
  values = transformer.values(params, hidden).reshape(-1, 1)
  found = jnp.concatenate([values, found.swapaxes(0, 1).reshape(rows * size, -1)], -1)
  mask = jnp.asarray(tokens.slots >= 0)
  found = constrain(jnp.where(mask[..., None], found[tokens.slots], 0), mesh)
  scores = Scores(logprobs=found[..., 1], entropies=found[..., 2], values=found[..., 0])
  inputs = LogitInputs(mask, scores.logprobs, found[..., 3:], scores.values, mask * tokens.rewards)
  return scores, objective(inputs)
