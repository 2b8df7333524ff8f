"""This module holds the filters, which choose the groups, episodes and tokens to train on.

A dropped episode leaves its group's baseline. A masked one stays in it, and only leaves the loss.
"""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Sequence

from agentrl_jax.core.records import CallStatus, Episode, Group, Segment, Source, Turn
from agentrl_jax.core.step import Step
from agentrl_jax.rewards.terms import outcome, reported
from agentrl_jax.text.spans import in_matches
from agentrl_jax.text.thoughts import without_thoughts

_RETRIEVED = re.compile(rb"<(result|information)>.*?(?:</\1>|\Z)", re.DOTALL)


def _with_episodes(group: Group, episodes: Iterable[Episode]) -> Group:
  return dataclasses.replace(group, episodes=tuple(episodes))


def _by_prompt(group: Group) -> list[Group]:
  return [
    _with_episodes(group, (e for e in group.episodes if (e.source is Source.CLOSED_BOOK) == closed))
    for closed in (False, True)
  ]


def is_informative(group: Group) -> bool:
  """This says whether a group has both a success and a failure for the same prompt.

  It compares success and not reward, because a length penalty would break the tie in a group that
  teaches nothing.
  """
  return any(len({e.success for e in half.scored}) > 1 for half in _by_prompt(group))


def informative(limit: int, groups: Sequence[Group], step: Step) -> list[Group]:
  """This keeps the first `limit` groups with a success and a failure (DAPO, Yu et al. 2025)."""
  return list(filter(is_informative, groups))[:limit]


def most_varied(share: float, groups: Sequence[Group], step: Step) -> list[Group]:
  """This keeps the `share` of groups whose unshaped rewards vary most, and at least one group.

  It is the filter of StarPO-S (Wang et al. 2025).
  """
  spreads = [statistics.pstdev(list(map(outcome, group.scored)) or [0]) for group in groups]
  ranked = sorted(range(len(groups)), key=lambda index: -spreads[index])
  return [groups[index] for index in sorted(ranked[: max(int(share * len(groups) + 1e-9), 1)])]


def quality_penalty(episode: Episode) -> float:
  """This returns the penalty by which GRPO-RoC ranks successes.

  It is the share of tool calls that failed, or 0.5 if there were none, plus a penalty for a missing
  or repeated answer.
  """
  errors = [call.status is not CallStatus.OK for call in episode.calls]
  blocks = sum(without_thoughts(turn.text).count("<answer>") for turn in episode.turns)
  extra = min(max(blocks - 1, 0) / len(episode.turns), 1) if episode.answer else 1
  return statistics.fmean(errors or [0.5]) + extra


