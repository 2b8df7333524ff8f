"""This module builds a run's models and learners from shapes, with no weights, data or devices."""

import dataclasses
import inspect
import math
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict

from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.parts import OwnFunction
from agentrl_jax.envs.agent.environment import Agent
from agentrl_jax.envs.memory import Memory
from agentrl_jax.envs.multi_agent import most_agents
from agentrl_jax.learner.update import Learner
from agentrl_jax.models import sharding, transformer
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.attention import choice, paged
from agentrl_jax.models.decoder import Decoder, Params
from agentrl_jax.models.huggingface import classifiers, reading
from agentrl_jax.models.shapes import SHAPES
from agentrl_jax.parts.environment import ENVIRONMENT
from agentrl_jax.parts.hooks import Distillation
from agentrl_jax.parts.model import Model
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.parts.roles import FROZEN
from agentrl_jax.parts.tree import Parts
from agentrl_jax.prm.trainer import PrmTrainer
from agentrl_jax.rollout.lineup import Lineup
from agentrl_jax.runs import saved
from agentrl_jax.training.abstract_roles import environment_with_roles
from agentrl_jax.training.placement import host_count, place
from agentrl_jax.training.topology import Slice


class AbstractPhase(NamedTuple):
  """This holds what one phase of a run computes with."""

  parts: Parts
  learner: Learner
  scorer: Learner  # PRMs run the policy's architecture through this one,
  others: dict[str, Learner]  # and parts run the models that they load through these.
  trainer: PrmTrainer
  longest: int  # An episode takes at most so many tokens of a row.
  lineup: Lineup

  @property
  def longest_for_prm(self) -> int:
    """A PRM that reads the right answer appends it to the episode, as one more action."""
    prm = self.parts.prm
    return self.longest + self.parts.rollout.max_turn_tokens * bool(prm and prm.reads_gold)


class AbstractRun:
  """An abstract run has the shapes of a run on a slice.

  `contexts` is the most contexts in an episode. By default it is taken from the environments.
  """

  def __init__(self, parts: Parts, slice_: Slice, contexts: int | None = None) -> None:
    self.parts, self.slice = parts, slice_
    self.loaded: dict[str, Params] = {}  # Parts load these models, and keep them to the end.
    self.caveats: dict[str, None] = {}
    architecture, kernel = _architecture(parts.model), _kernel(parts.model, slice_)
    if slice_.devices[0].platform == "gpu" and parts.model.attention == "auto" and kernel == "xla":
      self.caveats["If cuDNN works on the real GPU, the update will use it in xla's place."] = None
    to_place = parts.model, parts.mesh, architecture, slice_.devices
    layouts = [place(*to_place, host) for host in slice_.hosts]
    self.learning = dataclasses.replace(layouts[0].learning, attention=kernel)
    samplers = dict.fromkeys(each.sampling for each in layouts)  # Hosts may share one.
    self.samplers = [dataclasses.replace(each, attention=kernel) for each in samplers]
    self._built: list[Any] = []
    self.frozen_players: dict[str, Decoder] = {}  # These are as they are stored.
    self.eval_lineups = {
      name: self._lineup(own, trains=False)[0]
      for name, own in {"": parts, **parts.eval_sets}.items()
    }
    self.phases = [self._phase(each, contexts) for each in (parts, *parts.phases)]

  def __str__(self) -> str:
    weights = flatten_dict(transformer.abstract_params(self.learning)).values()
    learning, sampling = self.learning, self.samplers[0]
    where = "across the hosts" if host_count(sampling) > 1 else "on each host"
    lines = (
      f"{self.parts.model.source}: {sum(math.prod(x.shape) for x in weights):,} parameters on "
      f"{len(self.slice.devices)} chips in {len(self.slice.hosts)} host(s), with "
      f"{learning.attention} attention to learn and "
      f"{'pallas' if paged.is_fused(sampling) else 'xla'} to sample.",
      f"Meshes: {_axes(learning)} to learn, and {_axes(sampling)} {where} to sample.",
      f"An episode takes up to {max(phase.longest for phase in self.phases):,} tokens of a row.",
    )
    return "\n".join([*lines, *self.caveats])

  def sampler_of(self, player: str, sampler: Decoder) -> Decoder:
    """This returns the decoder of a player's engine, given the policy's."""
    if not (stored := self.frozen_players.get(player)):
      return sampler
    shared: Any = {"mesh": sampler.mesh, "dtype": sampler.dtype, "attention": sampler.attention}
    own = dataclasses.replace(stored, **shared)
    return own if own == sampler else dataclasses.replace(own, attention="xla")

  def _lineup(self, parts: Parts, *, trains: bool) -> tuple[Lineup, int]:
    """This returns the players and the most sides of an episode, and counts any frozen models."""
    is_main = trains or parts is self.parts
    if not (env := environment_with_roles(parts, self._built, trains=is_main)):
      return Lineup(), 1
    lineup = parts.roles.lineup(env, trains=trains)
    for name in sorted(name for name in lineup.models if name.startswith(FROZEN)):
      with naming(f"the player {name}"):
        self.frozen_players[name] = _decoder_named(name.removeprefix(FROZEN), self.learning)
      self.loaded[name.removeprefix(FROZEN)] = transformer.abstract_params(
        self.frozen_players[name]
      )
    return lineup, most_agents(env)

  def _phase(self, parts: Parts, contexts: int | None) -> AbstractPhase:
    lineup, agents = self._lineup(parts, trains=True)
    rollout, others = dataclasses.replace(parts.rollout, agents=agents), {}

    def load_model(source: str) -> tuple[Any, Params]:
      stored = _decoder_named(source, self.learning)
      self.loaded[source] = transformer.abstract_params(stored)
      shared: Any = {"dtype": self.learning.dtype, "attention": self.learning.attention}
      others[source] = parts.learner.plain(dataclasses.replace(stored, **shared), rollout)
      return parts.learner.scorer(others[source].decoder, rollout), self.loaded[source]

    def load_classifier(source: str) -> tuple[Any, Params, Any]:
      stored = Decoder(classifiers.describe(source)[0], self.learning.dtype, self.learning.mesh)
      sharding.check_divides(stored.mesh, stored.architecture)
      self.loaded[source] = transformer.abstract_params(stored)
      others[source] = parts.learner.plain(stored, rollout)
      return parts.learner.scorer(stored, rollout), self.loaded[source], absent

    absent: Any = None
    env: Any = types.SimpleNamespace(gold=absent)
    scorer = parts.learner.scorer(self.learning, rollout)
    resources = LoopResources(env, absent, load_model, rollout, scorer, load_classifier)
    learner = parts.learner.for_policy(self.learning, parts.loss, resources)
    resources = dataclasses.replace(resources, learner=learner)
    for name, part in parts.chosen:
      if isinstance(part, Distillation | OwnFunction):
        self._build(name, part, resources)
    trainer = parts.prm.trainer(resources, 1) if parts.prm else PrmTrainer(None, learner)
    longest = rollout.max_tokens * (contexts or max(self._contexts(parts)))
    if parts.critic:  # Each new action branches off the logged episode.
      longest += rollout.budgets.max_policy_tokens
    plain = parts.learner.plain(self.learning, rollout)
    return AbstractPhase(parts, learner, plain, others, trainer, longest, lineup)

  def _build(self, name: str, part: Distillation | OwnFunction, resources: LoopResources) -> None:
    """This builds a part only to see which models it loads."""
    try:
      part.build(resources)
    except (AttributeError, TypeError) as error:
      self.caveats[
        f"{name} cannot be built without the environment or the tokenizer ({error}), so a model "
        "that it would load after that is not counted."
      ] = None

  def _contexts(self, parts: Parts) -> Iterator[int]:
    """This yields the most contexts in an episode, for the environment or each of its members."""
    for member in parts.members.values() or [parts]:
      env, block = member.env.env, member.env.block.options if member.env.block else {}
      target = getattr(env, "target", None)
      if target is Memory or block.get("context") == "window":
        yield parts.rollout.max_turns
        continue
      yield block["episodes"] if block.get("context") == "episode" else 1
      if target is Agent or getattr(env, "key", "") == ENVIRONMENT.key:
        self.caveats["If your environment or agent rewrites its context, give --contexts."] = None
      if inspect.isroutine(target) and not self._built:
        self.caveats["If your function's environment has roles, set roles.players."] = None


