"""This module adds successes to groups: the oracle's, or earlier ones from a replay buffer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from agentrl_jax.core.faults import if_possible
from agentrl_jax.core.records import Episode, Group, Source, Task
from agentrl_jax.core.serialization import episode_from_json, episode_to_json, forget_unused_images
from agentrl_jax.core.step import Step


def with_demonstrations(
  expert: Callable[[Task], Episode], groups: Sequence[Group], step: Step
) -> list[Group]:
  """This stage adds the oracle's episode to each group, unless that fails."""

  def joined(group: Group) -> Group:
    if not group.scored:
      return group
    shown = if_possible(functools.partial(expert, group.task), step.metrics)
    added = [dataclasses.replace(shown, source=Source.OFFLINE)] if shown and shown.success else []
    return dataclasses.replace(group, episodes=(*group.episodes, *added))

  return list(map(joined, groups))


@dataclasses.dataclass(frozen=True)
class ReplaySuccesses:
  """This stage adds an earlier success of the task to a group that has none (Lu et al. 2025)."""

  per_task: int  # The buffer keeps this many of a task's newest successes,
  capacity: int  # and this many in all, from the tasks that were solved most recently.
  expert: Callable[[Task], Episode] | None = None  # It solves a task with none stored (DART).

  def __call__(self, groups: Sequence[Group], step: Step) -> list[Group]:
    groups = [self._with_replay(index, group, step) for index, group in enumerate(groups)]
    forget_unused_images(step.memory)
    return groups

  def _with_replay(self, index: int, group: Group, step: Step) -> Group:
    task, kept = group.task, step.recall("_replay", group.task, [])
    won = [e for e in group.scored if e.success and e.source is not Source.CLOSED_BOOK]
    unsolved = bool(group.scored) and not any(episode.success for episode in group.scored)
    if unsolved and not kept and self.expert:
      demonstration = if_possible(functools.partial(self.expert, task), step.metrics)
      won = [demonstration] if demonstration and demonstration.success else []
    if won:
      new = (episode_to_json(episode, step.memory) for episode in won[-self.per_task :])
      kept = [*kept, *new][-self.per_task :]
      step.note("_replay", task, kept, self.capacity // self.per_task)
    if not unsolved or not kept:
      return group
    earlier = episode_from_json(step.rng("replay", index).choice(kept), task, step.memory)
    return dataclasses.replace(group, episodes=(*group.episodes, earlier))
