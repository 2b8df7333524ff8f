"""This module defines the interface that an environment implements, and helpers for writing one."""

import abc
import dataclasses
import functools
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from agentrl_jax.core import aliases
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.faults import finite
from agentrl_jax.core.records import (
  IMAGE_MARK,
  Criterion,
  Feedback,
  Message,
  Segment,
  Task,
  ToolCall,
  marked_text,
  replaced,
)
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.rewards.answers import unmarked
from agentrl_jax.rewards.mathematics import canonical
from agentrl_jax.text.chat import ChatFormat
from agentrl_jax.text.thoughts import OPEN, without_thoughts

State = TypeVar("State")
World = TypeVar("World")
Prompt = str | Sequence[Message]
Player = Callable[[Any, random.Random], str]  # It chooses an action for a state, without a model.

SHAPING = "progress"  # The reward part of this name only guides, and is not the task's own reward.
_MAX_DRAWS = 10_000


class TurnLimits(NamedTuple):
  """These limits end the policy's next turn, as an end token and the run's own limits also do."""

  stop_strings: tuple[str, ...] = ()
  max_tokens: int = 0  # A turn that is cut here does not end the episode. 0 is no limit.
  any_order: bool = False  # The turn's seed comes from its context, and not from its number.


class SampledAction(str):
  """An agent's `step` gets this text, which also holds what an API's reply must report."""

  chat: ChatFormat
  segment: Segment
  stopped: bool  # It is false if the action ran out of tokens.


class ContextFormat(Protocol):
  """A context format turns messages into tokens. A `ChatFormat` is one."""

  def prompt(self, messages: Sequence[Message]) -> list[int]:
    """This returns the tokens of the messages that open a context."""

  def follow_ups(
    self, messages: Sequence[Message], closed: bool, reply: str, system: Message | None
  ) -> list[int]:
    """This returns the tokens of messages after a `reply`, which an end token may have `closed`."""


@aliases.old_methods
class Environment(abc.ABC, Generic[State]):
  """An environment gives the policy a prompt, and answers each action with text and a reward.

  A subclass must define `reset` and `step`, and the other methods are optional. One instance serves
  many episodes at once, so an episode's data belongs in its state.
  """

  stop_strings: tuple[str, ...] = ()  # A turn ends after one of these, or at an end token.
  turns_needed: int = 1  # A run whose `rollout.max_turns` is lower than this is refused.
  reads_thoughts: bool = False  # If true, `step` gets a reply with its `<think>` blocks.

  def tasks(self, split: str) -> Sequence[Task]:
    """This returns the tasks of the split "train" or "eval".

    By default each split has a billion tasks, which differ only in their seeds.
    """
    return LazyTasks(functools.partial(_seeded_task, split), range(10**9))

  @abc.abstractmethod
  def reset(self, task: Task) -> tuple[State, Prompt]:
    """This starts an episode, and returns its first state and its prompt.

    Build the world from `task` alone, so that all the episodes of a group get the same one.
    """

  @abc.abstractmethod
  def step(self, state: State, action: str, rng: random.Random) -> tuple[State, Feedback]:
    """This applies an action, and returns the next state and the feedback.

    `action` is the policy's text after any thought, and can be anything. It is empty if the reply
    ended inside a thought. Draw the turn's random numbers from `rng`.
    """

  def close(self, state: State) -> None:
    """This releases what a state holds.

    It is called once for every episode that started, however the episode ended.
    """

  def fork(self, state: State) -> State:
    """This returns a copy of a state that can continue independently of the original.

    Branching rollouts, Monte Carlo labels and tree search need it.
    """
    raise NotImplementedError(f"{type(self).__name__} has no `fork` method")

  def turn_limits(self, state: State) -> TurnLimits:
    """This returns what ends the turn that the policy takes in a state.

    By default that is `stop_strings`, which written demonstrations follow in any case.
    """
    return TurnLimits(tuple(self.stop_strings))

  def score_truncated(self, state: State) -> Feedback | None:
    """This may score an episode that ran out of turns or tokens before it was done.

    The last turn gains the result's reward, and takes its `done`, `success` and `answer`.
    """
    return None

  def runs_agent(self, task: Task) -> bool:
    """This says whether a program of the user's drives a task's episodes, and has side effects.

    Such episodes each get a thread, and are not played for a tokenizer or for checks.
    """
    return False

  def context_format(self, task: Task, chat: ChatFormat) -> ContextFormat:
    """This returns what tokenizes a task's prompt and each `Feedback.context`.

    By default that is the model's chat format. Under any other, no message is shortened.
    """
    return chat

  def oracle(self, state: State) -> str:
    """This returns the action of an expert, who may know what the policy cannot see."""
    raise NotImplementedError(f"{type(self).__name__} has no `oracle` method")

  def random_action(self, state: State, rng: random.Random) -> str:
    """This returns a well-formed action that is chosen without skill."""
    raise NotImplementedError(f"{type(self).__name__} has no `random_action` method")

  def optimal_value(self, state: State) -> float:
    """This returns the oracle's expected reward from this state on, without any shaping.

    The shaping is the reward part called "progress".
    """
    raise NotImplementedError(f"{type(self).__name__} has no `optimal_value` method")

  def progress(self, state: State) -> float:
    """This returns a number that rises with each step toward success.

    It is used to evaluate PRMs, which never see it.
    """
    raise NotImplementedError(f"{type(self).__name__} has no `progress` method")

  def gold(self, task: Task) -> str:
    """This returns the task's right answer, for the PRMs and reward terms that read it."""
    raise NotImplementedError(f"{type(self).__name__} has no `gold` method")

  def same_answer(self, task: Task, first: str, second: str) -> bool:
    """This says whether two values of `Feedback.answer` count as one in a majority vote.

    By default they must be equal except for case, spacing and how a number is written.
    """
    return canonical(first) == canonical(second)

  def rubric(self, task: Task) -> Sequence[Criterion]:
    """This returns the criteria of a good episode, which a method can reward or give as hints."""
    raise NotImplementedError(f"{type(self).__name__} has no `rubric` method")

  def render_text(self, state: State) -> str:
    """This draws the state for the report, as rows of symbols with spaces between them."""
    raise NotImplementedError(f"{type(self).__name__} has no `render_text` method")

  def baselines(self) -> Mapping[str, Player]:
    """This returns, by name, scripted players to compare with, who know no more than the policy."""
    return {}

  def supports(self, method: str) -> bool:
    """This says whether an optional method, such as "fork" or "oracle", can be called.

    By default a method is supported if the subclass overrides it.
    """
    method = aliases.current(method)
    own = getattr(type(self), method) is not getattr(Environment, method)
    return own and callable(getattr(self, method))