def _architecture(model: Model) -> Architecture:
  if model.scratch:
    return model.scratch.architecture(model.scratch.vocab_size, model.image_size)
  shape = SHAPES.get(model.source) or reading.shape_of(model.source)
  return shape.for_context(math.inf if model.long_rope else 0)


def _decoder_named(source: str, like: Decoder) -> Decoder:
  """This returns the decoder that `saved.load_named` would load a model's weights for."""
  if run := saved.run_and_step(source):
    decoder = (model := saved.model_of(run[0])).decoder(_architecture(model), like.mesh)
  else:
    try:
      decoder = Decoder(SHAPES.get(source) or reading.shape_of(source), "float32", like.mesh)
    except InputError as error:
      raise InputError(str(error).removeprefix("model.source: ")) from error
  sharding.check_divides(like.mesh, decoder.architecture)
  return decoder


def _kernel(model: Model, slice_: Slice) -> str:
  """This returns the kernel that a run would choose, which cannot be tried without the device."""
  device = slice_.devices[0]
  if model.scratch and model.scratch.sink_kv:
    return "xla"
  if device.platform != "gpu":
    automatic = choice.FUSED_KERNELS.get(device.platform, ("xla",))[0]
    return automatic if model.attention == "auto" else model.attention
  # cuDNN asks for a real GPU, and Triton for an Ampere or a later one.
  usable = ["pallas"] * (choice.has_triton() and float(device.compute_capability) >= 8) + ["xla"]
  if model.attention not in ("auto", *usable):
    raise InputError(
      f"model.attention={model.attention} cannot be compiled for {slice_.name} here. Use auto."
    )
  return usable[0] if model.attention == "auto" else model.attention


def _axes(decoder: Decoder) -> str:
  sizes = [f"{axis}={size}" for axis, size in decoder.mesh.shape.items() if size > 1]
  return " ".join(sizes) or "one chip"
