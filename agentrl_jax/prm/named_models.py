"""This module gives a step's parts the run's models by name, to score, sample and train."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from agentrl_jax.core.copies import ModelCopy
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import POLICY, Episode, Segment, Turn
from agentrl_jax.core.seeding import Address
from agentrl_jax.core.step import MissingModelError, Step
from agentrl_jax.distributed import preemption
from agentrl_jax.learner.optimizer import (
  States,
  TrainState,
  abstract_state,
  abstract_trained,
  apply_gradient,
  init_state,
)
from agentrl_jax.learner.update import Learner
from agentrl_jax.models import lora
from agentrl_jax.models.compiling import Jit
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.sharding import shard_like
from agentrl_jax.prm.scorer import ModelScorer

# This samples one action after each context, with some weights and seeds at an address.
ActionSampler = Callable[[Params, Sequence[Segment], Address], list[Turn]]


@dataclasses.dataclass(frozen=True)
class Copies:
  """This holds a run's model copies without their weights, and what it takes to run them."""

  declared: Sequence[ModelCopy]
  learner: Learner  # This is the policy's. The copies have the same decoder and optimizer.
  scorer: ModelScorer
  sample: ActionSampler

  def abstract_states(self) -> States:
    """This returns the shapes of the copies' train states."""
    whole = abstract_state(self.learner.decoder, self.learner.optimizer)
    bare = dataclasses.replace(whole, optimizer_state=())
    return {each.name: whole if each.is_trained else bare for each in self.declared}

  def started(self, states: States, load: Callable[[str], Params]) -> States:
    """This adds the copies that `states` lacks. `load` gives the trained weights of a source."""
    states = dict(states)
    for each in sorted(self.declared, key=lambda each: bool(each.follows)):
      if each.name in states:
        continue
      origin = states[each.follows or POLICY]
      params = load(each.source) if each.source else jax.tree.map(jnp.copy, origin.params)
      states[each.name] = (
        init_state(self.learner.decoder, self.learner.optimizer, params)
        if each.is_trained
        else TrainState(params, (), origin.skipped * 0)
      )
    return states

  def following(self, states: States, leader: str) -> States:
    """This moves a model's slow copies toward it. It donates their arrays."""
    states = dict(states)
    for each in (each for each in self.declared if each.follows == leader):
      preemption.before_donating()
      old = states[each.name]
      params = _moved(self.learner.decoder, old.params, states[leader].params, each.rate)
      states[each.name] = dataclasses.replace(old, params=params)
    return states


@functools.partial(Jit, static_argnums=0, donate_argnums=1)
def _moved(decoder: Decoder, slow: Params, leader: Params, rate: float) -> Params:
  return shard_like(abstract_trained(decoder), optax.incremental_update(leader, slow, rate))


class NamedModels(Mapping[str, "NamedModel"]):
  """These are the models of one step. `states` has the result of all their updates so far."""

  def __init__(self, copies: Copies, states: States, reference: Params | None, step: Step) -> None:
    self.copies, self.states, self.reference, self.step = copies, states, reference, step

  def __iter__(self) -> Iterator[str]:
    return iter([*self.states, *["reference"] * bool(self.reference)])

  def __len__(self) -> int:
    return len(self.states) + bool(self.reference)

  def __getitem__(self, name: str) -> "NamedModel":
    if name not in list(self):
      raise MissingModelError(
        f"step.models has {', '.join(self)}, and no {name!r}. Declare it in your part's Needs."
      )
    return NamedModel(name, self)


@dataclasses.dataclass(frozen=True)
class NamedModel:
  """A named model is one of a run's models, as a part finds it in `Step.models`.

  Arrays have E episodes by L policy tokens, and are padded with 0. Every host makes each call.
  """

  name: str
  _models: NamedModels

  @property
  def params(self) -> Params:
    """These are its current weights. An update consumes them, so do not keep them."""
    if self.name == "reference":
      return self._models.reference or {}
    states = self._models.states
    return lora.join(states[self.name].params, states[POLICY].frozen)

  def logprobs(self, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns the log-probability of each policy token, [E, L]."""
    return self._models.copies.scorer.logprobs(self.params, _each(Episode, episodes))

  def head(self, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns the scalar head's outputs before and after each policy token, [E, L, 2]."""
    return self._models.copies.scorer.head(self.params, _each(Episode, episodes))

  def sample(self, contexts: Sequence[Segment], *name: int | str) -> list[Turn]:
    """This samples one action after each context, as a turn that no environment has seen.

    A turn's context is `turn.action.parent`. The draws depend on the step and on `name`. A turn
    ends at the environment's `stop_strings`, whatever `turn_limits` it has.
    """
    step = self._models.step
    address = step.seed, "models", step.number, self.name, *name
    return self._models.copies.sample(self.params, _each(Segment, contexts), address)

  def update(
    self, episodes: Sequence[Episode], cotangents: np.ndarray, learning_rate: float
  ) -> float:
    """This makes one update of a trained copy, and returns the gradient's norm.

    `cotangents` are the gradient of a loss with respect to the result of `head`, [E, L, 2], or of
    `logprobs`, [E, L]. Any slow copies of the model then move toward it.
    """
    models, cotangents = self._models, np.asarray(cotangents, np.float32)
    copies, scorer, learner = models.copies, models.copies.scorer, models.copies.learner
    if not any(each.name == self.name and each.is_trained for each in copies.declared):
      raise InputError(f"A part can update only a trained ModelCopy, and {self.name} is not one.")
    shape = len(episodes), scorer.length_for(_each(Episode, episodes))
    if cotangents.shape not in (shape, (*shape, 2)):
      raise InputError(
        f"The cotangents of {self.name} are {cotangents.shape}. Give them the shape of `logprobs`, "
        f"{shape}, or of `head`, {(*shape, 2)}."
      )
    backward = scorer.head_gradient if cotangents.ndim == 3 else scorer.logprob_gradient
    gradient, state = backward(self.params, episodes, cotangents), models.states[self.name]
    state, norm = apply_gradient(learner.decoder, learner.optimizer, state, gradient, learning_rate)
    models.states = copies.following({**models.states, self.name: state}, self.name)
    return norm


def _each(kind: type, items: Sequence[Any]) -> list[Any]:
  for item in (item for item in items if not isinstance(item, kind)):
    raise InputError(
      f"This takes a list of {kind.__name__}, not of {type(item).__name__}. A group's episodes are "
      "`group.scored`, and a turn's context is `turn.action.parent`."
    )
  return list(items)
