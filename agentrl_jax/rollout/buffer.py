"""This module keeps a replay buffer of recent groups, in a text form that a checkpoint can hold."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.core.records import Episode, Group, Task, replaced
from agentrl_jax.core.serialization import (
  IMAGES,
  episode_from_json,
  episode_to_json,
  forget_unused_images,
)
from agentrl_jax.core.step import Step


@dataclasses.dataclass(frozen=True)
class ReplayBuffer:
  """This stage adds groups of earlier steps to a step's own, drawn evenly without replacement.

  They keep the rewards that they had, and of their tasks only the ids and seeds.
  """

  groups: int  # A step gains this many, once the buffer has them.
  capacity: int  # The oldest groups leave once it holds more episodes than this.

  def __call__(self, groups: Sequence[Group], step: Step) -> list[Group]:
    kept = step.memory.get("_buffer", [])
    drawn = step.rng("buffer").sample(kept, min(self.groups, len(kept)))
    kept = kept + [
      [str(group.task.id), group.task.seed, [_stored(each, step) for each in group.scored]]
      for group in groups
      if group.scored
    ]
    size = sum(len(texts) for *_, texts in kept)
    while size > self.capacity:
      size -= len(kept.pop(0)[-1])
    step.memory["_buffer"], step.metrics["replay/buffer"] = kept, size
    read = functools.partial(_group, step.memory) if IMAGES in step.memory else _group_of_text
    replayed = [read(name, seed, *texts) for name, seed, texts in drawn]
    forget_unused_images(step.memory)
    return [*groups, *replayed]


def _stored(episode: Episode, step: Step) -> str:
  """The stored form has no `shaping`, so that joins the other rewards."""
  rewards = dict(episode.final_rewards)
  rewards |= {name: rewards.get(name, 0.0) + x for name, x in episode.shaping.items()}
  return episode_to_json(replaced(episode, final_rewards=rewards), step.memory)


def _group(memory: Mapping[str, Any], name: str, seed: int, *texts: str) -> Group:
  task = Task(name, seed)
  return Group(task, tuple(episode_from_json(text, task, memory) for text in texts))


_group_of_text = functools.lru_cache(maxsize=2048)(functools.partial(_group, {}))
