"""This module runs one episode. It makes all of the episode's calls into the user's code."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.faults import Fault, attempt, finite
from agentrl_jax.core.records import (
  POLICY,
  Episode,
  Message,
  Origin,
  Segment,
  Source,
  StopReason,
  Task,
  Turn,
  replaced,
)
from agentrl_jax.core.seeding import Address, rng_at, seed_at
from agentrl_jax.envs import checked
from agentrl_jax.envs.mixture import member_for
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.envs.protocol import Environment, Player, SampledAction, TurnLimits, action_for
from agentrl_jax.inference.engine import Sample, Stop
from agentrl_jax.rollout.episode import (
  Budgets,
  EpisodeBuilder,
  Recall,
  prompt_segment,
  with_hint,
  written_action,
)
from agentrl_jax.rollout.lineup import Lineup
from agentrl_jax.text import shorten
from agentrl_jax.text.chat import ChatFormat

RewardTerm = Callable[[Episode], float]

_MAX_FRAME_CHARACTERS = 16_000


@dataclasses.dataclass(frozen=True)
class EpisodeSpec:
  """An episode spec holds what all of a run's episodes have in common."""

  env: Environment[Any]
  chat: ChatFormat
  budgets: Budgets
  reward_terms: Mapping[str, RewardTerm] = dataclasses.field(default_factory=dict)
  records_progress: bool = False  # Turns record the true progress, to measure a PRM by.
  lineup: Lineup = dataclasses.field(default_factory=Lineup)  # It names each role's player.
  recall: Recall | None = None  # It adds what a memory holds to each episode's prompt.

  @functools.cached_property
  def has_roles(self) -> bool:
    """This says whether some of the environment's episodes are matches."""
    return bool(roles_of(self.env))


