"""This module describes what to sample for a task, and changes its turn limits, size and hints."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from agentrl_jax.core.faults import if_possible
from agentrl_jax.core.records import Criterion, Group, Rubric, Source, Task
from agentrl_jax.core.seeding import Address
from agentrl_jax.core.step import Step
from agentrl_jax.rollout.episode import Budgets, Recall

_CLOSED_BOOK_RATE = "_closed_book_rate"
_FADE_RATE = 125  # This is the steepness of RuscaRL's sigmoid, as that method is launched.


@dataclasses.dataclass(frozen=True)
class EpisodeRequest:
  """An episode request gives one episode's limits, and any hint to add to its prompt."""

  budgets: Budgets
  source: Source = Source.OWN
  hint: str = ""

  def with_turns(self, turns: int) -> "EpisodeRequest":
    """This returns the request with at most `turns` turns. It never raises the limit."""
    budgets = dataclasses.replace(self.budgets, max_turns=min(turns, self.budgets.max_turns))
    return dataclasses.replace(self, budgets=budgets)

  def closed_book(self, text: str) -> "EpisodeRequest":
    """This returns the request with one turn, and `text` as a hint that stays in its prompt."""
    return EpisodeRequest(self.with_turns(1).budgets, Source.CLOSED_BOOK, text)

  def guided(self, hint: str) -> "EpisodeRequest":
    """This returns the request with a hint, or unchanged if the hint is empty."""
    return EpisodeRequest(self.budgets, Source.GUIDED, hint) if hint else self


@dataclasses.dataclass(frozen=True)
class GroupRequest:
  """A group request asks for several episodes of one task."""

  address: Address  # Episode i is seeded by this address followed by i.
  task: Task
  episodes: tuple[EpisodeRequest, ...]
  players: Mapping[str, str] = dataclasses.field(default_factory=dict)  # A match has one by role.
  progress: float = 0.0  # This share of the run's schedules was complete when it was planned.
  recall: Recall | None = None  # It adds what a memory holds to each episode's prompt.

  def with_episodes(self, episodes: Iterable[EpisodeRequest]) -> "GroupRequest":
    """This returns a request for other episodes of the same task, at the same address."""
    return dataclasses.replace(self, episodes=tuple(episodes))


# A transform changes a group's request before the group is sampled.
RequestTransform = Callable[[GroupRequest, Step], GroupRequest]


def hint_of(criteria: Sequence[Criterion]) -> str:
  """This writes rubric criteria as a hint for the prompt. No criteria give an empty string."""
  lines = [c.text if c.points > 0 else f"avoid: {c.text}" for c in criteria]
  return f"hints: {' ; '.join(lines)}" if lines else ""


def growing_horizon(limits: Sequence[int], group: GroupRequest, step: Step) -> GroupRequest:
  """This gives each turn limit an equal share of the run (ScalingInter-RL, Xi et al. 2025)."""
  stage = min(step.elapsed * len(limits) // step.total, len(limits) - 1)
  return group.with_episodes(episode.with_turns(limits[stage]) for episode in group.episodes)


def scaffolded(rubric: Rubric, midpoint: float, group: GroupRequest, step: Step) -> GroupRequest:
  """This shows part of the task's rubric to each episode as a hint (RuscaRL).

  Episode i of G sees (G - 1 - i) / (G - 1) of the criteria. The hints fade along a sigmoid, and
  are halved when `midpoint` of the run has passed.
  """
  strength = 1 / (1 + math.exp(_FADE_RATE * (step.progress - midpoint)))
  last = len(group.episodes) - 1
  criteria = if_possible(lambda: rubric(group.task), step.metrics) or ()
  rng = step.rng("scaffold", *group.address)

  def hint(index: int) -> str:
    count = round(strength * (last - index) / last * len(criteria))
    return hint_of([criteria[i] for i in sorted(rng.sample(range(len(criteria)), count))])

  return group.with_episodes(each.guided(hint(i)) for i, each in enumerate(group.episodes))


def half_closed_book(text: str, group: GroupRequest, step: Step) -> GroupRequest:
  """This makes the later half of a group answer in one turn, with `text` as their hint (SAAS)."""
  half = -(-len(group.episodes) // 2)
  first, later = group.episodes[:half], group.episodes[half:]
  return group.with_episodes([*first, *(episode.closed_book(text) for episode in later)])


def open_if_hard(text: str, hard: float, group: GroupRequest, step: Step) -> GroupRequest:
  """This lets a group use tools only if its task's closed-book success rate is below `hard` (UR2).

  A task's first group only measures that rate.
  """
  is_hard = step.recall(_CLOSED_BOOK_RATE, group.task, 1) < hard
  return group if is_hard else group.with_episodes(e.closed_book(text) for e in group.episodes)


def note_closed_book_rates(groups: Sequence[Group], step: Step) -> Sequence[Group]:
  """This filter records each task's closed-book success rate, and drops its first group."""
  known = [group for group in groups if step.recall(_CLOSED_BOOK_RATE, group.task) is not None]
  for group in groups:
    if outcomes := [e.success for e in group.scored if e.source is Source.CLOSED_BOOK]:
      step.note(_CLOSED_BOOK_RATE, group.task, sum(outcomes) / len(outcomes))
  return known
