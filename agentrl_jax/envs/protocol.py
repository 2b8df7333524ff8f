"""What an environment implements."""

import abc
import random
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, overload

from agentrl_jax.records import Feedback, Message, Task
from agentrl_jax.seeding import seed_at

State = TypeVar("State")
Prompt = str | Sequence[Message]


class Environment(abc.ABC, Generic[State]):
  """Subclasses write `reset` and `step`; the rest is optional.

  One instance serves many episodes at once, so an episode's data belongs in its state.
  """

  stop_strings: tuple[str, ...] = ()  # A turn ends after one of these, or at an end token.

  def tasks(self, split: str) -> Sequence[Task]:
    """The tasks of "train" or "eval". By default, a billion seeds for each."""
    return GeneratedTasks(split)

  @abc.abstractmethod
  def reset(self, task: Task) -> tuple[State, Prompt]:
    """Starts an episode. Build the world from `task` alone, so that a group shares it."""

  @abc.abstractmethod
  def step(self, state: State, action: str, rng: random.Random) -> tuple[State, Feedback]:
    """Applies the policy's text, whatever it says. `rng` is this turn's own luck."""

  def close(self, state: State) -> None:
    """Called once for every episode that started, however it ended."""

  def fork(self, state: State) -> State:
    """A state that goes on independently of the original."""
    raise NotImplementedError(f"{type(self).__name__} has no `fork` method")

  def oracle(self, state: State) -> str:
    """The action of an expert, who may know what the policy cannot see."""
    raise NotImplementedError(f"{type(self).__name__} has no `oracle` method")

  def random_action(self, state: State, rng: random.Random) -> str:
    """A well-formed action chosen without skill."""
    raise NotImplementedError(f"{type(self).__name__} has no `random_action` method")


def implements(env: Environment[Any], method: str) -> bool:
  """Whether an environment supplies `fork`, `oracle` or `random_action`."""
  return getattr(type(env), method) is not getattr(Environment, method)


class GeneratedTasks(Sequence[Task]):
  """Tasks that are only seeds: even for training, odd for evaluation."""

  def __init__(self, split: str, indices: range = range(10**9)) -> None:
    self._split, self._indices = split, indices

  def __len__(self) -> int:
    return len(self._indices)

  @overload
  def __getitem__(self, index: int) -> Task: ...
  @overload
  def __getitem__(self, index: slice) -> "GeneratedTasks": ...
  def __getitem__(self, index: int | slice) -> "Task | GeneratedTasks":
    if isinstance(index, slice):
      return GeneratedTasks(self._split, self._indices[index])
    number = self._indices[index]
    seed = 2 * number + (self._split != "train")
    return Task(f"{self._split}-{number}", seed, {"split": self._split})


def belongs_to(task: Task, world: str) -> bool:
  """Keeps a fifth of all worlds for evaluation, for generators that may repeat themselves."""
  return (seed_at(world) % 5 == 0) == (task.data.get("split") == "eval")


def opening(text: str, instructions: str | None) -> Prompt:
  return [Message("system", instructions), Message("user", text)] if instructions else text
