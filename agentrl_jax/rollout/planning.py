"""This module turns a step into requests for its groups of episodes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from agentrl_jax.core.records import Task
from agentrl_jax.core.seeding import Address
from agentrl_jax.core.step import Step
from agentrl_jax.rollout.context import Strategy
from agentrl_jax.rollout.curriculum import Curriculum
from agentrl_jax.rollout.mixing import MixedCurriculum
from agentrl_jax.rollout.requests import EpisodeRequest, GroupRequest, RequestTransform


@dataclasses.dataclass(frozen=True)
class RolloutPlan:
  """A rollout plan says which tasks a step draws, and how each task's episodes are sampled."""

  curriculum: Curriculum | MixedCurriculum
  tasks: int
  episodes: tuple[EpisodeRequest, ...]  # Each group starts with these.
  transforms: Sequence[RequestTransform]  # These then change a group's size, limits or hints.
  strategy: Strategy
  rounds: int  # A step draws up to this many times to find `tasks` informative groups.
  partial_tasks: int = 0  # With partial rollouts, so many more groups than `tasks` are in flight,
  partial_steps: int = 0  # and each is left out of at most this many batches.
  # This gives each role's player, for a task and the index of its group.
  players: Callable[[Task, int, Step], Mapping[str, str]] = lambda task, index, step: {}
  slices: int = 0  # With partial updates, a rollout lasts so many steps,
  shuffles: bool = False  # and the finished episodes of its blocks may be shuffled between them.

  def requests(self, step: Step, *attempt: int) -> list[GroupRequest]:
    """This returns a step's requests. Each round after its first passes its number as `attempt`."""
    planned = []
    for index, task in enumerate(self.curriculum.draw(step, self.tasks, *attempt)):
      address: Address = step.seed, "train", step.number, *attempt, index
      players = self.players(task, index, step)
      request = GroupRequest(address, task, self.episodes, players, step.progress)
      for transform in self.transforms:
        request = transform(request, step)
      planned.append(request)
    return planned
