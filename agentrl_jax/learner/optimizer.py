"""This module holds a model's train state and applies gradients to it, by default with AdamW."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import POLICY
from agentrl_jax.core.roles import is_trained
from agentrl_jax.distributed import preemption
from agentrl_jax.models import lora
from agentrl_jax.models.compiling import Jit
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.sharding import shard_like, sharding_for
from agentrl_jax.models.transformer import abstract_params

CustomOptimizer: TypeAlias = (
  optax.GradientTransformation | Callable[[float], optax.GradientTransformation]
)


@dataclasses.dataclass(frozen=True)
class Optimizer:
  """An optimizer holds every setting of an update but the learning rate, which varies by step.

  It is AdamW unless `custom` replaces that, and then `b1`, `b2` and `weight_decay` are unused.
  A function such as `optax.lion` is called with each update's learning rate, as a traced scalar. A
  finished transformation such as `optax.adam(1e-3)` has its own rate, and ignores the update's.
  Either way the result is added to the weights, as in `optax.apply_updates`.
  """

  b1: float = 0.9
  b2: float = 0.99
  weight_decay: float = 0.0  # Norms and biases do not decay.
  max_grad_norm: float = 1.0  # Gradients are clipped to this global norm. 0 turns that off.
  custom: CustomOptimizer | None = dataclasses.field(default=None, hash=False)

  def __post_init__(self) -> None:
    if self.custom is not None and not _is_optimizer(self.custom):
      raise InputError(
        "The optimizer must be an Optax transformation, such as optax.adam(1e-3), or a function "
        f"from the learning rate to one, such as optax.lion, not {self.custom!r:.200}."
      )

  def adamw(self, clip_scale: float = 1.0) -> optax.GradientTransformation:
    """This returns AdamW without its last stage, the scaling by minus the learning rate."""
    return optax.chain(
      optax.scale(clip_scale),
      optax.scale_by_adam(self.b1, self.b2),
      optax.add_decayed_weights(self.weight_decay, mask=_decays),
    )

  def transformation(self, learning_rate: float = 1.0) -> optax.GradientTransformation:
    """This returns the custom transformation at a learning rate, or else `adamw()`."""
    return self.custom(learning_rate) if callable(self.custom) else self.custom or self.adamw()


@dataclasses.dataclass(frozen=True)
class Muon:
  """This gives Muon for a learning rate, with updates of AdamW's usual size (Liu et al. 2025)."""

  b1: float
  b2: float
  weight_decay: float

  def __call__(self, learning_rate: float) -> optax.GradientTransformation:
    matrices = optax.contrib.muon(
      learning_rate,
      weight_decay=self.weight_decay,
      nesterov=False,
      consistent_rms=0.2,
      muon_weight_dimension_numbers=lambda params: jax.tree.map(_last_two_axes, params),
    )
    others = optax.adamw(
      learning_rate, self.b1, self.b2, weight_decay=self.weight_decay, mask=_decays
    )
    return optax.partition({True: matrices, False: others}, _are_matrices)


def _last_two_axes(weight: Any) -> Any:
  return optax.contrib.MuonDimensionNumbers(weight.ndim - 1, weight.ndim - 2)


def _are_matrices(params: Params) -> Params:
  """The layers' weights are stacked, so their matrices have three axes or more."""
  return jax.tree.map_with_path(lambda path, x: path[0].key == "layers" and x.ndim > 2, params)


def _is_optimizer(custom: Any) -> bool:
  if not callable(custom):
    return isinstance(custom, optax.GradientTransformation)
  try:
    # Optax's `scale_by_adam`, or `partial(adam, 1e-3)`, would silently take the rate for `b1`.
    in_optax = getattr(custom, "func", custom).__module__.partition(".")[0] == "optax"
    if in_optax and next(iter(inspect.signature(custom).parameters), "") != "learning_rate":
      return False
    return isinstance(custom(1.0), optax.GradientTransformation)
  except TypeError:
    return False


def _decays(params: Params) -> Params:
  spared = "norm", "bias", "log_rate"
  return jax.tree.map_with_path(lambda path, _: not path[-1].key.endswith(spared), params)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
  """A train state holds one model's weights and the state of its optimizer."""

  params: Params  # These are the weights that are trained.
  optimizer_state: Any
  skipped: jax.Array  # [] int32, the updates skipped so far because a gradient was not finite.
  frozen: Params = dataclasses.field(default_factory=dict)  # These are LoRA's base, or a tower.

  @property
  def full_params(self) -> Params:
    """This returns the trained and the frozen weights together, as the model takes them."""
    return lora.join(self.params, self.frozen)


# A run's train states by name: "policy", "prm" if a PRM is learned, and each player with a model
# of its own. Only the policy's holds the frozen weights, which the others share.
States = Mapping[str, TrainState]


def weights_of(states: States, reference: Params | None) -> dict[str, Params]:
  """This returns the full weights of each trained player, and of any reference, by name."""
  frozen = states[POLICY].frozen
  own = {name: lora.join(x.params, frozen) for name, x in states.items() if is_trained(name)}
  return own | ({"reference": reference} if reference else {})


def abstract_trained(decoder: Decoder) -> Params:
  """This returns the shapes and shardings of the trained weights, as `ShapeDtypeStruct`s."""
  return lora.split(decoder, abstract_params(decoder))[0]


def _new_state(optimizer: Optimizer, params: Params) -> TrainState:
  return TrainState(params, optimizer.transformation().init(params), jnp.zeros((), jnp.int32))


