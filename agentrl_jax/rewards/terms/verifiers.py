"""These reward terms deal with a verifier that errs (Cai et al. 2025), or that can only compare.

p0 is the chance that the verifier accepts a wrong answer, and p1 that it rejects a right one.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Self

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Needs, Part, Slot
from agentrl_jax.core.records import Episode, Feedback, Group, Turn, replaced
from agentrl_jax.core.settings import DECAY, PART, setting
from agentrl_jax.core.step import Step
from agentrl_jax.rewards.terms import Term, outcome


class _WithErrorRates(Term):
  """These terms share the verifier's error rates."""

  p0: float = setting(
    0.0, DECAY, "The chance of accepting a wrong answer.", "reward.false_positive", strict=True
  )
  p1: float = setting(
    0.0, DECAY, "The chance of rejecting a right answer.", "reward.false_negative", strict=True
  )

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.p0 + self.p1 >= 1:
      yield "reward.false_positive and reward.false_negative must add up to less than 1."


class Noise(_WithErrorRates):
  """This simulates a verifier that errs, for rewards of 0 or 1."""

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if not self.p0 + self.p1:
      yield "The term verifier_noise needs reward.false_positive or reward.false_negative above 0."
    for name, term in parts.reward.named.items():
      if term.replaces_reward and not isinstance(term, WinRate):
        yield f"The term {name} replaces the reward, and verifier_noise with it. Choose one."

  def __call__(self, group: Group, step: Step) -> list[float]:
    rng = step.rng("verifier", group.task.id)
    return [
      -(rng.random() < self.p1) if outcome(episode) > 0.5 else rng.random() < self.p0
      for episode in group.episodes
    ]


class _Correction(_WithErrorRates):
  """A correction is an affine map of the reward, so it needs an estimator without a baseline."""

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if sum(isinstance(term, _Correction) for term in parts.reward.built_in) > 1:
      yield "reward.weights has both corrections for a noisy verifier. Give one the weight 0."
    elif getattr(parts.estimator, "has_baseline", False):
      yield (
        "A correction for a noisy verifier only shifts and scales the reward, which this "
        "advantage.name cancels. Set advantage.name=reinforce."
      )


class BackwardCorrection(_Correction):
  """The reward is (R - p0) / (1 - p0 - p1), whose expectation is the true reward."""

  def value(self, episode: Episode) -> float:
    return (outcome(episode) - self.p0) / (1 - self.p0 - self.p1) - outcome(episode)


class ForwardCorrection(_Correction):
  """The reward is p1 if accepted and p1 - 1 if not, whose expectation is 0 for a right answer."""

  def value(self, episode: Episode) -> float:
    return self.p1 - 1


PREFERENCES = Slot(
  "outcome",
  PART,
  "A function of two episodes that gives the chance that the first is better.",
  "reward.preference",
  takes=("episode", "other"),
)


@PREFERENCES.register("outcome")
class ByOutcome(Part):
  """This preference favours the episode with the higher outcome, and gives a tie 0.5."""

  def build(self, resources: Any) -> Any:
    return lambda a, b: 0.5 + (outcome(a) > outcome(b)) / 2 - (outcome(a) < outcome(b)) / 2


@PREFERENCES.register("rating")
class ByRating(Part):
  """This preference favours the episode that the environment's simulated user rates higher."""

  needs = Needs(environment=("rating",), otherwise="give your own reward.preference")

  def build(self, resources: Any) -> Any:
    rate = resources.env.rating
    return lambda a, b: 0.5 + ((gap := rate(a) - rate(b)) > 0) / 2 - (gap < 0) / 2


HINDSIGHTS = Slot(
  "all",
  PART,
  "What that function [sees of the consequences](offline.md#hindsight), or your simulator of them.",
  "reward.hindsight",
  strict=True,
  takes=("episode",),
  parts={"all": None},
)


@HINDSIGHTS.register("observation")
class LastObservation(Part):
  """The rater sees the environment's last observation, and no reward."""

  def build(self, resources: Any) -> Any:
    return lambda episode: episode.turns[-1].feedback.observation


@HINDSIGHTS.register("none")
class NoHindsight(Part):
  """The rater sees nothing after the last action."""

  def build(self, resources: Any) -> Any:
    return lambda episode: ""


def with_consequence(episode: Episode, consequence: str) -> Episode:
  """This returns an episode as a rater sees it: with this last observation, and with no outcome."""
  if not isinstance(consequence, str):
    raise InputError(f"reward.hindsight must return text, not {consequence!r:.80}.")
  *earlier, last = episode.turns
  unpaid = (replaced(t.feedback, reward=0.0, success=False, info={}) for t in earlier)
  feedbacks = *unpaid, Feedback(consequence, done=True, answer=last.feedback.answer)
  turns = (Turn(t.action, t.text, x) for t, x in zip(episode.turns, feedbacks, strict=True))
  return Episode(episode.task, episode.prompt, tuple(turns), episode.stop)


class WinRate(Term):
  """The reward is the mean chance of beating another of the group (SPO, Swamy et al. 2024)."""

  prefer: Any = PREFERENCES.field()
  hindsight: Any = HINDSIGHTS.field()
  needs = Needs(group_size=2)
  replaces_reward = calls_user_code = True

  def conflicts(self, parts: Any) -> Iterator[str]:
    if self.hindsight and isinstance(self.prefer, ByOutcome):
      yield "reward.hindsight hides the outcome, so every pair would tie. Set reward.preference."

  def build(self, resources: Any) -> Self:
    hindsight = self.hindsight and self.hindsight.build(resources)
    return dataclasses.replace(self, prefer=self.prefer.build(resources), hindsight=hindsight)

  def __call__(self, group: Group, step: Step) -> list[float]:
    episodes = group.episodes
    seen = [with_consequence(e, self.hindsight(e)) if self.hindsight else e for e in episodes]
    wins = [0.0] * len(episodes)
    for i, j in itertools.combinations(range(len(episodes)), 2):
      chance = self.prefer(seen[i], seen[j])
      wins[i], wins[j] = wins[i] + chance, wins[j] + 1 - chance
    rates = [total / (len(wins) - 1) for total in wins] if len(wins) > 1 else [0.5]
    return [rate - outcome(episode) for rate, episode in zip(rates, episodes, strict=True)]
