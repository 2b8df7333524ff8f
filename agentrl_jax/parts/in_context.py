"""This module declares the two sources of episodes that in-context RL adds to plain rollouts."""

from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Needs, Part
from agentrl_jax.core.plugins import name_of
from agentrl_jax.core.settings import (
  FLAG,
  FRACTION,
  NON_NEGATIVE,
  Setting,
  integer,
  one_of,
  setting,
)
from agentrl_jax.envs import Environment
from agentrl_jax.envs.mixture import members_of

_STABILITY = Setting(1.0, NON_NEGATIVE, "The weight of stability in that score.").when(
  "histories.filter", lambda values: values["histories.filter"]
)


def sampling_conflicts(key: str, parts: Any) -> Iterator[str]:
  """This refuses the parts that need whole episodes, which the policy sampled in one step."""
  plan, rollout = parts.plan, parts.rollout
  for choice, is_on in (
    ("rollout.staleness", rollout.staleness),
    ("rollout.partial_tasks", rollout.partial),
    ("branching", plan.branching),
    ("guidance.retries", plan.retries),
    ("filter.rounds", plan.rounds),
    ("curriculum.horizon, curriculum.adaptive or guidance", plan.transforms),
    ("curriculum.levels", any(each.env.levels for each in (parts, *parts.members.values()))),
    (
      "curriculum.priority or curriculum.focus",
      plan.curriculum.prioritized or plan.curriculum.focus,
    ),
    ("replay.demonstration", rollout.demonstrated),
    ("replay.per_task", parts.replay),
    ("prm.name", parts.prm),
  ):
    if is_on:
      yield f"{key} cannot be used with {choice}, which needs whole, new rollouts. Choose one."


def _blocks(parts: Any) -> list[Any]:
  """These are the settings under env.block of each environment that has any."""
  return [x.env.block.options for x in (parts, *parts.members.values()) if x.env.block]


class Histories(Part):
  """This trains on a tabular learner's histories in place of rollouts (Algorithm Distillation)."""

  section = "histories"
  learner: str = setting(
    "none",
    one_of("none", "q_learning", "ucb1", "oracle"),
    "Each step trains on this player's [learning histories](in_context.md), and samples nothing.",
    switch=True,
  )
  per_task: int = setting(8, integer(1), "The histories that are recorded on each task.")
  stride: int = setting(1, integer(1), "A block has every so-manyth episode of a history.")
  episodes: int = setting(0, integer(0), "Episodes in a history. 0 is just enough for one block.")
  random_rate: float = setting(0.0, FRACTION, "The share of histories that act at random.")
  filter: bool = setting(False, FLAG, "A task's histories are resampled by LHF's score.")
  stability: float = _STABILITY.field()

  @property
  def needs(self) -> Needs:
    """The oracle, random play and the filter each call an optional method."""
    uses = {"oracle": self.learner == "oracle", "random_action": self.random_rate}
    uses |= {"optimal_value": self.filter}
    methods = tuple(name for name, is_used in uses.items() if is_used)
    return Needs(environment=methods, otherwise="change the keys under histories")

  def shortest(self, block: int) -> int:
    """This returns the fewest episodes of a history that give a block of this size."""
    return (block - 1) * self.stride + 1

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from sampling_conflicts("histories.learner", parts)
    if parts.plan.slices:
      yield "histories.learner samples nothing for relic.updates to slice. Choose one."
    if parts.plan.from_reference:
      yield "histories.learner samples nothing, so turn rollout.from_reference off."
    if not getattr(parts.loss.objective, "is_supervised", False):
      yield "Histories need loss.objective=likelihood, which method=algorithm_distillation sets."
    if self.filter and self.per_task < 2:
      yield "histories.filter compares a task's histories. Set histories.per_task to 2 or more."

  def check(self, env: Environment[Any]) -> None:
    """This raises `InputError` unless each member has blocks that the learner can fill."""
    for member in members_of(env).values():
      size = getattr(member, "episodes", 1) if getattr(member, "same_task", False) else 1
      if size < 2:
        raise InputError(
          "A learning history needs a task that recurs. Set env.block.episodes to 2 or more, and "
          "leave env.block.same_task on."
        )
      if 0 < self.episodes < self.shortest(size):
        raise InputError(
          f"A block of {size} episodes at histories.stride={self.stride} needs histories.episodes "
          f"to be {self.shortest(size)} or more."
        )
      actions = getattr(member, "actions", ())
      is_list = isinstance(actions, list | tuple) and all(isinstance(x, str) for x in actions)
      if self.learner != "oracle" and not (is_list and actions):
        raise InputError(
          f"histories.learner={self.learner} chooses among the environment's `actions`, a tuple of "
          f"strings, and {name_of(member)} has none. Add it, or try bandit or dark_room."
        )


class Slices(Part):
  """This updates the policy several times during each rollout (ReLIC's partial updates)."""

  section = "relic"
  updates: int = setting(
    1, integer(1), "Steps that a rollout lasts, each with a slice of its turns.", switch=True
  )
  shuffle: bool = setting(True, FLAG, "A block's finished episodes are shuffled after each slice.")

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from sampling_conflicts("relic.updates", parts)
    turns = parts.rollout.max_turns
    if -(-turns // self.updates) * (self.updates - 1) >= turns:
      yield (
        f"relic.updates={self.updates} equal slices of rollout.max_turns={turns} leave the last "
        "one empty. Choose a number that divides it."
      )
    if not getattr(parts.estimator, "function", "").endswith((":gae", ":turn_gae")):
      yield "relic.updates needs a value at each cut. Set advantage.name to gae or turn_gae."
    if parts.reward.built_in or parts.reward.group_terms or parts.reward.judge:
      yield "relic.updates would pay a group's reward terms at every cut. Use reward.terms."
    if self.shuffle and not all(block["same_task"] for block in _blocks(parts)):
      yield "relic.shuffle moves episodes of one task. Turn it off, or env.block.same_task on."
