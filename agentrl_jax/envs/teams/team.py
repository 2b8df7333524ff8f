"""This module has the base class of teams, which put several roles around another environment."""

import abc
import contextlib
import dataclasses
import functools
import math
import random
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.faults import finite
from agentrl_jax.core.plugins import name_of
from agentrl_jax.core.records import Feedback, Message, Task, replaced
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.envs import checked
from agentrl_jax.envs.multi_agent import MultiAgentEnvironment
from agentrl_jax.envs.protocol import Environment, Prompt, TurnLimits, reply_of, without_tool_images

Messages = tuple[Message, ...]
Result = TypeVar("Result")

YES, NO = "yes", "no"
LABELS = "labels"  # `imitation.name=labels` reads this entry of a match's last `Feedback.info`.
_TEXT_ONLY = "A team passes only text between its roles, and this environment shows images."
_VERDICT = TurnLimits((YES, NO, YES.title(), NO.title()))


class Request(NamedTuple):
  """A request asks an agent for its next action, and says how the scripted players would act."""

  agent: str
  shown: Prompt  # This is what `observation_for` returns.
  limits: TurnLimits
  oracle: Callable[[], str]
  guess: Callable[[random.Random], str] | None = None  # The random player is otherwise the oracle.


Script = Generator[Request, str, Result]  # It yields requests, and is sent each one's action.


class Attempt(NamedTuple):
  """An attempt is one agent's whole episode of the inner environment."""

  question: str  # This is the inner prompt, without any system message.
  reply: str  # This is the last action.
  last: Feedback
  reward: float
  valid: bool  # The environment understood every action.


@dataclasses.dataclass(eq=False)
class TeamState:
  """This state holds a match's script, which is suspended at its latest request."""

  task: Task
  rng: random.Random  # It is that of the latest turn.
  feedback: Feedback = dataclasses.field(default_factory=Feedback)  # It is for the latest action.
  script: Script[None] = dataclasses.field(init=False)
  request: Request = dataclasses.field(init=False)

  def update(self, **changes: Any) -> None:
    """This changes fields of the feedback for the latest action."""
    self.feedback = replaced(self.feedback, **changes)

  def pay(self, agent: str, reward: float) -> None:
    """This gives an agent a reward, which goes to its own latest turn."""
    self.update(payoffs={**self.feedback.payoffs, agent: reward})

  def log(self, **values: Any) -> None:
    """This adds values to the feedback's `info`."""
    self.update(info={**self.feedback.info, **values})


@dataclasses.dataclass(eq=False)
class Team(MultiAgentEnvironment[TeamState]):
  """A team works on the tasks of an inner environment, `env`.

  A subclass writes a match as a generator, `play`. A generator cannot be copied, so a team has no
  `fork`. A role that judges others is right even in the random player's matches, since the cold
  start would otherwise never show it a wrong solution with its true verdict.
  """

  env: Environment[Any]
  max_turns: int  # An episode of `env` ends after so many turns, and the match goes on.
  instructions: bool

  def __post_init__(self) -> None:
    if self.env.runs_agent(self.env.tasks("train")[0]):
      raise InputError("env.team cannot change the prompts of an agent's program. Unset it.")
    if isinstance(self.env, MultiAgentEnvironment):
      raise InputError(f"This env.team gives out its own roles, and {name_of(self.env)} has some.")
    if self.env.reads_thoughts:
      raise InputError(
        f"{name_of(self.env)} reads thoughts, which a team keeps from other agents. Unset env.team."
      )

  @abc.abstractmethod
  def play(self, state: TeamState) -> Script[None]:
    """This plays a match, and writes rewards and the outcome into the state's feedback."""

  @property
  def syntax(self) -> str:
    """This is the inner environment's syntax of tool calls, if it has one."""
    return self.env.syntax  # type: ignore[attr-defined]

  @functools.cached_property
  def stop_strings(self) -> tuple[str, ...]:  # type: ignore[override]
    return self.env.stop_strings

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return self.env.turns_needed

  def tasks(self, split: str) -> Sequence[Task]:
    return self.env.tasks(split)

  def supports(self, method: str) -> bool:
    inherits = method in ("oracle", "random_action", "gold")
    return self.env.supports(method) if inherits else super().supports(method)

  def gold(self, task: Task) -> str:
    return self.env.gold(task)

  def same_answer(self, task: Task, first: str, second: str) -> bool:
    return self.env.same_answer(task, first, second)

  def start(self, task: Task) -> TeamState:
    state = TeamState(task, rng_at("team", task.id))
    state.script = self.play(state)
    state.request = next(state.script)
    return state

  def next_agent(self, state: TeamState) -> str:
    return state.request.agent

  def observation_for(self, state: TeamState, agent: str) -> Prompt:
    return state.request.shown

  def turn_limits(self, state: TeamState) -> TurnLimits:
    return state.request.limits

  def step(self, state: TeamState, action: str, rng: random.Random) -> tuple[TeamState, Feedback]:
    state.feedback, state.rng = Feedback(), rng
    try:
      state.request = state.script.send(action)
    except StopIteration:
      state.update(done=True)
    return state, state.feedback

  def score_truncated(self, state: TeamState) -> Feedback:
    """The match is played out with empty replies, so that what others have earned still counts."""
    payoffs: dict[str, float] = {}
    while True:
      _, last = self.step(state, "", state.rng)
      payoffs |= {name: payoffs.get(name, 0.0) + x for name, x in last.payoffs.items()}
      if last.done:
        return Feedback(
          success=last.success, answer=last.answer, payoffs=payoffs, winners=last.winners
        )

  def close(self, state: TeamState) -> None:
    state.script.close()

  def oracle(self, state: TeamState) -> str:
    return state.request.oracle()

  def random_action(self, state: TeamState, rng: random.Random) -> str:
    return state.request.guess(rng) if state.request.guess else state.request.oracle()

  def attempt(
    self, state: TeamState, agent: str, edit: Callable[[Messages], Messages] = lambda same: same
  ) -> Script[Attempt]:
    """This lets an agent play an episode of `env`, from an edited prompt. It pays no reward."""
    with opened(self.env, state.task) as episode:
      shown: Prompt = edit(episode.prompt)
      reward, valid = 0.0, True
      for _ in range(self.max_turns):
        action = yield episode.request(agent, shown)
        last, shown = episode.step(action, state.rng), ""
        reward, valid = reward + total(last), valid and last.valid
        state.feedback = replaced(last, reward=0.0, done=False, success=False, truncated=False)
        if last.done:
          break
      else:
        if ending := checked.score_truncated(self.env, episode.state):
          last, reward = ending, reward + total(ending)
    return Attempt(text_of(episode.prompt), action.strip(), last, reward, valid)


