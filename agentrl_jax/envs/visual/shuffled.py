"""This module is the control for a visual task, in which the policy sees another task's images."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import Image
from agentrl_jax.core.records import Feedback, Message, Task, ToolCall
from agentrl_jax.core.seeding import seed_at
from agentrl_jax.core.settings import FLAG, setting
from agentrl_jax.envs import checked
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.envs.protocol import Environment, Player, Prompt
from agentrl_jax.envs.wrappers import Wrapper

Shown = TypeVar("Shown", Message, Feedback, ToolCall)


class Pair(NamedTuple):
  """A pair holds an episode's state, and that of the other episode whose images it shows."""

  own: Any
  other: Any
  images: Sequence[Image]  # These are the latest that the other episode has shown.
  is_other_done: bool = False


@dataclasses.dataclass(frozen=True)
class ShuffledImages(Wrapper[Pair]):
  """This wrapper makes the same actions in another training task, and shows that one's images.

  So the images look as usual, and say nothing about the task. Every tool runs twice.
  """

  env: Environment[Any]
  shuffled: bool = setting(
    False,
    FLAG,
    "As a control, every image is replaced by one of another task.",
    "env.shuffled_images",
    switch=True,
  )

  def __post_init__(self) -> None:
    tasks = self.env.tasks("train")
    if roles_of(self.env) or self.env.runs_agent(tasks[0]) or len(tasks) < 2:
      raise InputError(
        "env.shuffled_images needs two tasks or more, and neither roles nor an agent."
      )

  def _inner(self, state: Pair) -> tuple[Environment[Any], Any]:
    return self.env, state.own

  def reset(self, task: Task) -> tuple[Pair, Prompt]:
    tasks = self.env.tasks("train")
    index = seed_at("shuffled", task.id) % len(tasks)
    other, theirs = checked.reset(self.env, tasks[index - (tasks[index].id == task.id)])
    own, prompt = checked.reset(self.env, task)
    images = [image for message in theirs for image in message.images]
    supply = itertools.cycle(images)
    return Pair(own, other, images), [_with_images(message, supply) for message in prompt]

  def step(self, state: Pair, action: str, rng: random.Random) -> tuple[Pair, Feedback]:
    own, feedback = checked.step(self.env, state.own, action, rng)
    state = state._replace(own=own)
    if not state.is_other_done:
      other, theirs = checked.step(self.env, state.other, action, rng)
      images = [*theirs.images, *(x for each in theirs.context or () for x in each.images)]
      state = Pair(own, other, images or state.images, theirs.done)
    feedback = _with_images(feedback, supply := itertools.cycle(state.images))
    context = feedback.context and tuple(_with_images(x, supply) for x in feedback.context)
    supply = itertools.cycle(feedback.images or state.images)
    calls = tuple(_with_images(call, supply) for call in feedback.calls)
    return state, dataclasses.replace(feedback, context=context, calls=calls)

  def fork(self, state: Pair) -> Pair:
    return state._replace(own=self.env.fork(state.own), other=self.env.fork(state.other))

  def close(self, state: Pair) -> None:
    try:
      self.env.close(state.own)
    finally:
      self.env.close(state.other)

  def baselines(self) -> Mapping[str, Player]:
    return {}


def _with_images(shown: Shown, supply: Iterator[Image]) -> Shown:
  """If the other episode has shown no image yet, a black one stands in."""
  images = [next(supply, None) or Image.of(0 * image.pixels) for image in shown.images]
  return dataclasses.replace(shown, images=images)
