"""This package holds the reward terms that see a whole group, and adds their values to rewards.

A built-in term's value is its paper's reward minus the environment's, so terms add up, and one with
the weight 0 changes nothing. Each term's docstring gives the reward that results at the weight 1.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.faults import Fault, attempt, finite
from agentrl_jax.core.parts import Part
from agentrl_jax.core.records import Episode, Group, StopReason, Turn, replaced
from agentrl_jax.core.step import Step

# It gives each episode a value, or a list with one for each of its turns.
GroupTerm = Callable[[Group, Step], Sequence[Any]]
NOISE = "verifier_noise"


class Term(Part):
  """This is the base class of built-in terms. A subclass writes either `value` or `__call__`."""

  replaces_reward: ClassVar[bool] = False  # Two such terms cannot be used together.
  calls_user_code: ClassVar[bool] = False  # It then runs on the first host, under a time limit.
  resources: Any = None  # `build` puts the run's `LoopResources` here.

  def build(self, resources: Any) -> Self:
    """This returns a copy of the term that can reach the environment and the token budgets."""
    return dataclasses.replace(self, resources=resources)

  def __call__(self, group: Group, step: Step) -> list[float]:
    """This returns the term's value for each episode of a group."""
    return list(map(self.value, group.episodes))

  def value(self, episode: Episode) -> float:
    """This returns the value for one episode, if that does not depend on the others."""
    raise NotImplementedError


def outcome(episode: Episode) -> float:
  """This returns the environment's reward, as the noisy verifier reports it if there is one."""
  rewards = (value for turn in episode.turns for value in turn.feedback.reward_parts.values())
  return sum(rewards) + episode.final_rewards.get(NOISE, 0)


def is_well_formed(episode: Episode) -> bool:
  """This returns whether the environment ended the episode, and understood all of its turns."""
  return episode.stop is StopReason.DONE and not episode.has_void_turn


def turns_with_calls(episode: Episode) -> int:
  """This counts the turns in which the policy called a tool."""
  return sum(bool(turn.feedback.calls) for turn in episode.turns)


def reported(episode: Episode, name: str) -> list[Any]:
  """This returns the values that an episode's turns have under a name in `Feedback.info`."""
  return [turn.feedback.info[name] for turn in episode.turns if name in turn.feedback.info]


def with_scored(group: Group, scored: Iterator[Episode]) -> Group:
  """This returns the group with these episodes in the places of those that have not failed."""
  in_order = (episode if episode.failed else next(scored) for episode in group.episodes)
  return dataclasses.replace(group, episodes=tuple(in_order))


@dataclasses.dataclass(frozen=True)
class Terms:
  """This stage adds the weighted terms to each episode's reward, in order.

  Each term sees the values of those before it, and no episode that failed.
  """

  terms: Mapping[str, GroupTerm]
  weights: Mapping[str, float]  # They also apply to an episode's `final_rewards`. The default is 1.

  def __call__(self, groups: Sequence[Group], step: Step) -> list[Group]:
    return [self._shaped(group, step) if group.scored else group for group in groups]

  def _shaped(self, group: Group, step: Step) -> Group:
    outcome = attempt(lambda: self._with_terms(group, step))
    shaped = map(outcome.apply_to, group.scored) if isinstance(outcome, Fault) else iter(outcome)
    return with_scored(group, shaped)

  def _with_terms(self, group: Group, step: Step) -> list[Episode]:
    episodes = [self._with(e, "final_rewards", e.final_rewards) for e in group.scored]
    for name, term in self.terms.items():
      values = term(Group(group.task, tuple(episodes)), step)
      if not hasattr(values, "__len__") or len(values) != len(episodes):
        raise InputError(f"reward.group_terms.{name} must return a number for each episode.")
      kind = "final_rewards" if name == NOISE else "shaping"  # A PRM learns from the noise too.
      episodes = [
        self._by_turn(e, name, x) if isinstance(x, list) else self._with(e, kind, {name: x})
        for e, x in zip(episodes, values, strict=True)
      ]
    return episodes

  def _by_turn(self, episode: Episode, name: str, values: Sequence[float]) -> Episode:
    if len(values) != len(episode.turns):
      raise InputError(f"reward.group_terms.{name} gave a list without a number for each turn.")

    def paid(turn: Turn, value: float) -> Turn:
      reward = {
        **turn.feedback.reward_parts,
        name: self.weights.get(name, 1) * finite({name: value})[name],
      }
      return replaced(turn, feedback=replaced(turn.feedback, reward=reward))

    return replaced(episode, turns=tuple(map(paid, episode.turns, values)))

  def _with(self, episode: Episode, kind: str, values: Mapping[str, float]) -> Episode:
    weighted = {name: self.weights.get(name, 1) * x for name, x in finite(values).items()}
    changes: dict[str, Any] = {kind: {**getattr(episode, kind), **weighted}}
    return dataclasses.replace(episode, **changes)
