"""This module samples and trains on episodes of a fixed shape, with nothing to download."""

import dataclasses
import itertools
import math
import random
import string
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, cast

import jax

from agentrl_jax.algos import advantages
from agentrl_jax.config import loading, validation
from agentrl_jax.core.records import Group, Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.seeding import Address
from agentrl_jax.envs import Environment, Feedback, Task
from agentrl_jax.inference.engine import Engine, Sample, Stop
from agentrl_jax.learner.optimizer import init_state
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.decoder import Params
from agentrl_jax.rollout.worker import OnProgress
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.text.tokenizer import Tokenizer
from agentrl_jax.training.assembly import assemble
from agentrl_jax.training.demonstrators import Demonstrator
from agentrl_jax.training.placement import place
from agentrl_jax.training.policy import Policy, with_kernels

SMALL = Architecture(
  2048, 2048, layers=4, width=256, heads=4, kv_heads=2, head_dim=64, mlp_width=768
)


class _FixedLengths:
  """This is the engine that `with_fixed_lengths` returns."""

  def __init__(self, engine: Engine, episodes: Iterable[Sequence[int]]) -> None:
    self._engine, self._episodes = engine, itertools.cycle(episodes)
    self._later: dict[Segment | None, Sequence[int]] = {}  # The turns that follow each action.

  def __getattr__(self, name: str) -> Any:
    return getattr(self._engine, name)

  def generate(
    self, context: Segment, stop: Stop, budget: int, *args: Any, **kwargs: Any
  ) -> Future[Sample]:
    """This requests the turn's given length, and reports it as a stop."""
    length, *later = self._later.get(context.parent) or next(self._episodes)
    stopped = Future[Sample]()

    def finish(request: Future[Sample]) -> None:
      self._later[request.result().action] = later
      stopped.set_result(request.result()._replace(stopped=length <= budget))

    request = self._engine.generate(context, stop, min(length, budget), *args, **kwargs)
    request.add_done_callback(finish)
    return stopped


def with_fixed_lengths(engine: Engine, episodes: Iterable[Sequence[int]]) -> Engine:
  """This wraps an engine, so that each turn ends at a given length as if at a stop string.

  `episodes` has the turns' lengths for each episode, in the order of their first requests. The
  caller must see to it that no stop string or token ends a turn sooner.
  """
  return cast(Engine, _FixedLengths(engine, episodes))


@dataclasses.dataclass(frozen=True)
class Shape:
  """A shape gives the number of episodes in a step, and their lengths."""

  tasks: int
  group_size: int
  prompt_tokens: int
  turns: int
  turn_tokens: int
  observation_tokens: int

  @property
  def tokens(self) -> int:
    """This is the length of one episode."""
    later = (self.turns - 1) * self.observation_tokens
    return self.prompt_tokens + self.turns * self.turn_tokens + later


class _Characters(Tokenizer):
  """This tokenizer has a token for each byte, and fills a vocabulary of any size."""

  def __init__(self, token_count: int) -> None:
    self.pieces, self.specials = [b"x"] * token_count, {"\0": 0}

  def encode(self, text: str) -> list[int]:
    return list(text.encode())

  def encode_markup(self, text: str) -> list[int]:
    return self.encode(text)

  def to_json(self) -> str:
    raise NotImplementedError("A model with random weights is never exported.")


@dataclasses.dataclass
class _Tool(Environment[int]):
  """This environment answers with random letters and a random reward."""

  shape: Shape
  latency: Callable[[random.Random], float]

  def reset(self, task: Task) -> tuple[int, str]:
    return 1, _letters(random.Random(task.seed), self.shape.prompt_tokens - 1)

  def step(self, turn: int, action: str, rng: random.Random) -> tuple[int, Feedback]:
    time.sleep(self.latency(rng))
    observation, done = _letters(rng, self.shape.observation_tokens), turn == self.shape.turns
    return turn + 1, Feedback(observation, rng.random(), done, inline=True)


def _letters(rng: random.Random, count: int) -> str:
  return "".join(rng.choices(string.ascii_letters, k=count))


class Rig:
  """A rig has a model with random weights, and the worker, engine and learner of a GRPO run."""

  def __init__(
    self,
    architecture: Architecture,
    dtype: str,
    shape: Shape,
    *,
    slots: int,
    micro_batch_tokens: int,
    latency: Callable[[random.Random], float] = lambda rng: 0.0,
    attention: str = "auto",
    remat: str = "elementwise",
    mesh: tuple[int, int, int] = (1, 1, 1),
  ) -> None:
    config, env = loading.default_config(), _Tool(shape, latency)
    config.env.name, config.model.dtype, config.learner.remat = env, dtype, remat
    config.mesh.data, config.mesh.fsdp, config.mesh.tensor = mesh
    config.learner.micro_batch_tokens = micro_batch_tokens
    config.rollout.update(
      tasks=shape.tasks,
      group_size=max(shape.group_size, 2),  # GRPO needs two, but `roll_out` samples the shape's.
      slots=slots,
      max_turns=shape.turns,
      max_tokens=shape.tokens,
      max_turn_tokens=shape.turn_tokens,
      max_observation_tokens=max(shape.observation_tokens, 16),
    )
    parts = validation.choose_parts(validation.resolve(config))
    template = "{% for m in messages %}{{ m.content }}\0{% endfor %}"
    chat = ChatFormat(_Characters(architecture.token_count), template)
    chat.end_tokens = frozenset()
    decoders = place(parts.model, parts.mesh, architecture, jax.devices(), jax.process_index())
    decoders = with_kernels(decoders, attention)
    policy = Policy(decoders, chat, parts.model, parts.seed)
    demonstrator = Demonstrator(env, parts.cold_start, parts.env, parts.rollout, parts.seed)
    built = assemble(parts, env, policy, demonstrator)
    self._shape, self.learner = shape, built.loop.learner
    self.worker, self.new_engine = built.rollouts.worker, built.rollouts.new_engine
    self.engine_config = built.engine_config
    self._state = init_state(decoders.learning, self.learner.optimizer, policy.initial_params())

  @property
  def params(self) -> Params:
    """These are the current weights."""
    return self._state.params

  def roll_out(
    self, step: int, on_progress: OnProgress = lambda finished: None
  ) -> tuple[list[Group], float]:
    """This samples a step's groups, and returns them with the seconds that they took."""
    started, turns = time.perf_counter(), [self._shape.turn_tokens] * self._shape.turns
    engine = with_fixed_lengths(self.new_engine(), [turns])
    tasks: dict[Address, Task] = {(step, n): Task(str(n), n) for n in range(self._shape.tasks)}
    engine.load(self._state.params, version=0)
    groups = self.worker.roll_out(engine, tasks, self._shape.group_size, Sampling(), on_progress)
    seconds = time.perf_counter() - started
    if any(e.policy_tokens != sum(turns) for group in groups for e in group.episodes):
      raise RuntimeError(f"An episode did not run to its end: {groups[0].episodes[0].error}")
    return groups, seconds

  def update(self, groups: list[Group]) -> float:
    """This makes one update, and returns the seconds that it took."""
    started = time.perf_counter()
    batch = self.learner.prepare_batch(self._state.params, None, groups, advantages.grpo)
    self._state, metrics = self.learner.update(self._state, batch, 1e-6, seed=0)
    if not 0 < metrics["grad_norm"] < math.inf:
      raise RuntimeError(f"The gradient's norm is {metrics['grad_norm']}.")
    return time.perf_counter() - started
