"""This module declares the curriculum, which decides the tasks that RL draws."""

from collections.abc import Iterator, Mapping
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Needs, Part, Slot, nested, when
from agentrl_jax.core.settings import (
  FLAG,
  FRACTION,
  PART,
  Rule,
  Scope,
  Setting,
  integer,
  one_of,
  setting,
)
from agentrl_jax.core.shuffling import MAX_SHUFFLED
from agentrl_jax.envs import Environment
from agentrl_jax.envs.levels import Levels
from agentrl_jax.envs.mixture import members_of, mixture_in, tagged
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.rollout import curriculum
from agentrl_jax.rollout.mixing import MixedCurriculum

PRIORITIES = Slot(
  "none",
  PART,
  "A task with the success rate s is drawn in proportion to 1 - s (`failure`) or s (1 - s).",
  "curriculum.priority",
  takes=("success_rate",),
  switch=True,
  parts={"none": None},
).with_functions("rollout.curriculum", "failure", "variance")
_ADAPTIVE = Setting(
  False,
  FLAG,
  "An easy task gets half a group, and a solved one a turn limit to suit.",
  "curriculum.adaptive",
)
FOCUS = Setting(
  [],
  Rule(
    list,
    "a falling list of positive integers, such as [72, 50, 25]",
    lambda xs: all(map(integer(1).allows, xs)) and xs == sorted(xs, reverse=True),
  ),
  "After an even start, each equal part of the run keeps so many of the least solved tasks.",
  "curriculum.focus",
)


class Focus(Part):
  """This narrows training to the least solved tasks, and gives each a larger group (DRIVE)."""

  section = "curriculum"
  focus: list[int] = FOCUS.field(switch=True)
  repeats: int = setting(8, integer(1), "Such a task's group is this many times as large.")
  needs = Needs(recurring_tasks=True)

  def conflicts(self, parts: Any) -> Iterator[str]:
    if parts.rollout.oversample > 1 or parts.plan.rounds or parts.plan.stepwise:
      yield (
        "curriculum.focus joins groups, which filter.oversample, filter.rounds and "
        "branching.every_turn count or split. Turn those off."
      )


class PerTaskBudgets(Part):
  """This fits a task's group size and turn limit to its earlier results (DART)."""

  on: bool = _ADAPTIVE.field(switch=True)
  needs = Needs(recurring_tasks=True)

  def build(self, resources: LoopResources) -> Any:
    return curriculum.by_record


class Prioritized(Part):
  """This draws each task by a function of its success rate so far."""

  priority: Part = PRIORITIES.field()
  needs = Needs(recurring_tasks=True)

  def build(self, resources: LoopResources) -> Any:
    priority = self.priority.build(resources)
    if not all(0 <= priority(rate) <= 1 for rate in (0.0, 0.5, 1.0)):
      raise InputError("curriculum.priority must map each success rate to a number from 0 to 1.")
    return priority


class LevelSchedule(Part):
  """This says which of the levels in `curriculum.levels` RL trains on, and when it moves up."""

  section, scope = "curriculum", Scope.RL
  schedule: str = setting(
    "easy_to_hard",
    one_of("easy_to_hard", "mixture", "hardest"),
    "RL takes the levels in order, in an even mixture, or only the last.",
    strict=True,
  )
  threshold: float = setting(0.75, FRACTION, "The training success that passes a level.")
  window: int = setting(3, integer(1), "The steps over which a level's success is averaged.")


def _has_levels(values: Mapping[str, Any]) -> bool:
  return any(x.get("curriculum.levels") for x in (values, *values["mixture.members"].values()))


class Curriculum(Part):
  """The curriculum draws each step's tasks, evenly or by their success so far."""

  section = "curriculum"
  pool: int = setting(
    0, integer(0), "RL takes only so many of a simulator's endless tasks, which recur. 0 is all."
  )
  prioritized: Prioritized | None = nested(Prioritized)
  focus: Focus | None = nested(Focus)
  adaptive: bool = _ADAPTIVE.field()
  levels: LevelSchedule | None = when(_has_levels, "curriculum.levels", LevelSchedule).field()

  def tasks_recur(self, env: Environment[Any]) -> bool:
    """This returns whether RL can draw a task of one environment or member more than once."""
    return bool(self.pool) or len(env.tasks("train")) <= MAX_SHUFFLED

  def build(self, resources: LoopResources) -> curriculum.Curriculum | MixedCurriculum:
    members = {name: self._of(name, x, resources) for name, x in members_of(resources.env).items()}
    mixture = mixture_in(resources.env)
    return MixedCurriculum(mixture, members, resources.rollout.tasks) if mixture else members[""]

  def _of(
    self, member: str, env: Environment[Any], resources: LoopResources
  ) -> curriculum.Curriculum:
    levels, pools = self.levels or LevelSchedule(), [env.tasks("train")]
    if isinstance(env, Levels) and levels.schedule != "mixture":
      first = len(env.levels) - 1 if levels.schedule == "hardest" else 0
      pools = [env.tasks_at([level]) for level in range(first, len(env.levels))]
    pools = [x[: self.pool] if self.pool and len(x) > MAX_SHUFFLED else x for x in pools]
    return curriculum.Curriculum(
      [tagged(member, tasks) for tasks in pools] if member else pools,
      levels.threshold,
      levels.window,
      self.prioritized.build(resources) if self.prioritized else None,
      keeps_records=bool(self.prioritized or self.adaptive or self.focus),
      member=member,
      **(vars(self.focus) if self.focus else {}),
    )
