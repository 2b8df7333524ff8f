"""This module declares what each step samples: its tasks, turn limits, hints and forks."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Needs, Part, Slot, in_order, nested
from agentrl_jax.core.settings import (
  FLAG,
  FRACTION,
  NON_NEGATIVE,
  PART,
  POSITIVE_FRACTION,
  TEXT,
  Rule,
  Scope,
  Setting,
  setting,
)
from agentrl_jax.envs.multi_agent import roles_of
from agentrl_jax.parts.curriculum import Curriculum, PerTaskBudgets
from agentrl_jax.parts.exploration import Guide, Lookahead, Probing
from agentrl_jax.parts.filters import CLOSED_BOOK, HARD_BELOW, ROUNDS, VOID
from agentrl_jax.parts.in_context import Histories, Slices, sampling_conflicts
from agentrl_jax.parts.offline import FromReference, Offline
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.parts.rollout import EVERY_TURN, RETRIES
from agentrl_jax.rollout import branching, context, planning, requests, retries, stepwise

_SHARES = Rule(
  list,
  "a rising list of numbers above 0 and up to 1, such as [0.5, 1]",
  lambda xs: (
    all(map(POSITIVE_FRACTION.allows, xs)) and all(a <= b for a, b in itertools.pairwise(xs))
  ),
)
_CLOSED_BOOK_TEXT = Setting(
  "Answer at once, without tools.",
  TEXT,
  "The instruction for those that answer at once.",
  "guidance.closed_book_text",
)


class GrowingHorizon(Part):
  """This raises the limit on turns in stages during the run (ScalingInter-RL)."""

  section = "curriculum"
  horizon: list[float] = setting(
    [], _SHARES, "Shares of `rollout.max_turns`, each for an equal part of the run.", switch=True
  )

  def build(self, resources: LoopResources) -> Any:
    most, least = resources.rollout.max_turns, resources.env.turns_needed
    limits = [max(math.ceil(share * most - 1e-9), least) for share in self.horizon]
    return functools.partial(requests.growing_horizon, limits)


class Scaffolding(Part):
  """This shows part of the rubric in the prompts, early in the run (RuscaRL)."""

  section = "guidance"
  scaffold: float = setting(
    0.0, FRACTION, "The share of the run in which prompts show part of the rubric.", switch=True
  )
  needs = Needs(group_size=2, environment=("rubric",))

  def build(self, resources: LoopResources) -> Any:
    return functools.partial(requests.scaffolded, resources.env.rubric, self.scaffold)


class OpenIfHard(Part):
  """This lets only the tasks that the policy cannot solve at once use tools (UR2)."""

  hard: float = HARD_BELOW.field(switch=True)
  text: str = _CLOSED_BOOK_TEXT.field()
  needs = Needs(recurring_tasks=True)

  def build(self, resources: LoopResources) -> Any:
    return functools.partial(requests.open_if_hard, self.text, self.hard)


class ClosedBook(Part):
  """This makes half of each group answer at once, without tools (SAAS)."""

  section = "guidance"
  closed_book: bool = CLOSED_BOOK.field(switch=True)
  closed_book_text: str = _CLOSED_BOOK_TEXT.field()
  needs = Needs(group_size=4)

  def conflicts(self, parts: Any) -> Iterator[str]:
    if parts.rollout.oversample > 1:
      yield "guidance.closed_book splits each group in two. Set filter.oversample to 1."
    if parts.plan.curriculum.adaptive and parts.rollout.group_size < 8:
      yield "guidance.closed_book and curriculum.adaptive each halve a group. Give it 8 or more."

  def build(self, resources: LoopResources) -> Any:
    return functools.partial(requests.half_closed_book, self.closed_book_text)


class Branching(Part):
  """This forks part of each group from the rest, right after an observation (ARPO and AEPO)."""

  section = "branching"
  roots: float = setting(
    1.0, POSITIVE_FRACTION, "The share of a group that starts anew. The rest may fork.", switch=True
  )
  adaptive: bool = setting(
    False, FLAG, "A first episode's entropy sets the share that starts anew.", switch=True
  )
  chance: float = setting(0.5, FRACTION, "The chance of a fork after an observation.")
  entropy_weight: float = setting(0.2, NON_NEGATIVE, "A rise in entropy, times this, adds to it.")
  brake: float = setting(0.0, FRACTION, "The cut in that chance after each fork in a row.")
  needs = Needs(group_size=2, environment=("fork",))

  def build(self, resources: LoopResources) -> Any:
    return branching.Branching(**vars(self), vocabulary=len(resources.chat.tokenizer.pieces))


HINT_WRITERS = Slot(
  "rubric",
  PART,
  "The writer of a retry's hint, from a failed `Episode`, or [a built-in one](parts.md#sampling).",
  "guidance.teacher",
  strict=True,
  takes=("episode",),
)


@HINT_WRITERS.register("rubric")
class MissedCriteria(Part):
  """The hint lists the criteria of the rubric that the failed episode missed."""

  needs = Needs(environment=("rubric",))

  def build(self, resources: LoopResources) -> Any:
    return functools.partial(retries.missed_criteria, resources.env.rubric)


@HINT_WRITERS.register("contrast")
class Contrast(Part):
  """The hint shows a right and a wrong solution from the group, which must have both (SSB)."""

  needs = Needs(group_size=2)


class GuidedRetries(Part):
  """This plays a task again with a hint, by default if nobody solved it (Agent-RLVR)."""

  count: int = RETRIES.field(switch=True)
  teacher: Part = HINT_WRITERS.field()

  def after(self, strategy: context.Strategy, resources: LoopResources) -> context.Strategy:
    """This returns a strategy that adds the retries to another's groups."""
    if isinstance(self.teacher, Contrast):
      return retries.ContrastedRetries(strategy, self.count)
    teacher = resources.limited(self.teacher.build(resources))
    return retries.GuidedRetries(strategy, teacher, self.count)


