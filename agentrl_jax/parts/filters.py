"""This module declares the filters, which choose the groups and tokens that a step trains on."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from agentrl_jax.core.errors import InputError, describe
from agentrl_jax.core.parts import Needs, Part, Slot
from agentrl_jax.core.records import Group
from agentrl_jax.core.settings import (
  FLAG,
  FRACTION,
  PART,
  POSITIVE_FRACTION,
  Setting,
  integer,
  setting,
)
from agentrl_jax.core.step import Stage, Step
from agentrl_jax.parts.curriculum import FOCUS
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.parts.rollout import EVERY_TURN, OVERSAMPLE, PROBES
from agentrl_jax.rollout import filters, requests, stepwise

# These keys also change what a step samples.
ROUNDS = Setting(
  0,
  integer(0),
  "Dynamic sampling: the most batches that are drawn to find groups with mixed outcomes. 0 is off.",
  "filter.rounds",
)
VOID = Setting(
  False, FLAG, "A turn that is not understood ends its episode, which is masked.", "filter.void"
)
CLOSED_BOOK = Setting(
  False, FLAG, "Half of each group must answer in one turn.", "guidance.closed_book"
)
HARD_BELOW = Setting(
  0.0,
  FRACTION,
  "Only a task whose closed-book success rate is below this may use tools. 0 is off.",
  "guidance.hard_below",
)


class DynamicSampling(Part):
  """This keeps the groups that have both a success and a failure (DAPO)."""

  rounds: int = ROUNDS.field(switch=True)
  needs = Needs(group_size=2)

  def build(self, resources: LoopResources) -> Stage:
    return functools.partial(filters.informative, resources.rollout.tasks)


class SimilarQueries(Part):
  """This regroups a ranker's calls by the queries that they served (CoSearch)."""

  similarity: float = setting(
    0.0,
    FRACTION,
    "Episodes that report a `query` are [regrouped](search_teams.md#cosearch) at this word F1.",
    "filter.query_similarity",
    switch=True,
  )
  least: int = setting(
    4, integer(2), "A smaller cluster of queries is dropped.", "filter.min_cluster"
  )
  function = "rollout.regrouping:by_query"


class LikeliestProbes(Part):
  """This keeps the probes whose hints the policy finds likeliest (REX-RAG)."""

  share: float = PROBES.field(switch=True)
  function = "rollout.probes:likeliest"


class NoteClosedBookRates(Part):
  """This records how often the policy solves each task without tools (UR2)."""

  hard: float = HARD_BELOW.field(switch=True)

  def build(self, resources: LoopResources) -> Stage:
    return requests.note_closed_book_rates


class MergeTasks(Part):
  """This joins the groups of a task that the curriculum repeated (DRIVE)."""

  focus: list[int] = FOCUS.field(switch=True)

  def build(self, resources: LoopResources) -> Stage:
    return filters.merge_tasks


class ByClock(Part):
  """This drops slow episodes as often as asynchronous workers would fail to deliver them."""

  on: bool = setting(
    False,
    FLAG,
    "An episode is kept in inverse proportion to the `seconds` in its `Feedback.info`.",
    "filter.by_clock",
    switch=True,
  )
  needs = Needs(reports=("seconds",))

  def build(self, resources: LoopResources) -> Stage:
    return filters.by_clock


class Downsampling(Part):
  """This cuts an oversampled group back to its size, keeping the tidiest successes (GRPO-RoC)."""

  factor: int = OVERSAMPLE.field(switch=True)
  needs = Needs(group_size=2)

  def build(self, resources: LoopResources) -> Stage:
    return functools.partial(filters.resample_on_correct, resources.rollout.group_size)


class MostVaried(Part):
  """This keeps the groups whose rewards vary most (StarPO-S)."""

  share: float = setting(
    1.0,
    POSITIVE_FRACTION,
    "The share of groups kept, by reward variance.",
    "filter.top_groups",
    switch=True,
  )
  needs = Needs(group_size=2)
  function = "rollout.filters:most_varied"


class Successes(Part):
  """This keeps each group's distinct successes (rejection sampling)."""

  on: bool = setting(
    False, FLAG, "A group keeps only its distinct successes.", "filter.successes", switch=True
  )

  def build(self, resources: LoopResources) -> Stage:
    return filters.distinct_successes