class Simulator(Environment[State]):
  """A simulator never changes a state in place, so an episode's state is its own fork."""

  def fork(self, state: State) -> State:
    return state


def players(env: Environment[Any]) -> dict[str, Player]:
  """This returns, by name, the random player, baselines and oracle that an environment has."""
  known: dict[str, Player] = {"random": env.random_action} if env.supports("random_action") else {}
  known |= env.baselines()
  if env.supports("oracle"):
    known["oracle"] = lambda state, _: env.oracle(state)
  return known


@dataclasses.dataclass(frozen=True)
class LazyTasks(Sequence[Task]):
  """This sequence makes a task from each of its indices, when that task is read."""

  make: Callable[[int], Task]
  indices: range

  def __len__(self) -> int:
    return len(self.indices)

  def __getitem__(self, index: int | slice) -> Any:
    chosen = self.indices[index]
    return LazyTasks(self.make, chosen) if isinstance(chosen, range) else self.make(chosen)


def _seeded_task(split: str, number: int) -> Task:
  """This makes a task whose seed is even for training and odd for evaluation."""
  return Task(f"{split}-{number}", 2 * number + (split != "train"), {"split": split})


def draw_world(
  task: Task,
  generate: Callable[[random.Random], World | None],
  identity: Callable[[World], str | None],
) -> World:
  """This generates random worlds from the task's seed until one belongs to the task's split.

  A fifth of all identities are held out for evaluation. `generate` returns None to reject a draw,
  and `identity` returns None for a world that either split may have.
  """
  rng, held_out = random.Random(task.seed), task.data.get("split") == "eval"
  for _ in range(_MAX_DRAWS):
    world = generate(rng)
    if world is None:
      continue
    if (name := identity(world)) is None or (seed_at(name) % 5 == 0) == held_out:
      return world
  raise InputError(
    "The environment's settings allow too few different tasks to hold some out. Choose larger ones."
  )


def chat_prompt(text: str, instructions: str | None) -> tuple[Message, ...]:
  """This returns a prompt with any instructions as a system message, and then the user's text."""
  user = Message("user", text)
  return (Message("system", instructions), user) if instructions else (user,)


def action_for(
  env: Environment[Any], prompt: Sequence[Message], reply: str, *, thinks: bool = False
) -> str:
  """This returns what `step` gets of a reply, which is all but its thoughts.

  Unless the model `thinks` by itself, a prompt that mentions `<think>` has asked for the thoughts,
  and its environment gets them as one that `reads_thoughts` does.
  """
  if not isinstance(reply, str):  # `checked.step` says which method gave it.
    return reply
  if (plain := without_thoughts(reply)) == reply or env.reads_thoughts:
    return reply
  return reply if not thinks and any(OPEN in message.content for message in prompt) else plain


def with_results(calls: Sequence[ToolCall], messages: Sequence[Message]) -> tuple[ToolCall, ...]:
  """This gives calls their results, if the messages hold one for each."""
  results = [message for message in messages if message.role == "tool"]
  if len(results) != len(calls):
    return tuple(calls)
  pairs = zip(calls, results, strict=True)
  return tuple(replaced(call, result=x.content, images=x.images) for call, x in pairs)


def without_tool_images(feedback: Feedback) -> Feedback:
  """This writes [image] for each that a tool returned, as MCP servers do beside their text."""
  if not (feedback.images and feedback.calls):
    return feedback
  _warn_of_unseen_images()
  text = marked_text(feedback).replace(IMAGE_MARK, "[image]")
  return replaced(feedback, observation=text, images=())


@functools.cache
def _warn_of_unseen_images() -> None:
  logging.getLogger(__name__).warning(
    'A tool returned an image, and this policy or team reads only text, so it is shown "[image]".'
  )


def with_ending(last: Feedback, ending: Feedback | None) -> Feedback:
  """This adds any result of `score_truncated` to the last turn's feedback."""
  if not ending:
    return last
  reward, added = dict(last.reward_parts), finite(ending.reward_parts)
  reward |= {name: reward.get(name, 0) + x for name, x in added.items()}
  return replaced(
    last, reward=reward, done=ending.done, success=ending.success, answer=ending.answer
  )


def reply_of(action: str) -> str:
  """This returns what an action marks as its answer, or else all of it but its thoughts."""
  return unmarked(without_thoughts(action))
