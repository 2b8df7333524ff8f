"""AdamW with gradient clipping, which skips an update whose gradient is not finite."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.sharding import shard_like, sharding_for
from agentrl_jax.models.transformer import abstract_params


@dataclasses.dataclass(frozen=True)
class Optimizer:
  """All but the learning rate, which comes with each update."""

  b1: float = 0.9
  b2: float = 0.99
  weight_decay: float = 0.0
  max_grad_norm: float = 1.0  # 0 is off.

  def transformation(self, clip_scale: float = 1.0) -> optax.GradientTransformation:
    return optax.chain(
      optax.scale(clip_scale),
      optax.scale_by_adam(self.b1, self.b2),
      optax.add_decayed_weights(self.weight_decay, mask=_decays),
    )


def _decays(params: Params) -> Params:
  return jax.tree.map_with_path(lambda path, _: not path[-1].key.endswith(("norm", "bias")), params)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
  params: Params  # Those that are trained.
  optimizer_state: Any  # Sharded like the parameters.
  skipped: jax.Array  # [] int32, updates skipped so far.
  frozen: Params = dataclasses.field(default_factory=dict)  # The others, under LoRA.
  prm: "TrainState | None" = None  # Trained beside the policy. It shares `frozen`, and holds none.

  @property
  def policy(self) -> Params:
    return lora.join(self.params, self.frozen)


def abstract_trained(decoder: Decoder) -> Params:
  return lora.split(decoder, abstract_params(decoder))[0]


def _new_state(optimizer: Optimizer, params: Params) -> TrainState:
  return TrainState(params, optimizer.transformation().init(params), jnp.zeros((), jnp.int32))


def abstract_state(decoder: Decoder, optimizer: Optimizer) -> TrainState:
  """Each array's shape and sharding, as `jax.ShapeDtypeStruct`. `frozen` is left empty."""
  params, replicated = abstract_trained(decoder), sharding_for(decoder.mesh, (), ())
  return jax.tree.map(
    lambda x: params if isinstance(x, dict) else x.update(sharding=replicated),
    jax.eval_shape(functools.partial(_new_state, optimizer), params),
    is_leaf=lambda x: isinstance(x, dict) and bool(x),  # The parameters, and Adam's moments.
  )


def init_state(decoder: Decoder, optimizer: Optimizer, params: Params) -> TrainState:
  """Consumes the trained ones of `params`."""
  trained, frozen = lora.split(decoder, params)
  return dataclasses.replace(_init_state(decoder, optimizer, trained), frozen=frozen)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _init_state(decoder: Decoder, optimizer: Optimizer, params: Params) -> TrainState:
  return shard_like(abstract_state(decoder, optimizer), _new_state(optimizer, params))


def with_new_moments(decoder: Decoder, optimizer: Optimizer, state: TrainState) -> TrainState:
  """Consumes `state`, and forgets what Adam has seen."""
  zeros = _zeroed(decoder, optimizer, state.optimizer_state)
  return dataclasses.replace(state, optimizer_state=zeros)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2, keep_unused=True)
def _zeroed(decoder: Decoder, optimizer: Optimizer, moments: Any) -> Any:
  like = abstract_state(decoder, optimizer).optimizer_state
  return shard_like(like, optax.tree.zeros_like(moments))


def apply_gradient(
  decoder: Decoder, optimizer: Optimizer, state: TrainState, gradient: Params, learning_rate: float
) -> tuple[TrainState, float]:
  """Consumes `state`. Returns the next one, and the gradient's norm before clipping."""
  norm = float(global_norm(gradient))
  if not math.isfinite(norm):
    return dataclasses.replace(state, skipped=state.skipped + 1), norm
  clip = optimizer.max_grad_norm / norm if 0 < optimizer.max_grad_norm < norm else 1.0
  # In one computation the weights would need the old moments, so XLA would copy those.
  params, moments = state.params, state.optimizer_state
  params = next_params(decoder, optimizer, params, moments, gradient, clip, learning_rate)
  moments = next_moments(decoder, optimizer, moments, params, gradient, clip)
  return dataclasses.replace(state, params=params, optimizer_state=moments), norm


global_norm = jax.jit(optax.tree.norm)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def next_params(
  decoder: Decoder,
  optimizer: Optimizer,
  params: Params,
  state: Any,
  gradient: Params,
  clip: float,
  rate: float,
) -> Params:
  updates, _ = optimizer.transformation(clip).update(gradient, state, params)
  return shard_like(abstract_trained(decoder), optax.tree.add_scale(params, -rate, updates))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def next_moments(
  decoder: Decoder, optimizer: Optimizer, state: Any, params: Params, gradient: Params, clip: float
) -> Any:
  _, state = optimizer.transformation(clip).update(gradient, state, params)
  return shard_like(abstract_state(decoder, optimizer).optimizer_state, state)
