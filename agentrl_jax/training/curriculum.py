"""Which tasks RL draws from, as it goes."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from agentrl_jax.envs import Environment
from agentrl_jax.envs.levels import LEVEL, Levels
from agentrl_jax.records import Group, Task


class Curriculum:
  """All of the environment's training tasks, throughout."""

  def __init__(self, tasks: Sequence[Task]) -> None:
    self.tasks = tasks

  def observe(self, groups: Sequence[Group]) -> dict[str, float]:
    """Takes note of a step's episodes, and returns metrics."""
    return {}

  def state(self) -> dict[str, Any]:
    """Plain values, for a checkpoint."""
    return {}

  def restore(self, state: Mapping[str, Any]) -> None:
    pass


@dataclasses.dataclass
class EasyToHard(Curriculum):
  """Moves up a level once mean success over `window` steps on it reaches `threshold`.

  SATURN (Liu et al. 2025) measures success on further rollouts. Training's own cost nothing.
  """

  env: Levels
  threshold: float
  window: int
  level: int = 0
  recent: Sequence[float] = ()

  @property
  def tasks(self) -> Sequence[Task]:  # type: ignore[override]
    return self.env.tasks_at([self.level])

  def observe(self, groups: Sequence[Group]) -> dict[str, float]:
    level = groups[0].task.data[LEVEL]  # With staleness it may be an earlier one.
    outcomes = [e.success for group in groups for e in group.episodes if not e.failed]
    if level == self.level and outcomes:
      self.recent = [*self.recent, statistics.fmean(outcomes)][-self.window :]
    mastered = len(self.recent) == self.window and statistics.fmean(self.recent) >= self.threshold
    if mastered and self.level + 1 < len(self.env.levels):
      self.level, self.recent = self.level + 1, ()
    return {"curriculum/level": level}

  def state(self) -> dict[str, Any]:
    return {"level": self.level, "recent": self.recent}

  def restore(self, state: Mapping[str, Any]) -> None:
    self.level, self.recent = state["level"], state["recent"]


def choose_curriculum(settings: ConfigDict, env: Environment[Any]) -> Curriculum:
  if not isinstance(env, Levels) or settings.schedule == "mixture":
    return Curriculum(env.tasks("train"))
  if settings.schedule == "hardest":
    return Curriculum(env.tasks_at([len(env.levels) - 1]))
  return EasyToHard(env, settings.threshold, settings.window)