def abstract_state(decoder: Decoder, optimizer: Optimizer) -> TrainState:
  """This returns a train state's shapes and shardings, as `ShapeDtypeStruct`s, without `frozen`.

  An array that has a weight's name and shape, as Adam's moments do, is sharded like that weight.
  Any other, such as a count or a factored moment, is replicated.
  """
  params, replicated = abstract_trained(decoder), sharding_for(decoder.mesh, (), ())
  shardings = {(path, x.shape): x.sharding for path, x in jax.tree.leaves_with_path(params)}

  def placed(path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    keys = ((path[start:], x.shape) for start in range(len(path)))
    return x.update(sharding=next((shardings[k] for k in keys if k in shardings), replicated))

  shapes = jax.eval_shape(functools.partial(_new_state, optimizer), params)
  return jax.tree.map_with_path(placed, shapes)


def init_state(decoder: Decoder, optimizer: Optimizer, params: Params) -> TrainState:
  """This returns the train state before any update. It donates the trained ones of `params`."""
  trained, frozen = lora.split(decoder, params)
  return dataclasses.replace(_init_state(decoder, optimizer, trained), frozen=frozen)


@functools.partial(Jit, static_argnums=(0, 1), donate_argnums=(2, 3), keep_unused=True)
def _init_state(
  decoder: Decoder, optimizer: Optimizer, params: Params, spare: Any = None
) -> TrainState:
  """This builds a new train state. It reuses the memory of `spare`, an old optimizer state."""
  return shard_like(abstract_state(decoder, optimizer), _new_state(optimizer, params))


def reset_optimizer(decoder: Decoder, optimizer: Optimizer, state: TrainState) -> TrainState:
  """This initialises the optimizer's state again, from the current weights. It donates `state`."""
  preemption.before_donating()
  new = _init_state(decoder, optimizer, state.params, state.optimizer_state)
  return dataclasses.replace(new, skipped=state.skipped, frozen=state.frozen)


def apply_gradient(
  decoder: Decoder, optimizer: Optimizer, state: TrainState, gradient: Params, learning_rate: float
) -> tuple[TrainState, float]:
  """This returns the updated state, and the gradient's norm before clipping. It donates `state`.

  A gradient that is not finite changes nothing but the count of skipped updates.
  """
  norm = float(global_norm(gradient))
  if not math.isfinite(norm):
    return dataclasses.replace(state, skipped=state.skipped + 1), norm
  preemption.before_donating()
  clip = optimizer.max_grad_norm / norm if 0 < optimizer.max_grad_norm < norm else 1.0
  if optimizer.custom is not None:
    trained = dataclasses.replace(state, frozen={})  # The frozen weights must not be donated.
    new = custom_update(decoder, optimizer, trained, gradient, clip, learning_rate)
    return dataclasses.replace(new, frozen=state.frozen), norm
  # In one computation the weights would need the old moments, so XLA would copy those.
  moments = state.optimizer_state
  params = next_params(decoder, optimizer, state.params, moments, gradient, clip, learning_rate)
  moments = next_moments(decoder, optimizer, moments, params, gradient, clip)
  return dataclasses.replace(state, params=params, optimizer_state=moments), norm


global_norm = jax.jit(optax.tree.norm)


@functools.partial(Jit, static_argnums=(0, 1), donate_argnums=2)
def next_params(
  decoder: Decoder,
  optimizer: Optimizer,
  params: Params,
  state: Any,
  gradient: Params,
  clip: float,
  rate: float,
) -> Params:
  """This returns the weights after an AdamW update with the gradient scaled by `clip`."""
  updates, _ = optimizer.adamw(clip).update(gradient, state, params)
  updates = lora.sparing_base(decoder, updates)
  return shard_like(abstract_trained(decoder), optax.tree.add_scale(params, -rate, updates))


@functools.partial(Jit, static_argnums=(0, 1), donate_argnums=2)
def next_moments(
  decoder: Decoder, optimizer: Optimizer, state: Any, params: Params, gradient: Params, clip: float
) -> Any:
  """This returns AdamW's next state, which does not depend on the values of `params`."""
  _, state = optimizer.adamw(clip).update(gradient, state, params)
  return shard_like(abstract_state(decoder, optimizer).optimizer_state, state)


@functools.partial(Jit, static_argnums=(0, 1), donate_argnums=2)
def custom_update(
  decoder: Decoder, optimizer: Optimizer, old: TrainState, grad: Params, clip: float, rate: float
) -> TrainState:
  """This returns the train state after an update by a custom optimizer. It donates `old`."""
  transformation, state = optimizer.transformation(rate), old.optimizer_state
  if callable(optimizer.custom):
    state = _with_hyperparams_of(transformation.init(old.params), state)
  updates, state = transformation.update(optax.tree.scale(clip, grad), state, old.params)
  updates = lora.sparing_base(decoder, updates)
  new = TrainState(optax.apply_updates(old.params, updates), state, old.skipped)
  return shard_like(abstract_state(decoder, optimizer), new)


def _with_hyperparams_of(fresh: Any, state: Any) -> Any:
  """This copies the learning rate from `fresh` to `state`, where `inject_hyperparams` reads it."""

  def injects(node: Any) -> bool:
    return hasattr(node, "hyperparams")

  def merged(new: Any, old: Any) -> Any:
    return old._replace(hyperparams=new.hyperparams) if injects(old) else old

  return jax.tree.map(merged, fresh, state, is_leaf=injects)
