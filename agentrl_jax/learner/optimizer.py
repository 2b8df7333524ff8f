"""AdamW with gradient clipping, which skips an update whose gradient is not finite."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from agentrl_jax.models.sharding import shard_like, sharding_for
from agentrl_jax.models.transformer import Decoder, Params, abstract_params


@dataclasses.dataclass(frozen=True)
class Optimizer:
  """All but the learning rate, which comes with each update."""

  b1: float = 0.9
  b2: float = 0.99
  weight_decay: float = 0.0
  max_grad_norm: float = 1.0  # 0 is off.

  def transformation(self) -> optax.GradientTransformation:
    return optax.chain(
      optax.clip_by_global_norm(self.max_grad_norm or float("inf")),
      optax.scale_by_adam(self.b1, self.b2),
      optax.add_decayed_weights(self.weight_decay, mask=_decays),
    )


def _decays(params: Params) -> Params:
  return jax.tree.map_with_path(lambda path, _: not path[-1].key.endswith(("norm", "bias")), params)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
  params: Params
  optimizer_state: Any  # Sharded like the parameters.
  skipped: jax.Array  # [] int32, updates skipped so far.


def _new_state(optimizer: Optimizer, params: Params) -> TrainState:
  return TrainState(params, optimizer.transformation().init(params), jnp.zeros((), jnp.int32))


def abstract_state(decoder: Decoder, optimizer: Optimizer) -> TrainState:
  """Each array's shape and sharding, as `jax.ShapeDtypeStruct`."""
  params, replicated = abstract_params(decoder), sharding_for(decoder.mesh, (), ())
  return jax.tree.map(
    lambda x: params if isinstance(x, dict) else x.update(sharding=replicated),
    jax.eval_shape(functools.partial(_new_state, optimizer), params),
    is_leaf=lambda x: isinstance(x, dict),  # The parameters, and Adam's moments.
  )


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def init_state(decoder: Decoder, optimizer: Optimizer, params: Params) -> TrainState:
  return shard_like(abstract_state(decoder, optimizer), _new_state(optimizer, params))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def apply_gradient(
  decoder: Decoder, optimizer: Optimizer, state: TrainState, gradient: Params, learning_rate: float
) -> tuple[TrainState, jax.Array]:
  """The next state, and the gradient's norm before clipping."""
  norm = optax.tree.norm(gradient)
  updates, optimizer_state = optimizer.transformation().update(
    gradient, state.optimizer_state, state.params
  )
  params = jax.tree.map(lambda p, u: p - learning_rate * u, state.params, updates)
  updated = TrainState(params, optimizer_state, state.skipped)
  skipped = dataclasses.replace(state, skipped=state.skipped + 1)
  state = optax.tree.where(jnp.isfinite(norm), updated, skipped)
  return shard_like(abstract_state(decoder, optimizer), state), norm