def resample_on_correct(size: int, groups: Sequence[Group], step: Step) -> list[Group]:
  """This downsamples each informative group to `size` episodes (GRPO-RoC, Shang et al. 2025).

  Successes and failures keep their proportions, and the successes with the lowest
  `quality_penalty` are kept. Other groups are dropped.
  """

  def resampled(group: Group) -> Group:
    won = sorted((episode for episode in group.scored if episode.success), key=quality_penalty)
    lost = [episode for episode in group.scored if not episode.success]
    least = min(2, size // 2)
    wins = max(round(size * len(won) / len(group.scored)), least, size - len(lost))
    wins = min(wins, len(won), size - min(least, len(lost)))
    return _with_episodes(group, won[:wins] + lost[: size - wins])

  return [resampled(group) for group in groups if is_informative(group)]


def distinct_successes(groups: Sequence[Group], step: Step) -> list[Group]:
  """This keeps each group's successes, but only one for each list of actions (Yuan et al. 2023)."""

  def distinct(group: Group) -> Group:
    kept: dict[tuple[str, ...], Episode] = {}
    for episode in (episode for episode in group.scored if episode.success):
      kept.setdefault(tuple(turn.text for turn in episode.turns), episode)
    return _with_episodes(group, kept.values())

  return [group for group in map(distinct, groups) if group.episodes]


def guided_successes(groups: Sequence[Group], step: Step) -> list[Group]:
  """This keeps the successes that were sampled with a hint."""
  kept = (
    _with_episodes(group, (e for e in group.scored if e.success and e.source is Source.GUIDED))
    for group in groups
  )
  return [group for group in kept if group.episodes]


def best_and_worst(groups: Sequence[Group], step: Step) -> list[Group]:
  """This keeps each group's first best and first worst episode, unless their rewards are equal.

  An episode with no token to train on is passed over.
  """
  pairs = []
  for group in groups:
    usable = [e for e in group.scored if any(not all(t.masked or [False]) for t in e.turns)]
    if len(set(rewards := [episode.reward for episode in usable])) > 1:
      pairs.append(_with_episodes(group, (usable[rewards.index(f(rewards))] for f in (max, min))))
  return pairs


def split_closed_book(groups: Sequence[Group], step: Step) -> list[Group]:
  """This moves closed-book episodes to a separate group, so that they get their own baseline."""
  return [half for group in groups for half in _by_prompt(group)]


def merge_tasks(groups: Sequence[Group], step: Step) -> list[Group]:
  """This joins the groups of each task that a step drew several times."""
  merged: dict[str, Group] = {}
  for group in groups:
    earlier = merged.get(group.task.id)
    merged[group.task.id] = (
      _with_episodes(group, earlier.episodes + group.episodes) if earlier else group
    )
  return list(merged.values())


def by_clock(groups: Sequence[Group], step: Step) -> list[Group]:
  """This keeps each episode as often as workers that never wait would deliver it.

  That chance is its group's shortest duration over its own. An episode without one always stays.
  """

  def thinned(number: int, group: Group) -> Group:
    rng = step.rng("clock", number)
    durations = [sum(reported(episode, "seconds")) for episode in group.episodes]
    shortest = min(filter(None, durations), default=0)
    pairs = zip(group.episodes, durations, strict=True)
    return _with_episodes(group, (e for e, own in pairs if rng.random() * own <= shortest))

  return list(itertools.starmap(thinned, enumerate(groups)))


def _with_mask(episode: Episode, mask_of: Callable[[Turn], Iterable[bool]]) -> Episode:
  def masked(turn: Turn) -> Turn:
    earlier = turn.masked or [False] * len(turn.action.tokens)
    either = (a or b for a, b in zip(earlier, mask_of(turn), strict=False))
    return dataclasses.replace(turn, masked=tuple(either))

  return dataclasses.replace(episode, turns=tuple(map(masked, episode.turns)))


def mask_episodes(
  unwanted: Callable[[Episode], bool], groups: Sequence[Group], step: Step
) -> list[Group]:
  """This leaves the `unwanted` episodes out of the loss, but keeps them in the baseline."""

  def masked(episode: Episode) -> Episode:
    return _with_mask(episode, lambda _: itertools.repeat(True)) if unwanted(episode) else episode

  return [_with_episodes(group, map(masked, group.episodes)) for group in groups]


def mask_self_search(pieces: Sequence[bytes], groups: Sequence[Group], step: Step) -> list[Group]:
  """This masks the search results that the policy wrote itself (SSRL, Fan et al. 2025)."""

  def inside(turn: Turn) -> list[bool]:
    return in_matches(pieces, turn.action.tokens, _RETRIEVED)

  return [_with_episodes(g, (_with_mask(e, inside) for e in g.episodes)) for g in groups]


def sample_contexts(per_episode: int, groups: Sequence[Group], step: Step) -> list[Group]:
  """This trains on a sample of the contexts that environments rewrote (DCPO, Zhang et al. 2025).

  A group keeps `per_episode` contexts for each of its episodes, and the rest are masked. They are
  drawn round-robin, so a short episode leaves its share to the others.
  """

  def root(turn: Turn) -> Segment:
    return turn.action.path()[0]

  def thinned(number: int, group: Group) -> Group:
    rng, draws = step.rng("contexts", number), []
    for index, episode in enumerate(group.episodes):
      roots = list(dict.fromkeys(map(root, episode.turns)))
      draws += [(n, index, each) for n, each in enumerate(rng.sample(roots, len(roots)))]
    kept = {draw[1:] for draw in sorted(draws)[: per_episode * len(group.episodes)]}

    def masked(index: int, episode: Episode) -> Episode:
      return _with_mask(episode, lambda turn: itertools.repeat((index, root(turn)) not in kept))

    return _with_episodes(group, itertools.starmap(masked, enumerate(group.episodes)))

  return list(itertools.starmap(thinned, enumerate(groups)))