@dataclasses.dataclass(eq=False, repr=False)
class EpisodeRunner(contextlib.AbstractContextManager["EpisodeRunner"]):
  """An episode runner resets, steps, forks and closes the environment of one episode.

  An exception in the user's code fails only this episode. Its methods may run on any thread, one
  at a time. As a context manager, it closes the environment on exit.
  """

  spec: EpisodeSpec
  task: Task
  address: Address  # All of the episode's random draws are seeded by this.
  source: Source = Source.OWN
  hint: str = ""
  inherited: int = 0  # A fork has this many turns from its parent.

  def __post_init__(self) -> None:
    self.builder: EpisodeBuilder  # This exists once the environment has been reset.
    self._is_open = False
    self._fault: Fault | None = None  # Only the first is kept.
    self._frames: list[str] = []
    self.episode: Episode | None = None  # This is set when the episode ends.
    self.begun: Sample | None = None  # The next action goes on from these tokens.
    self.limits: TurnLimits | None = None  # The environment set these for the next action.
    # A malformed task fails only its own episode, in `begin`.
    self.runs_agent = attempt(lambda: self.spec.env.runs_agent(self.task)) is True

  def __exit__(self, *exception: object) -> None:
    self._close()

  @property
  def agent(self) -> str:
    """This names the agent of a match that acts next. It is empty in any other episode."""
    return ""

  @property
  def player(self) -> str:
    """This names the model that samples the next turn."""
    return POLICY

  @property
  def turns(self) -> Sequence[Turn]:
    """These are the turns that have been sampled so far."""
    return self.builder.turns

  @property
  def turn_seed(self) -> int:
    """This is the seed with which the policy samples the next turn."""
    if not (self.limits and self.limits.any_order):
      return seed_at(*self.address, len(self.builder.turns), "policy")
    context, earlier = self.builder.context, (turn.action.parent for turn in self.builder.turns)
    tokens = context.all_tokens()
    repeats = sum(x.all_tokens() == tokens for x in earlier if x and x.tokens == context.tokens)
    return seed_at(*self.address, seed_at(*tokens), repeats, "policy")

  @property
  def turn_budget(self) -> int:
    """This is the most tokens that the next action may have."""
    budget = min(self.builder.room, self.spec.budgets.max_turn_tokens)
    return min(budget, self.limits.max_tokens or budget) if self.limits else budget

  def turn_stop(self, usual: Stop) -> Stop:
    """This returns what ends the next action, which is `usual` without `turn_limits`."""
    return usual._replace(strings=self.limits.stop_strings) if self.limits else usual

  def begin(self, root: Callable[[tuple[Message, ...]], Segment]) -> None:
    """This resets the environment, unless that has been done. `root` tokenizes the prompt."""

    def reset() -> None:
      env, chat, task = self.spec.env, self.spec.chat, self.task
      self._state, messages = checked.reset(env, task)
      self._is_open = True
      if self.spec.recall:
        self.hint = "\n".join(filter(None, (self.spec.recall(task, messages), self.hint)))
      hint = self.hint
      self._member, self._renders = member_for(env, task), env.supports("render_text")
      self._sets_limits = self.runs_agent or env.supports("turn_limits")
      own = None if (chosen := env.context_format(task, chat)) is chat else chosen
      shown = with_hint(messages, hint)
      first = prompt_segment(own, shown) if own else root(shown)
      self.builder = EpisodeBuilder(chat, self.spec.budgets, task, messages, first, hint, own)
      self._read_state()

    if self._is_open or self.episode:
      return
    if fault := self.guard(reset):
      self._close()
      self.episode = fault.apply_to(Episode(self.task, (), (), fault.stop, source=self.source))
    elif self.builder.stop:
      self._finish()

  def step(self, sample: Sample) -> None:
    """This gives the policy's action to the environment, and records the turn."""

    def act() -> None:
      if sample.error:
        raise sample.error
      chat, tokens = self.spec.chat, sample.action.tokens
      text = chat.open_thought(self.builder.context.tokens) + chat.decode(tokens)
      action = action_for(self._member, self.builder.prompt, text, thinks=chat.thinks)
      if self.runs_agent:
        action = sampled = SampledAction(action)
        sampled.chat, sampled.segment, sampled.stopped = chat, sample.action, sample.stopped
      rng = rng_at(*self.address, len(self.builder.turns), "env")
      before = self._progress()
      self._state, feedback = checked.step(self.spec.env, self._state, action, rng)
      if feedback.payoffs or feedback.winners is not None:
        raise InputError("Feedback.payoffs and winners need roles. Subclass MultiAgentEnvironment.")
      feedback = replaced(feedback, reward=finite(feedback.reward_parts))
      won = feedback.done and feedback.success and feedback.answer is not None
      progressed = None if before is None else bool(won or self._progress() > before)
      turn = Turn(sample.action, text, feedback, progressed, masked=sample.masked)
      is_as_asked = self.limits and len(tokens) == self.limits.max_tokens
      self.builder.add_turn(turn, cut=not (sample.stopped or is_as_asked))
      if self.builder.stop and not feedback.done:
        self._score_truncated()
      self._read_state()

    self.begun = None
    if self.guard(act) or self.builder.stop:
      self._finish()

  def play(self, player: Player) -> None:
    """This lets a scripted player take the next turn, whose tokens are all masked."""
    tokens: list[int] = []

    def write() -> None:
      text = player(self._state, rng_at(*self.address, len(self.builder.turns), "player"))
      stops = self.limits.stop_strings if self.limits else self.spec.env.stop_strings
      tokens.extend(written_action(self.spec.chat, self.builder.context, text, stops)[0])

    if self.guard(write):
      self._finish()
      return
    action = Segment(tuple(tokens[: self.turn_budget]), Origin.DEMONSTRATION, self.builder.context)
    self.step(Sample(action, len(tokens) == len(action.tokens), range(len(action.tokens))))

  def fork(self, address: Address) -> "EpisodeRunner":
    """This copies the episode between turns. The copy's later turns are seeded by `address`.

    The caller must close the copy too. If the environment fails to fork, the copy is a failed
    episode.
    """
    fork = copy.copy(self)
    fork.address, fork._frames = address, list(self._frames)
    fork.inherited, fork._is_open = len(self.turns), False
    fork._copy_turns()

    def copy_state() -> None:
      fork._state, fork._is_open = self.spec.env.fork(self._state), True

    if not fork.episode and fork.guard(copy_state):
      fork._finish()
    return fork

  def so_far(self) -> Episode:
    """This returns the finished episode, or else its turns so far as a truncated one."""
    return self.episode or self.builder.build(StopReason.MAX_TURNS)

  def end_as(self, episode: Episode) -> None:
    """This closes the environment between turns, and makes `episode` the runner's result."""
    self.episode = episode
    self._close()

  def _copy_turns(self) -> None:
    self.builder = self.builder.copy()

  def _close(self) -> None:
    if self._is_open:
      self._is_open = False
      self.guard(lambda: self.spec.env.close(self._state))
      self._state = None

  def guard(self, work: Callable[[], None]) -> Fault | None:
    """This calls `work`, and fails the episode if it raises, even an episode that has ended.

    It returns the episode's first fault, if there has been one.
    """
    fault = attempt(work)
    self._fault = self._fault or fault
    if self._fault and self.episode:
      self.episode = self._fault.apply_to(self.episode)
    return self._fault

  def _score_truncated(self) -> None:
    may_score = self.runs_agent or self.spec.env.supports("score_truncated")
    if may_score and (ending := checked.score_truncated(self.spec.env, self._state)):
      self.builder.add_ending(ending)

  def _progress(self) -> Any:
    known = self.spec.records_progress and self.spec.env.supports("progress")
    return self.spec.env.progress(self._state) if known else None

  def _read_state(self) -> None:
    if self._sets_limits and not self.builder.stop:
      self.limits = checked.turn_limits(self.spec.env, self._state)
    self._render()

  def _render(self) -> None:
    if self._renders:
      frame = str(self.spec.env.render_text(self._state))
      self._frames.append(shorten.to_characters(frame, _MAX_FRAME_CHARACTERS))

  def _finish(self) -> None:
    self._close()
    episode = self.builder.build(self.builder.stop or StopReason.ERROR)
    guided = self.source is Source.GUIDED
    episode = replaced(
      episode,
      turns=self.builder.turns_without_hint() if guided else episode.turns,
      frames=tuple(self._frames),
      source=self.source,
      hint=self.hint,
      inherited=self.inherited,
    )

    def score() -> None:
      if self.spec.reward_terms and not episode.failed and not self._fault:
        rewards = finite({name: term(episode) for name, term in self.spec.reward_terms.items()})
        self.episode = replaced(episode, final_rewards=rewards)

    self.episode = episode
    self.guard(score)
