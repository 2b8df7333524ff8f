"""A task that nobody solved is tried again with guidance (Agent-RLVR, Da et al. 2025)."""

import dataclasses
from collections.abc import Callable, Sequence

from agentrl_jax.errors import InputError, describe
from agentrl_jax.records import Episode, Rubric
from agentrl_jax.rollout.field import Field, Strategy
from agentrl_jax.rollout.orders import Order, hint_of
from agentrl_jax.rollout.play import Play

Guide = Callable[[Episode], str]  # A hint, from a failure. Empty if it has none.


def missed_criteria(rubric: Rubric, episode: Episode) -> str:
  return hint_of([c for c in rubric(episode.task) if bool(c.met(episode)) != (c.points > 0)])


@dataclasses.dataclass(frozen=True)
class GuidedRetries:
  """The retries join the group, so they are compared with its failures."""

  first_tries: Strategy
  guide: Guide
  count: int

  def __call__(self, field: Field, orders: Sequence[Order]) -> list[list[Play]]:
    groups = self.first_tries(field, orders)
    for order, plays in zip(orders, groups, strict=True):
      episodes = [episode for play in plays if not (episode := play.so_far()).failed]
      if not any(episode.success for episode in episodes):
        for hint in filter(None, map(self._hint, episodes[: self.count])):
          plays.append(field.open(order, len(plays), order.members[0].guided(hint)))
    field.run([play for plays in groups for play in plays if not play.episode])
    return groups

  def _hint(self, episode: Episode) -> str:
    try:
      hint = self.guide(episode)
    except Exception as error:
      raise InputError(f"guidance.teacher, or the rubric, failed with {describe(error)}") from error
    if not isinstance(hint, str):
      raise InputError(f"guidance.teacher must return text, not {hint!r:.80}.")
    return hint
