"""This module plays a task again, with a hint that is written from its first episodes."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Episode, Rubric
from agentrl_jax.rollout.context import RolloutContext, Strategy
from agentrl_jax.rollout.requests import GroupRequest, hint_of
from agentrl_jax.rollout.runner import EpisodeRunner


def missed_criteria(rubric: Rubric, episode: Episode) -> str:
  """This writes a hint from the rubric criteria on which an episode lost points."""
  return hint_of([c for c in rubric(episode.task) if bool(c.met(episode)) != (c.points > 0)])


def contrast_hint(right: Sequence[str], wrong: Sequence[str]) -> str:
  """This writes a hint from the actions of a right solution and of a wrong one."""
  return f"wrong: {' '.join(wrong)} ; right: {' '.join(right)}"


@dataclasses.dataclass(frozen=True)
class ContrastedRetries:
  """This strategy adds hinted episodes to each group that has both outcomes (SSB).

  The hint shows the group's first success, and the first failure with its commonest wrong answer.
  """

  first_tries: Strategy
  count: int

  def __call__(
    self, context: RolloutContext, requests: Sequence[GroupRequest]
  ) -> list[list[EpisodeRunner]]:
    groups = self.first_tries(context, requests)
    for request, group in zip(requests, groups, strict=True):
      scored = [episode for episode in (x.so_far() for x in group) if not episode.failed]
      won, lost = ([e for e in scored if e.success is outcome] for outcome in (True, False))
      if won and lost:
        counts = collections.Counter(map(_answer, lost))
        hint = contrast_hint(
          _actions(won[0]), _actions(max(lost, key=lambda e: counts[_answer(e)]))
        )
        for _ in range(self.count):
          group.append(context.open(request, len(group), request.episodes[0].guided(hint)))
    context.run([runner for group in groups for runner in group if not runner.episode])
    return groups


def _actions(episode: Episode) -> list[str]:
  return [turn.text.strip() for turn in episode.turns]


def _answer(episode: Episode) -> str:
  return episode.answer or " ".join(_actions(episode))


@dataclasses.dataclass(frozen=True)
class GuidedRetries:
  """This strategy adds hinted episodes to each group that has no success (Da et al. 2025).

  The retries join the group, so they are compared with its unsuccessful episodes.
  """

  first_tries: Strategy
  guide: Callable[[Episode], str]  # It writes a hint from an unsuccessful episode, or returns "".
  count: int  # A group gains at most this many retries.

  def __call__(
    self, context: RolloutContext, requests: Sequence[GroupRequest]
  ) -> list[list[EpisodeRunner]]:
    def retry(request: GroupRequest, group: list[EpisodeRunner], failure: Episode) -> None:
      if not isinstance(hint := self.guide(failure), str):
        raise InputError(f"guidance.teacher must return text, not {hint!r:.80}.")
      if hint:
        group.append(context.open(request, len(group), request.episodes[0].guided(hint)))

    groups = self.first_tries(context, requests)
    for request, group in zip(requests, groups, strict=True):
      scored = [runner for runner in group if not runner.so_far().failed]
      if not any(runner.so_far().success for runner in scored):
        for runner in scored[: self.count]:
          runner.guard(functools.partial(retry, request, group, runner.so_far()))
    context.run([runner for group in groups for runner in group if not runner.episode])
    return groups
