"""Episodes of a fixed shape, through the real worker and learner, with nothing to download."""

import dataclasses
import itertools
import random
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, cast

import jax

from agentrl_jax.algos import advantages, aggregation, losses
from agentrl_jax.core.records import Group, Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.seeding import Address
from agentrl_jax.envs import Environment, Feedback, Task
from agentrl_jax.inference.engine import Engine, Sample, Stop
from agentrl_jax.inference.engine_config import EngineConfig, stop_compiler
from agentrl_jax.inference.paged import PagedEngine
from agentrl_jax.learner.gradients import Loss
from agentrl_jax.learner.optimizer import Optimizer, init_state
from agentrl_jax.learner.update import Learner
from agentrl_jax.models.architecture import Architecture
from agentrl_jax.models.decoder import Decoder
from agentrl_jax.models.sharding import make_mesh
from agentrl_jax.models.transformer import init_params
from agentrl_jax.rollout.episode import Budgets
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.rollout.worker import OnProgress, RolloutWorker
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.text.tokenizer import Tokenizer
from agentrl_jax.training.placement import Decoders
from agentrl_jax.training.policy import with_kernels

SMALL = Architecture(
  2048, 2048, layers=4, width=256, heads=4, kv_heads=2, head_dim=64, mlp_width=768
)


class _FixedLengths:
  def __init__(self, engine: Engine, episodes: Iterable[Sequence[int]]) -> None:
    self._engine, self._episodes = engine, itertools.cycle(episodes)
    self._later: dict[Segment | None, Sequence[int]] = {}  # The turns that follow each action.

  def __getattr__(self, name: str) -> Any:
    return getattr(self._engine, name)

  def generate(
    self, context: Segment, stop: Stop, budget: int, *args: Any, **kwargs: Any
  ) -> Future[Sample]:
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
  tasks: int
  group_size: int
  prompt_tokens: int
  turns: int
  turn_tokens: int
  observation_tokens: int

  @property
  def tokens(self) -> int:
    """Of one episode."""
    later = (self.turns - 1) * self.observation_tokens
    return self.prompt_tokens + self.turns * self.turn_tokens + later


class _Characters(Tokenizer):
  def __init__(self, token_count: int) -> None:
    self.pieces, self.specials = [b"x"] * token_count, {"\0": 0}

  def encode(self, text: str) -> list[int]:
    return list(text.encode())

  def encode_markup(self, text: str) -> list[int]:
    return self.encode(text)

  def to_json(self) -> str:
    raise NotImplementedError("A benchmark exports nothing.")


@dataclasses.dataclass
class _Tool(Environment[int]):
  shape: Shape
  latency: Callable[[random.Random], float]

  def reset(self, task: Task) -> tuple[int, str]:
    return 1, "".join(random.Random(task.seed).choices("abcdefgh", k=self.shape.prompt_tokens - 1))

  def step(self, turn: int, action: str, rng: random.Random) -> tuple[int, Feedback]:
    time.sleep(self.latency(rng))
    observation, done = "o" * self.shape.observation_tokens, turn == self.shape.turns
    return turn + 1, Feedback(observation, rng.random(), done, inline=True)


class Rig:
  """A model with random weights on one device."""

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
  ) -> None:
    decoder = Decoder(architecture, dtype, make_mesh(), remat=remat)
    decoder, sampler = with_kernels(Decoders(decoder, decoder), attention)
    self._shape, count = shape, architecture.token_count
    chat = ChatFormat(_Characters(count), "{% for m in messages %}{{ m.content }}\0{% endfor %}")
    chat.end_tokens = frozenset()
    budgets = Budgets(shape.turns, shape.tokens, shape.turn_tokens, shape.observation_tokens)
    stops, size = stop_compiler(decoder, chat.pieces), shape.group_size
    self.engine_config = EngineConfig(sampler, stops, shape.tokens, slots)
    self.worker = RolloutWorker(EpisodeSpec(_Tool(shape, latency), chat, budgets))
    self.learner = Learner(
      decoder,
      Optimizer(),
      Loss(losses.ClippedSurrogate()),
      aggregation.token_mean,
      Sampling(),
      shape.tasks * size,
      budgets.max_policy_tokens,
      micro_batch_tokens,
    )
    self.state = init_state(decoder, Optimizer(), init_params(decoder, jax.random.key(0)))

  def roll_out(
    self, step: int, on_progress: OnProgress = lambda finished: None
  ) -> tuple[list[Group], float]:
    """The groups, and the seconds that they took."""
    started, turns = time.perf_counter(), [self._shape.turn_tokens] * self._shape.turns
    engine = with_fixed_lengths(PagedEngine(self.engine_config), [turns])
    tasks: dict[Address, Task] = {(step, n): Task(str(n), n) for n in range(self._shape.tasks)}
    engine.load(self.state.params, version=0)
    groups = self.worker.roll_out(engine, tasks, self._shape.group_size, Sampling(), on_progress)
    seconds = time.perf_counter() - started
    if any(e.policy_tokens != sum(turns) for group in groups for e in group.episodes):
      raise SystemExit(f"An episode did not run to its end: {groups[0].episodes[0].error}")
    return groups, seconds

  def update(self, groups: list[Group]) -> float:
    """Returns the seconds that it took."""
    started = time.perf_counter()
    batch = self.learner.prepare_batch(self.state.params, None, groups, advantages.grpo)
    self.state, _ = self.learner.update(self.state, batch, 1e-6, seed=0)
    return time.perf_counter() - started