@dataclasses.dataclass
class InnerEpisode:
  """An inner episode holds the prompt and the current state of the environment that a team has."""

  env: Environment[Any]
  state: Any
  prompt: Messages

  def __post_init__(self) -> None:
    if any(message.images for message in self.prompt):
      self.env.close(self.state)
      raise InputError(_TEXT_ONLY)

  def request(self, agent: str, shown: Prompt) -> Request:
    """This asks an agent for the episode's next action."""
    env, state = self.env, self.state
    oracle, at_random = (functools.partial(x, state) for x in (env.oracle, env.random_action))
    return Request(agent, shown, env.turn_limits(state), oracle, at_random)

  def step(self, action: str, rng: random.Random) -> Feedback:
    """This applies an action, and returns its checked feedback."""
    self.state, feedback = checked.step(self.env, self.state, action, rng)
    if (feedback := without_tool_images(feedback)).images:
      raise InputError(_TEXT_ONLY)
    return feedback


@contextlib.contextmanager
def opened(env: Environment[Any], task: Task) -> Iterator[InnerEpisode]:
  """This starts an episode, and closes it on exit, also if the match is abandoned."""
  episode = InnerEpisode(env, *checked.reset(env, task))
  try:
    yield episode
  finally:
    env.close(episode.state)


def chance_of_yes(
  state: TeamState, agent: str, shown: Prompt, demonstrated: Callable[[random.Random], bool]
) -> Script[float]:
  """This asks an agent for a verdict, and returns the probability that it gave to "yes".

  That is p after a sampled "yes" and 1 - p after a "no", where p is the word's probability. A
  script or an endpoint has p = 1. So has another spelling, such as "No", since the rest of its
  probability may belong to "no". Any other reply counts as 0.
  """

  def scripted(rng: random.Random) -> str:
    return YES if demonstrated(rng) else NO

  action = yield Request(agent, shown, _VERDICT, lambda: scripted(state.rng), scripted)
  logprobs = getattr(getattr(action, "segment", None), "logprobs", ())
  word = reply_of(action).lower()
  chance = math.exp(logprobs[-1]) if logprobs and action.endswith(word) else 1.0
  state.update(valid=word in (YES, NO))
  return {YES: chance, NO: 1 - chance}.get(word, 0.0)


def total(feedback: Feedback) -> float:
  """This returns the sum of a feedback's reward parts, which must be finite."""
  return sum(finite(feedback.reward_parts).values())


def text_of(prompt: Messages) -> str:
  """This returns a prompt's text, without any system message."""
  return "\n".join(message.content for message in prompt if message.role != "system").strip()


def appended(text: str, prompt: Messages) -> Messages:
  """This adds text to the end of a prompt's last message."""
  return (*prompt[:-1], dataclasses.replace(prompt[-1], content=prompt[-1].content + text))