class GuidedSuccesses(Part):
  """This keeps the successes that were sampled with a hint (SSB)."""

  on: bool = setting(
    False, FLAG, "A group keeps only its successes that had a hint.", "filter.guided", switch=True
  )

  def conflicts(self, parts: Any) -> Iterator[str]:
    if not parts.plan.gives_hints:
      yield "filter.guided would drop every episode. Set guidance.retries, or turn it off."

  def build(self, resources: LoopResources) -> Stage:
    return filters.guided_successes


class SplitTurns(Part):
  """This makes a group of the actions that were tried in each turn."""

  on: bool = EVERY_TURN.field(switch=True)

  def build(self, resources: LoopResources) -> Stage:
    return stepwise.by_turn


class Extremes(Part):
  """This makes a pair of each group's best and worst episodes."""

  on: bool = setting(
    False,
    FLAG,
    "A group keeps only its best and its worst episode, and a tied group is dropped.",
    "filter.extremes",
    switch=True,
  )
  needs = Needs(group_size=2)

  def build(self, resources: LoopResources) -> Stage:
    return filters.best_and_worst


class SplitClosedBook(Part):
  """This makes a group's closed-book episodes a group of their own."""

  on: bool = CLOSED_BOOK.field(switch=True)

  def build(self, resources: LoopResources) -> Stage:
    return filters.split_closed_book


class SomeContexts(Part):
  """This trains on only some of the contexts of an episode whose context is rewritten (DCPO)."""

  count: int = setting(
    0,
    integer(0),
    "An episode whose context is rewritten is trained on in about so many contexts. 0 is all.",
    "filter.contexts",
    switch=True,
  )
  function = "rollout.filters:sample_contexts"


class MaskVoid(Part):
  """This masks the episodes with a turn that the environment did not understand (SimpleTIR)."""

  on: bool = VOID.field(switch=True)

  def build(self, resources: LoopResources) -> Stage:
    return functools.partial(filters.mask_episodes, lambda episode: episode.has_void_turn)


class MaskTruncated(Part):
  """This masks the episodes that ran out of tokens."""

  on: bool = setting(
    False, FLAG, "An episode that ran out of tokens is masked.", "filter.truncated", switch=True
  )

  def build(self, resources: LoopResources) -> Stage:
    return functools.partial(filters.mask_episodes, lambda episode: episode.ran_out_of_tokens)


class MaskOwnResults(Part):
  """This masks the search results that the policy wrote itself (SSRL)."""

  on: bool = setting(
    False,
    FLAG,
    "The `<result>` and `<information>` blocks that the policy wrote are masked.",
    "filter.own_results",
    switch=True,
  )

  def build(self, resources: LoopResources) -> Stage:
    return functools.partial(filters.mask_self_search, resources.chat.tokenizer.pieces)


class OwnFilter(Part):
  """This runs the user's filter on the first host, and checks what it returns."""

  custom: Part = Slot(
    "",
    PART,
    "Your own function of the groups and the `Step`. It runs last.",
    "filter.custom",
    switch=True,
    takes=("groups", "step"),
  ).field()

  def build(self, resources: LoopResources) -> Stage:
    custom = resources.on_first_host(self.custom.build(resources))
    return functools.partial(checked_stage, "filter.custom", custom, resources.rollout.batch_size)


def checked_stage(key: str, custom: Stage, limit: int, groups: Sequence[Group], step: Step) -> Any:
  """This runs the user's stage in `key`, which may return groups of up to `limit` episodes."""
  try:
    kept = custom(groups, step)
  except Exception as error:
    raise InputError(f"{key} failed with {describe(error)}") from error
  if not isinstance(kept, Sequence) or not all(isinstance(group, Group) for group in kept):
    raise InputError(f"{key} must return a list of Group, not {kept!r:.80}.")
  if sum(len(group.episodes) for group in kept) > limit:
    raise InputError(f"{key} returned more than the {limit} episodes that a step can hold.")
  return kept


FILTERS = (
  *(LikeliestProbes, NoteClosedBookRates, ByClock, MergeTasks),
  *(SplitTurns, SimilarQueries, DynamicSampling, Downsampling, MostVaried, SplitClosedBook),
  *(SomeContexts, MaskVoid, MaskTruncated, MaskOwnResults, GuidedSuccesses, Successes, Extremes),
  OwnFilter,
)