VERIFIERS = Slot(
  "progress",
  PART,
  "The scorer of the last turn of an `Episode` so far. `progress` asks the environment.",
  "branching.verifier",
  strict=True,
  takes=("episode",),
)


@VERIFIERS.register("progress")
class Progress(Part):
  """A turn scores its reward, and 1 more if it made progress."""

  needs = Needs(environment=("progress",), otherwise="give your own branching.verifier")

  def build(self, resources: LoopResources) -> Any:
    return stepwise.progress


class EveryTurn(Part):
  """This tries a group of actions in each turn, and goes on from the verifier's best (SPORT)."""

  on: bool = EVERY_TURN.field(switch=True)
  verifier: Part = VERIFIERS.field()
  needs = Needs(group_size=2, environment=("fork",), otherwise="pair whole episodes, with dpo")

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from sampling_conflicts("branching.every_turn", parts)
    plan, reward = parts.plan, parts.reward
    if plan.offline:
      yield "A file's pairs already leave out the turns that they share. Use method=dpo on it."
    if plan.histories or plan.slices or parts.rollout.oversample > 1:
      yield "branching.every_turn decides how groups are sampled. Turn the other such parts off."
    if reward.built_in or reward.terms or reward.group_terms or reward.judge or reward.self_ranking:
      yield "With branching.every_turn only branching.verifier pays. Unset the terms of `reward`."

  def build(self, resources: LoopResources) -> Any:
    if roles_of(resources.env):
      raise InputError("branching.every_turn is for one agent, and this environment has roles.")
    return stepwise.EveryTurn(resources.limited(self.verifier.build(resources)))


class RolloutPlan(Part):
  """The plan holds the parts that decide which episodes a step samples, and how they start."""

  curriculum: Curriculum = nested(Curriculum)
  transforms: tuple[Part, ...] = in_order(
    GrowingHorizon, PerTaskBudgets, Scaffolding, ClosedBook, OpenIfHard
  )
  starts: tuple[Part, ...] = in_order(Lookahead, Probing, Guide)
  branching: Branching | None = nested(Branching)
  stepwise: EveryTurn | None = nested(EveryTurn)
  retries: GuidedRetries | None = nested(GuidedRetries)
  histories: Histories | None = nested(Histories)
  slices: Slices | None = nested(Slices)
  offline: Offline | None = nested(Offline, scope=Scope.RL)
  from_reference: FromReference | None = nested(FromReference)
  rounds: int = ROUNDS.field()
  ends_when_void: bool = VOID.field()
  closed_book: bool = CLOSED_BOOK.field()

  @property
  def gives_hints(self) -> bool:
    """This says whether some prompts of RL have hints in them."""
    return bool(self.retries) or any(isinstance(each, Scaffolding) for each in self.transforms)

  def conflicts(self, parts: Any) -> Iterator[str]:
    starts = [
      each for each in self.transforms if isinstance(each, Scaffolding | ClosedBook | OpenIfHard)
    ]
    if len(starts) + len(self.starts) + bool(self.branching) > 1:
      yield (
        "branching, lookahead, probes, guide, guidance.scaffold, guidance.hard_below and "
        "guidance.closed_book each decide how a group's episodes start. Choose one."
      )

  def build(self, resources: LoopResources) -> planning.RolloutPlan:
    rollout = resources.rollout
    forking = next(iter(self.starts), self.branching or self.stepwise)
    strategy = forking.build(resources) if forking else context.independent
    if self.retries:
      strategy = self.retries.after(strategy, resources)
    budgets = dataclasses.replace(rollout.budgets, ends_when_void=self.ends_when_void)
    return planning.RolloutPlan(
      self.curriculum.build(resources),
      rollout.tasks,
      (requests.EpisodeRequest(budgets),) * rollout.sampled_group_size,
      [each.build(resources) for each in self.transforms],
      strategy,
      self.rounds,
      partial_tasks=rollout.partial.tasks if rollout.partial else 0,
      partial_steps=rollout.partial.steps if rollout.partial else 0,
      slices=self.slices.updates if self.slices else 0,
      shuffles=bool(self.slices and self.slices.shuffle),
    )
