"""This module divides each step's tasks among the members of a mixture."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

from agentrl_jax.core.records import Group, Task
from agentrl_jax.core.step import Step
from agentrl_jax.envs.mixture import Mixture, by_member
from agentrl_jax.rollout.curriculum import Curriculum

DRAWN = "_drawn"  # The memory holds here a step, and how many tasks each member gave before it.


@dataclasses.dataclass(frozen=True)
class MixedCurriculum:
  """This draws a step's tasks from a curriculum for each member, in the mixture's shares.

  Each member goes on through its own shuffled tasks from where it stopped, whatever its weight
  does. So it repeats none before it has given all the others.
  """

  mixture: Mixture
  members: Mapping[str, Curriculum]
  tasks: int  # A step draws this many.

  def draw(self, step: Step, count: int, *attempt: int) -> list[Task]:
    """This returns a step's tasks. A further round in one step passes its number as `attempt`."""
    return list(map(self.task_at, self.places(step, count, *attempt)))

  def task_at(self, place: Sequence[int]) -> Task:
    """This returns the task of a member, a level and an index."""
    return list(self.members.values())[place[0]].task_at(place[1:])

  def places(self, step: Step, count: int, *attempt: int) -> list[tuple[int, ...]]:
    """This returns the member, the level and the index of each task that `draw` gives."""
    before, counts = self._drawn_before(step), self._counts(step, count, *attempt)
    places = [
      (number, *place)
      for number, (name, member) in enumerate(self.members.items())
      for place in member.places(step, counts[name], *attempt, start=before.get(name, 0))
    ]
    step.rng("order", *attempt).shuffle(places)  # Hosts and transcripts take runs of groups.
    return places

  def observe(self, groups: Sequence[Group], step: Step) -> None:
    """This shows each member's curriculum its groups, and moves on to the next step's tasks."""
    for name, own in by_member(groups).items():
      self.members[name].observe(own, step)
    following = dataclasses.replace(step, number=step.number + 1)
    step.memory[DRAWN] = [following.number, self._drawn_before(following)]
    shares = self.mixture.shares(step.elapsed)
    step.metrics.update({f"member/{name}/share": share for name, share in shares.items()})

  def _counts(self, step: Step, count: int, *attempt: int) -> dict[str, int]:
    """This rounds the shares by systematic sampling, which is unbiased and off by less than 1."""
    shares, offset = self.mixture.shares(step.elapsed), step.rng("members", *attempt).random()
    totals = [0, *itertools.accumulate(shares.values())]
    ends = [min(math.floor(count * total / totals[-1] + offset), count) for total in totals]
    return {name: b - a for name, (a, b) in zip(shares, itertools.pairwise(ends), strict=True)}

  def _drawn_before(self, step: Step) -> dict[str, int]:
    """With staleness, `step` can be ahead of the memory, so the steps between are counted too."""
    first, recorded = step.memory.setdefault(DRAWN, [step.number, {}])
    drawn = dict(recorded)
    for number in range(first, step.number):
      for name, count in self._counts(dataclasses.replace(step, number=number), self.tasks).items():
        drawn[name] = drawn.get(name, 0) + count
    return drawn
