"""This module turns the episodes of files or of another run into groups to train on."""

import collections
import dataclasses
import logging
import math
from collections.abc import Hashable, Sequence

from agentrl_jax.core.errors import InputError, naming
from agentrl_jax.core.records import Episode, Group, Source, StopReason
from agentrl_jax.core.shuffling import batch_at
from agentrl_jax.data.steps import Example, read_examples
from agentrl_jax.parts.environment import EnvironmentParts
from agentrl_jax.parts.rollout import Rollout
from agentrl_jax.rollout.demonstrations import stops_of, tokenize_whole
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.text.native_calls import syntax_named
from agentrl_jax.training.loop import EpisodeSource

_log = logging.getLogger(__name__)


def source_of(groups: Sequence[Group], tasks: int, name: str) -> EpisodeSource:
  """This returns a source that gives each step so many of the groups, in a new order each epoch."""
  return lambda step, weights: batch_at(groups, step.number, tasks, (step.seed, name))


def read_groups(
  key: str, path: str, spec: EpisodeSpec, formats: EnvironmentParts, rollout: Rollout
) -> list[Group]:
  """This reads the episodes in the config's `key`, as groups of one task each.

  A group holds up to `rollout.group_size` episodes. A PRM's labelled steps must all fit
  `rollout.max_tokens`, and any other episode that is too long is left out with a warning.
  """
  by_task: dict[Hashable, list[Episode]] = collections.defaultdict(list)
  too_long, broken_pairs, trains_policy = [], set(), key.startswith("offline.")
  syntax = syntax_named(getattr(spec.env, "syntax", formats.syntax))
  with naming(key * (key != "prm.data")):
    examples = read_examples(path, syntax, formats.columns, formats.sees)
    for each in examples:
      try:
        by_task[each.task].append(_episode(each, spec, trains_policy=trains_policy))
      except InputError as error:
        too_long.append(error)
        broken_pairs |= {each.task} if each.is_paired else set()
        # Sampled text can take more tokens when it is encoded again.
        if each.labels and not each.sampled:
          raise
    kept = [own for task, own in by_task.items() if own and task not in broken_pairs]
    if not kept:
      raise too_long[0]
  if too_long:
    count = len(examples) - sum(map(len, kept))
    _log.warning(f"Left out {count} episode(s) of {key}, such as {too_long[0]}")
  size = rollout.group_size
  return [
    Group(episodes[0].task, tuple(episodes[start : start + size]))
    for episodes in map(_with_first_labels, kept)
    for start in range(0, len(episodes), size)
  ]


def has_pair(groups: Sequence[Group]) -> bool:
  """This says whether some group has a better and a worse episode."""
  return any(len({episode.reward for episode in group.episodes}) > 1 for group in groups)


def _with_first_labels(episodes: list[Episode]) -> list[Episode]:
  """The first step's reward needs a value before it: by default, the mean of those after it."""
  firsts = [e.labels[1] for e in episodes if e.labels and not math.isnan(e.labels[1])]

  def filled(episode: Episode) -> Episode:
    if not firsts or not episode.labels or not math.isnan(episode.labels[0]):
      return episode
    return dataclasses.replace(episode, labels=(sum(firsts) / len(firsts), *episode.labels[1:]))

  return list(map(filled, episodes))


def _episode(example: Example, spec: EpisodeSpec, *, trains_policy: bool) -> Episode:
  budgets, conversation = spec.budgets, example.conversation
  episode = tokenize_whole(
    conversation, spec.chat, budgets.max_tokens, stops_of(spec.env, conversation)
  )
  if trains_policy and episode.policy_tokens > budgets.max_policy_tokens:
    raise InputError(
      f"{conversation.place}: its replies have {episode.policy_tokens} tokens, and the learner has "
      f"room for {budgets.max_policy_tokens}. Raise rollout.max_turn_tokens or rollout.max_turns, "
      "and any rollout.max_sampled_tokens."
    )
  *turns, last = episode.turns
  feedback = dataclasses.replace(last.feedback, success=example.success)
  return dataclasses.replace(
    episode,
    turns=(*turns, dataclasses.replace(last, feedback=feedback)),
    stop=StopReason.MAX_TURN_TOKENS if conversation.cut else StopReason.DONE,
    final_rewards={"outcome": example.reward},
    labels=example.labels,
    source=Source.OFFLINE if trains_policy else Source.OWN,
  )
