"""The host loop: many episodes advance a turn at a time, side by side."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from agentrl_jax.envs import checked
from agentrl_jax.envs.protocol import Environment
from agentrl_jax.errors import InputError, describe
from agentrl_jax.models.distribution import Sampling
from agentrl_jax.models.transformer import Params
from agentrl_jax.records import Episode, Group, Message, Origin, Segment, StopReason, Task
from agentrl_jax.rollout.episode import Budgets, EpisodeBuilder, prompt_segment
from agentrl_jax.rollout.sampler import Sample, Sampler, Weights
from agentrl_jax.seeding import Address, rng_at, seed_at
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.tools import ToolUnavailableError

RewardTerm = Callable[[Episode], float]


@dataclasses.dataclass
class _Play:
  """An episode in progress."""

  task: Task
  address: Address
  state: Any = None
  builder: EpisodeBuilder | None = None
  error: str = ""
  failure: StopReason = StopReason.ERROR

  @contextlib.contextmanager
  def catching_errors(self) -> Iterator[None]:
    """A fault in user code costs this episode, not the run."""
    try:
      yield
    except InputError:
      raise
    except Exception as error:
      self.error = self.error or describe(error)
      if isinstance(error, ToolUnavailableError):
        self.failure = StopReason.UNAVAILABLE

  @property
  def live(self) -> EpisodeBuilder | None:
    return None if self.error or self.builder is None or self.builder.stop else self.builder


@dataclasses.dataclass(frozen=True)
class Driver:
  env: Environment[Any]
  chat: ChatFormat
  sampler: Sampler
  budgets: Budgets
  slots: int  # Episodes decoded at once.
  reward_terms: Mapping[str, RewardTerm] = dataclasses.field(default_factory=dict)
  between_turns: Callable[[], None] = lambda: None  # May raise, to abandon the rollout.

  def roll_out(
    self,
    params: Params,
    tasks: Sequence[Task],
    group_size: int,
    sampling: Sampling,
    address: Address,
    version: int = 0,
  ) -> Iterator[Group]:
    """A group for each task. Its randomness depends on `address` and its index alone."""
    weights, per_wave = self.sampler.weights(params), self.slots // group_size
    for first in range(0, len(tasks), per_wave):
      wave = tasks[first : first + per_wave]
      plays = [
        _Play(task, (*address, index, member))
        for index, task in enumerate(wave, start=first)
        for member in range(group_size)
      ]
      try:
        self._reset(plays)
        self._play(weights, [play for play in plays if play.live], group_size, sampling, version)
      finally:
        for play in plays:
          if play.builder:
            with play.catching_errors():
              self.env.close(play.state)
      episodes = [self._finish(play) for play in plays]
      for index, task in enumerate(wave):
        yield Group(task, tuple(episodes[index * group_size : (index + 1) * group_size]))

  def _reset(self, plays: Sequence[_Play]) -> None:
    @functools.cache
    def root(messages: tuple[Message, ...]) -> Segment:
      return prompt_segment(self.chat, messages)

    for play in plays:
      with play.catching_errors():
        play.state, messages = checked.reset(self.env, play.task)
        play.builder = EpisodeBuilder(self.chat, self.budgets, play.task, messages, root(messages))

  def _play(
    self,
    weights: Weights,
    plays: Sequence[_Play],
    group_size: int,
    sampling: Sampling,
    version: int,
  ) -> None:
    for turn in range(self.budgets.max_turns):
      self.between_turns()
      inputs = [play.live.context.tokens if play.live else () for play in plays]
      budgets = [play.live.room if play.live else 0 for play in plays]
      if not any(budgets):
        break
      if turn == 0:
        slots = self.sampler.start(weights, inputs, self.slots, group_size)
      else:
        slots = self.sampler.extend(weights, slots, inputs)
      seeds = [seed_at(*play.address, turn, "policy") for play in plays]
      slots, samples = self.sampler.sample(weights, slots, budgets, seeds, sampling)
      for play, sample in zip(plays, samples, strict=True):
        if play.live:
          with play.catching_errors():
            self._step(play, play.live, sample, version)

  def _step(self, play: _Play, builder: EpisodeBuilder, sample: Sample, version: int) -> None:
    text = self.chat.tokenizer.decode(sample.tokens)
    rng = rng_at(*play.address, len(builder.turns), "env")
    play.state, feedback = checked.step(self.env, play.state, text, rng)
    feedback = dataclasses.replace(feedback, reward=_finite(feedback.reward_parts))
    action = Segment(
      sample.tokens, Origin.POLICY, builder.context, sample.logprobs, sample.entropies, version
    )
    builder.add_turn(action, text, feedback, cut=not sample.stopped)

  def _finish(self, play: _Play) -> Episode:
    builder = play.builder
    if builder is None:
      return Episode(play.task, (), (), play.failure, error=play.error)
    episode = builder.build(builder.stop or play.failure)
    if not episode.failed:
      with play.catching_errors():
        rewards = _finite({name: term(episode) for name, term in self.reward_terms.items()})
        episode = dataclasses.replace(episode, final_rewards=rewards)
    if play.error:
      return dataclasses.replace(episode, stop=play.failure, error=play.error)
    return episode


def _finite(rewards: Mapping[str, Any]) -> dict[str, float]:
  for name, value in rewards.items():
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not is_number or not math.isfinite(value):
      raise ValueError(f"the reward {name!r} is {value!r}, not a finite number")
  return {name: float(value) for name, value in rewards.items()}
