"""One episode in progress, and every call that it makes into the user's code."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from agentrl_jax.envs import checked
from agentrl_jax.envs.protocol import Environment
from agentrl_jax.errors import InputError, describe
from agentrl_jax.records import Episode, Message, Segment, Source, StopReason, Task, Turn
from agentrl_jax.rewards.terms import finite
from agentrl_jax.rollout.episode import Budgets, EpisodeBuilder, with_hint
from agentrl_jax.seeding import Address, rng_at
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.tools import ToolUnavailableError

RewardTerm = Callable[[Episode], float]


@dataclasses.dataclass(frozen=True)
class Rules:
  """What all episodes have in common."""

  env: Environment[Any]
  chat: ChatFormat
  budgets: Budgets
  reward_terms: Mapping[str, RewardTerm] = dataclasses.field(default_factory=dict)
  notes_progress: bool = False  # To measure a PRM by.


class Play:
  """Its methods may run on any thread, one at a time."""

  builder: EpisodeBuilder  # Once the environment has been reset.

  def __init__(
    self, rules: Rules, task: Task, address: Address, source: Source = Source.OWN, hint: str = ""
  ) -> None:
    self._rules, self._task, self.address = rules, task, address
    self.source, self._hint, self.inherited = source, hint, 0
    self._is_open, self._error, self._failure = False, "", StopReason.ERROR
    self._pictures: list[str] = []
    self.episode: Episode | None = None  # Once it is over.

  def begin(self, root: Callable[[tuple[Message, ...]], Segment]) -> None:
    """Resets the environment, unless that has been done."""
    if self._is_open or self.episode:
      return
    rules = self._rules
    with self._catching_errors():
      self._state, messages = checked.reset(rules.env, self._task)
      self._is_open = True
      first, hint = root(with_hint(messages, self._hint)), self._hint
      self.builder = EpisodeBuilder(rules.chat, rules.budgets, self._task, messages, first, hint)
      self._take_picture()
    if self._error:
      self.close()
      self.episode = Episode(self._task, (), (), self._failure, error=self._error)
    elif self.builder.stop:
      self._finish()

  def step(self, action: Segment, *, cut: bool) -> None:
    with self._catching_errors():
      text = self._rules.chat.tokenizer.decode(action.tokens)
      rng = rng_at(*self.address, len(self.builder.turns), "env")
      before = self._progress()
      self._state, feedback = checked.step(self._rules.env, self._state, text, rng)
      feedback = dataclasses.replace(feedback, reward=finite(feedback.reward_parts))
      won = feedback.done and feedback.success and feedback.answer is not None
      progressed = None if before is None else bool(won or self._progress() > before)
      self.builder.add_turn(Turn(action, text, feedback, progressed), cut=cut)
      self._take_picture()
    if self._error or self.builder.stop:
      self._finish()

  def fork(self, address: Address) -> "Play":
    """Between turns: a twin that goes on with luck of its own, and that must be closed too."""
    twin = copy.copy(self)
    twin.address, twin.builder, twin._pictures = address, self.builder.copy(), list(self._pictures)
    twin.inherited = len(self.builder.turns)
    with checked.stopping_on_faults():
      twin._state = self._rules.env.fork(self._state)
    return twin

  def so_far(self) -> Episode:
    return self.episode or self.builder.build(StopReason.MAX_TURNS)

  def close(self) -> None:
    if self._is_open:
      self._is_open = False
      with self._catching_errors():
        self._rules.env.close(self._state)
      self._state = None

  def _progress(self) -> Any:
    env = self._rules.env
    return (
      env.progress(self._state) if self._rules.notes_progress and env.supports("progress") else None
    )

  def _take_picture(self) -> None:
    if self._rules.env.supports("picture"):
      self._pictures.append(str(self._rules.env.picture(self._state)))

  def _finish(self) -> None:
    self.close()
    episode = self.builder.build(self.builder.stop or self._failure)
    guided = self.source is Source.GUIDED
    episode = dataclasses.replace(
      episode,
      turns=self.builder.turns_without_hint() if guided else episode.turns,
      pictures=tuple(self._pictures),
      source=self.source,
      hint=self._hint,
      inherited=self.inherited,
    )
    if not episode.failed:
      with self._catching_errors():
        rewards = finite({name: term(episode) for name, term in self._rules.reward_terms.items()})
        episode = dataclasses.replace(episode, final_rewards=rewards)
    if self._error:
      episode = dataclasses.replace(episode, stop=self._failure, error=self._error)
    self.episode = episode

  @contextlib.contextmanager
  def _catching_errors(self) -> Iterator[None]:
    """A fault in user code costs this episode, not the run."""
    try:
      yield
    except InputError:
      raise
    except Exception as error:
      self._error = self._error or describe(error)
      if isinstance(error, ToolUnavailableError):
        self._failure = StopReason.UNAVAILABLE
