"""This module tries several actions in each turn, and goes on from a verifier's best (SPORT)."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from agentrl_jax.core.faults import finite
from agentrl_jax.core.records import Episode, Group, Source, Turn, replaced
from agentrl_jax.core.step import Step
from agentrl_jax.rollout.context import RolloutContext
from agentrl_jax.rollout.requests import GroupRequest
from agentrl_jax.rollout.runner import EpisodeRunner

Verifier = Callable[[Episode], float]  # It scores the last turn of an episode so far.


def progress(episode: Episode) -> float:
  """This verifier gives a turn its reward, and 1 more if it raised the environment's `progress`."""
  turn = episode.turns[-1]
  return sum(turn.feedback.reward_parts.values()) + bool(turn.progressed)


@dataclasses.dataclass(frozen=True)
class EveryTurn:
  """This strategy gives a task an episode for each action that it tried.

  That episode ends with the action, its earlier turns are masked, and its only reward is the
  verifier's score.
  """

  verifier: Verifier

  def __call__(
    self, context: RolloutContext, requests: Sequence[GroupRequest]
  ) -> list[list[EpisodeRunner]]:
    def forks(parent: EpisodeRunner, request: GroupRequest) -> list[EpisodeRunner]:
      return [context.fork(parent, (*request.address, n)) for n in range(len(request.episodes))]

    roots = [context.open(request, 0) for request in requests]
    context.run(roots, turns=0)
    tried = [[root] if root.episode else [] for root in roots]
    rounds = {n: forks(root, requests[n]) for n, root in enumerate(roots) if not root.episode}
    while rounds:
      context.run([x for own in rounds.values() for x in own if not x.episode], turns=1)
      for n, own in list(rounds.items()):
        episodes = list(map(self._verified, own))
        best = max(range(len(own)), key=lambda i: (not episodes[i].failed, episodes[i].reward))
        if own[best].episode or episodes[best].failed:
          del rounds[n]
        else:
          rounds[n] = forks(own[best], requests[n])
        for runner, episode in zip(own, episodes, strict=True):
          runner.end_as(episode)
        tried[n] += own
    return tried

  def _verified(self, runner: EpisodeRunner) -> Episode:
    episode = replaced(runner.so_far(), source=Source.SEARCHED, inherited=runner.inherited)
    scores: dict[str, float] = {}
    if episode.failed:
      return episode
    if fault := runner.guard(lambda: scores.update(finite({"verifier": self.verifier(episode)}))):
      return fault.apply_to(episode)
    last = len(episode.turns) - 1
    turns = tuple(_unpaid(turn, is_masked=n < last) for n, turn in enumerate(episode.turns))
    return replaced(episode, turns=turns, final_rewards=scores)


def _unpaid(turn: Turn, *, is_masked: bool) -> Turn:
  masked = (True,) * len(turn.action.tokens) if is_masked else turn.masked
  return replaced(turn, feedback=replaced(turn.feedback, reward={}), masked=masked)


def by_turn(groups: Sequence[Group], step: Step) -> list[Group]:
  """This filter makes a group of each turn's distinct actions, unless their scores all tie."""
  kept = []
  for group in groups:
    for _, own in itertools.groupby(group.scored, lambda episode: episode.inherited):
      distinct: dict[str, Episode] = {}
      for episode in own:
        distinct.setdefault(episode.turns[-1].text, episode)
      if len({episode.reward for episode in distinct.values()}) > 1:
        kept.append(Group(group.task, tuple(distinct.values())))
  return kept
