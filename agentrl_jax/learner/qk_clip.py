"""This module bounds attention logits by shrinking a head's weights after an update (QK-clip)."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.core.step import Step
from agentrl_jax.distributed import preemption
from agentrl_jax.learner.hooks import UpdatePlan
from agentrl_jax.learner.images import encoded
from agentrl_jax.learner.optimizer import TrainState, abstract_trained
from agentrl_jax.learner.packing import MicroBatch
from agentrl_jax.models import transformer
from agentrl_jax.models.attention.tree import TreeAttention
from agentrl_jax.models.compiling import Jit
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.sharding import constrain, shard_like


@dataclasses.dataclass(frozen=True)
class _Measuring:
  """This context attends as `attention` does, and its cache is each head's largest logit."""

  attention: TreeAttention
  positions: jax.Array  # [B, T]
  subtree_end: jax.Array  # [B, T]

  def attend(
    self, cache: None, q: jax.Array, k: jax.Array, v: jax.Array, window: Any, sink: Any = None
  ) -> tuple[jax.Array, jax.Array]:
    """`q` is [B, T, kv heads, group, D] and `k` is [B, T, kv heads, D]. The maxima are [heads]."""
    keys = jnp.arange(q.shape[1])
    is_padding = (self.positions == 0) & (self.subtree_end <= keys + 1)  # It is a root alone.

    def largest(query: jax.Array) -> jax.Array:
      seen = (keys <= query) & (query < self.subtree_end) & ~is_padding
      if window is not None:
        seen &= self.positions[:, query, None] - self.positions < window
      logits = jnp.einsum("bkgd,btkd->btkg", q[:, query], k, preferred_element_type=jnp.float32)
      return jnp.where(seen[:, :, None, None], logits, -jnp.inf).max((0, 1))

    maxima = jax.lax.map(largest, keys, batch_size=64).max(0).ravel()
    return self.attention.attend(cache, q, k, v, window, sink)[0], maxima


@functools.partial(Jit, static_argnums=0)
def largest_logits(decoder: Decoder, params: Params, batch: MicroBatch) -> jax.Array:
  """This returns each head's largest attention logit in a micro-batch, [layers, heads]."""
  rows = batch.tokens, batch.positions, batch.subtree_end
  tokens, positions, ends = (constrain(jnp.asarray(x), decoder.mesh, "batch") for x in rows)
  images = encoded(decoder, params, batch.images)
  x, rotations = transformer.embed(decoder, params, tokens, positions, images)
  context = _Measuring(TreeAttention(decoder, positions, ends), positions, ends)

  def layer(x: jax.Array, own: tuple[Params, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return transformer.apply_layer(decoder, *own, x, rotations, context, None)

  layers: Any = params["layers"], transformer.local_layers(decoder)
  return constrain(jax.lax.scan(layer, x, layers)[1], decoder.mesh)


@functools.partial(Jit, static_argnums=0, donate_argnums=1)
def scaled(decoder: Decoder, params: Params, factors: jax.Array) -> Params:
  """This multiplies each head's logits by its factor, [layers, heads]. It donates `params`.

  The query and the key share the factor, unless the key also serves other heads.
  """
  a, layers = decoder.architecture, dict(params["layers"])
  powers = {"query": 0.5, "key": 0.5} if a.heads == a.kv_heads else {"query": 1.0}
  for name, power in powers.items():
    by_row = jnp.repeat(factors**power, a.head_dim, axis=1)
    layers[name] *= by_row[:, :, None]
    if a.query_key_value_bias:
      layers[f"{name}_bias"] *= by_row
  return shard_like(abstract_trained(decoder), {**params, "layers": layers})


def clip_logits(limit: float, plan: UpdatePlan, params: Params, step: Step) -> UpdatePlan:
  """This hook has the update followed by QK-clip, with the logits of the step's own episodes."""

  def clip(state: TrainState) -> TrainState:
    learner, weights = plan.learner, state.full_params
    packed = learner.pack(
      plan.batch.episodes, (learner.batch_size, learner.max_policy_tokens), weights
    )
    if not packed:
      return state
    maxima = np.max([largest_logits(learner.decoder, weights, each) for each in packed], 0)
    step.metrics.update(
      {"qk_clip/max_logit": float(maxima.max()), "qk_clip/heads": int((maxima > limit).sum())}
    )
    if maxima.max() <= limit:
      return state
    preemption.before_donating()
    factors = limit / np.maximum(maxima, limit)
    return dataclasses.replace(state, params=scaled(learner.decoder, state.params, factors))

  return dataclasses.replace(plan, after=(*plan.after, clip))
