"""This module draws the tasks of each RL step, and keeps a record of their success."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence

from agentrl_jax.core.records import Episode, Group, Source, Task
from agentrl_jax.core.shuffling import batch_at
from agentrl_jax.core.step import Step
from agentrl_jax.envs.levels import LEVEL
from agentrl_jax.rollout.requests import GroupRequest

PROGRESS = "_level", "_recent", "_record"  # The memory holds what it has learnt under these names,
OFFSET = "_offset"  # and here how many more tasks earlier phases drew than this one's count gives.
_LEAST_PRIORITY = 0.05  # Every task keeps some chance of being drawn.
_UNSEEN = 0.5, 0  # A record holds a task's success rate, and the turns of its longest success.
_EASY = 0.6  # DART counts a task as easy above this success rate.


def failure(success_rate: float) -> float:
  """This priority favours the tasks that fail most often."""
  return 1 - success_rate


def variance(success_rate: float) -> float:
  """This priority favours the tasks whose outcome varies most."""
  return 4 * success_rate * (1 - success_rate)


@dataclasses.dataclass(frozen=True)
class Curriculum:
  """A curriculum draws tasks from its current level, evenly or by a priority.

  It moves up a level once the mean success over `window` steps reaches `threshold`. SATURN (Liu et
  al. 2025) measures that success on further rollouts, whereas this takes training's own.
  """

  levels: Sequence[Sequence[Task]]
  threshold: float = 1.0
  window: int = 1
  priority: Callable[[float], float] | None = None  # It maps a success rate to a value up to 1.
  keeps_records: bool = False
  member: str = ""  # Each member of a mixture has its own draws, level and metric, by this name.
  focus: Sequence[int] = ()  # Each later part of the run keeps so many of the least solved tasks,
  repeats: int = 1  # and a step draws each of its tasks this many times.

  def draw(self, step: Step, count: int, *attempt: int) -> list[Task]:
    """This returns a step's tasks. A further round in one step passes its number as `attempt`."""
    return list(map(self.task_at, self.places(step, count, *attempt)))

  def task_at(self, place: Sequence[int]) -> Task:
    """This returns the task at a level and an index."""
    return self.levels[place[0]][place[1]]

  def places(
    self, step: Step, count: int, *attempt: int, start: int | None = None
  ) -> list[tuple[int, ...]]:
    """This returns the level and the index of each task that `draw` gives.

    `start` is the number of tasks that earlier steps drew, if that was not `count` in each.
    """
    tasks, name = self.levels[level := step.memory.get(self._own("_level"), 0)], self._own("tasks")
    if stage := min(step.elapsed * (len(self.focus) + 1) // step.total, len(self.focus)):
      kept = self._hardest(level, stage, step)
      order = step.rng(name, *attempt).sample(kept, len(kept))
      return [(level, order[n // self.repeats % len(order)]) for n in range(count)]
    if not self.priority:
      batch = functools.partial(batch_at, range(len(tasks)), address=(step.seed, name, *attempt))
      if start is None and not attempt and (offset := step.memory.get(OFFSET)):
        start = (step.number - 1) * count + offset
      if start is None:
        return [(level, index) for index in batch(step.number, count)]
      return [(level, *batch(start + number, 1)) for number in range(1, count + 1)]
    rng, drawn = step.rng(name, *attempt), list[tuple[int, ...]]()
    while len(drawn) < count:  # Rejection sampling never has to look at all the tasks.
      index = rng.randrange(len(tasks))
      rate, _ = step.recall("_record", tasks[index], _UNSEEN)
      if rng.random() < max(self.priority(rate), _LEAST_PRIORITY):
        drawn.append((level, index))
    return drawn

  def observe(self, groups: Sequence[Group], step: Step) -> None:
    """This updates the tasks' records and the level in `step.memory`, from a step's groups."""
    own = [[e for e in group.scored if e.source is Source.OWN] for group in groups]
    for episodes in filter(None, own) if self.keeps_records else ():
      _record(episodes, step)
    if len(self.levels) > 1:
      outcomes = [episode.success for episodes in own for episode in episodes]
      self._promote(min(group.task.data[LEVEL] for group in groups), outcomes, step)

  def _hardest(self, level: int, stage: int, step: Step) -> list[int]:
    """This returns the indices of a stage's tasks, which it chooses once from the last stage's."""
    tasks, name = self.levels[level], self._own("_focus")
    place, kept = step.memory.get(name, (None, None))
    if place != [level, stage]:
      known = kept if place and place[0] == level else range(len(tasks))
      ranked = sorted(known, key=lambda index: step.recall("_record", tasks[index], _UNSEEN)[0])
      step.memory[name] = [[level, stage], kept := ranked[: self.focus[stage - 1]]]
    step.metrics[f"member/{self.member}/" * bool(self.member) + "curriculum/tasks"] = len(kept)
    return list(kept)

  def _promote(self, played: int, outcomes: Sequence[bool], step: Step) -> None:
    """This records a step's success at the level `played`, and moves up if that is mastered.

    With staleness or partial rollouts, `played` may be an earlier level, which does not count.
    """
    level = step.memory.get(self._own("_level"), 0)
    recent = step.memory.get(self._own("_recent"), [])
    if played == level and outcomes:
      recent = [*recent, statistics.fmean(outcomes)][-self.window :]
    mastered = len(recent) == self.window and statistics.fmean(recent) >= self.threshold
    if mastered and level + 1 < len(self.levels):
      level, recent = level + 1, []
    step.memory.update({self._own("_level"): level, self._own("_recent"): recent})
    step.metrics[f"member/{self.member}/" * bool(self.member) + "curriculum/level"] = played

  def _own(self, name: str) -> str:
    return f"{name}/{self.member}" if self.member else name


def _record(episodes: Sequence[Episode], step: Step) -> None:
  """This updates a task's record. Its rate is a moving average, with weight 1/2 on this group."""
  rate, longest = step.recall("_record", task := episodes[0].task, _UNSEEN)
  rate = (rate + statistics.fmean(episode.success for episode in episodes)) / 2
  longest = max([longest, *(len(episode.turns) for episode in episodes if episode.success)])
  step.note("_record", task, (rate, longest))


def by_record(request: GroupRequest, step: Step) -> GroupRequest:
  """This halves an easy task's group, and allows one turn more than its longest success (DART)."""
  rate, longest = step.recall("_record", request.task, _UNSEEN)
  size = max(len(request.episodes) // 2, 2) if rate > _EASY else len(request.episodes)
  episodes = request.episodes[:size]
  return request.with_episodes(e.with_turns(longest + 1) if longest else e for e in episodes)
