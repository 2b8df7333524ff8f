"""This module trains a learned PRM on the episodes of a file, before RL."""

import collections
import dataclasses
import logging
import math
from collections.abc import Hashable

from agentrl_jax.analysis.step_scores import prm_metrics
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Episode, Group
from agentrl_jax.core.shuffling import batch_at
from agentrl_jax.core.step import Step
from agentrl_jax.data.steps import Example, read_examples
from agentrl_jax.learner.optimizer import States
from agentrl_jax.parts.environment import EnvironmentParts
from agentrl_jax.parts.rollout import Rollout
from agentrl_jax.prm.trainer import PrmTrainer
from agentrl_jax.rollout.demonstrations import stops_of, tokenize_whole
from agentrl_jax.rollout.runner import EpisodeSpec
from agentrl_jax.text.native_calls import syntax_named
from agentrl_jax.training.context import RunContext
from agentrl_jax.training.loop import EpisodeSource
from agentrl_jax.training.preparation import Preparation

_log = logging.getLogger(__name__)
PREPARATION = Preparation("offline_prm", "PRM", "prm/loss")


def train_prm(
  trainer: PrmTrainer,
  source: EpisodeSource,
  context: RunContext,
  seed: int,
  steps: range,
  states: States,
) -> States:
  """This makes the PRM's offline updates. `steps` runs from the last one made to the final one."""
  # This keeps the cold start's result.
  PREPARATION.unfinished(context.store).save(steps.start, states)

  def update(step: int, states: States) -> tuple[States, dict[str, float]]:
    policy = states["policy"].full_params  # Before RL it is also the reference.
    scored = trainer.score(states, policy, source(Step(step, seed=seed), {"policy": policy}))
    states, statistics = trainer.update(states, policy, scored)
    return states, statistics | prm_metrics(scored.groups)

  return PREPARATION.run(context, steps.start, steps.stop, states, update)


def file_source(
  path: str, spec: EpisodeSpec, formats: EnvironmentParts, rollout: Rollout, *, needs_pairs: bool
) -> EpisodeSource:
  """This reads a file of episodes, and returns a source that gives each step some of its groups.

  A group holds up to `rollout.group_size` episodes of one task. With `needs_pairs`, some group must
  have episodes of different rewards.
  """
  by_task: dict[Hashable, list[Episode]] = collections.defaultdict(list)
  too_long = []
  syntax = syntax_named(getattr(spec.env, "syntax", formats.syntax))
  for each in read_examples(path, syntax, formats.columns):
    try:
      episode = _episode(each, spec)
    except InputError as error:
      too_long.append(error)
      if not each.sampled:  # Sampled text can take more tokens when it is encoded again.
        raise
    else:
      by_task[each.task].append(episode)
  if not by_task:
    raise too_long[0]
  if too_long:
    _log.warning(f"Left out {len(too_long)} episode(s) of prm.data, such as {too_long[0]}")
  size = rollout.group_size
  groups = [
    Group(episodes[0].task, tuple(episodes[start : start + size]))
    for episodes in map(_with_first_labels, by_task.values())
    for start in range(0, len(episodes), size)
  ]
  if needs_pairs and all(len({e.reward for e in g.episodes}) == 1 for g in groups):
    raise InputError(
      f"This PRM learns from a better and a worse episode of one task, and {path} has no such "
      "pair. Choose prime, spa_rl or math_shepherd."
    )
  return lambda step, weights: batch_at(groups, step.number, rollout.tasks, (step.seed, "prm"))


def _with_first_labels(episodes: list[Episode]) -> list[Episode]:
  """The first step's reward needs a value before it: by default, the mean of those after it."""
  firsts = [e.labels[1] for e in episodes if e.labels and not math.isnan(e.labels[1])]

  def filled(episode: Episode) -> Episode:
    if not firsts or not episode.labels or not math.isnan(episode.labels[0]):
      return episode
    return dataclasses.replace(episode, labels=(sum(firsts) / len(firsts), *episode.labels[1:]))

  return list(map(filled, episodes))


def _episode(example: Example, spec: EpisodeSpec) -> Episode:
  limit, stops = spec.budgets.max_tokens, stops_of(spec.env, example.conversation)
  episode = tokenize_whole(example.conversation, spec.chat, limit, stops)
  *turns, last = episode.turns
  feedback = dataclasses.replace(last.feedback, success=example.reward > 0.5)
  return dataclasses.replace(
    episode,
    turns=(*turns, dataclasses.replace(last, feedback=feedback)),
    final_rewards={"outcome": example.reward},
    labels=example.labels,
  )
