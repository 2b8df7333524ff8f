"""These reward terms pay for points and boxes on an image.

They read `rewards.grounding_info` from the last turn, and leave any other episode's reward alone.
"""

import abc
from collections.abc import Sequence

from agentrl_jax.core.parts import Needs
from agentrl_jax.core.records import Episode, Group
from agentrl_jax.core.settings import NON_NEGATIVE, Rule, setting
from agentrl_jax.core.step import Step
from agentrl_jax.rewards.answers import word_f1
from agentrl_jax.rewards.grounding import GROUNDING, Grounding
from agentrl_jax.rewards.terms import Term, outcome

_THRESHOLDS = Rule(
  list,
  "a list of three numbers from 0 to 1",
  lambda xs: len(xs) == 3 and all(isinstance(x, int | float) and 0 <= x <= 1 for x in xs),
)


class _GroundingTerm(Term):
  """A subclass gives the reward of an episode that made a guess. Any other earns 0."""

  needs = Needs(reports=(GROUNDING,), from_any_member=True, otherwise="use env.name=click")
  replaces_reward = True

  @abc.abstractmethod
  def reward(self, found: Grounding, step: Step) -> float:
    """This returns the paper's reward."""

  def __call__(self, group: Group, step: Step) -> list[float]:
    def value(episode: Episode) -> float:
      if not (found := episode.turns and Grounding.of(episode.turns[-1].feedback.info)):
        return 0
      return (self.reward(found, step) if found.guesses else 0) - outcome(episode)

    return list(map(value, group.episodes))


class GuiR1(_GroundingTerm):
  """The reward is 0.2 for the format, plus 0.8 if the action is right (GUI-R1).

  Its type must match. A click must be strictly inside the target, and a text have an F1 of 0.5.
  """

  def reward(self, found: Grounding, step: Step) -> float:
    target, guess = found.targets[0], found.guesses[0]
    is_there = not target.coordinates or target.holds(guess, strictly=True)
    is_written = not target.text or word_f1(guess.text, target.text) >= 0.5
    return 0.2 + 0.8 * (guess.label == target.label and is_there and is_written)


class GuiG1(_GroundingTerm):
  """The reward is w (hit + 0.25 IoU + 0.125 H), for a task of weight w (GUI-G1).

  A hit has the box's centre in the target. H is the harmonic mean of the four edges' 1 - |error|.
  """

  hit: float = setting(1.0, NON_NEGATIVE, "The weight of a hit.", "reward.box_hit")
  iou: float = setting(0.25, NON_NEGATIVE, "The weight of a box's IoU.", "reward.box_iou")
  edges: float = setting(0.125, NON_NEGATIVE, "The weight of its edges' fit.", "reward.box_edges")

  def reward(self, found: Grounding, step: Step) -> float:
    target, guess = found.targets[0], found.guesses[0]
    fits = [1 - abs(a - b) for a, b in zip(target.box, guess.box, strict=True)]
    harmonic = 4 / sum(1 / fit for fit in fits) if min(fits) > 0 else 0
    total = self.hit * target.holds(guess) + self.iou * target.iou(guess) + self.edges * harmonic
    return found.weight * total


class DynamicIou(_GroundingTerm):
  """A matched box pays its IoU if that reaches a threshold, which rises in training (V-Triune)."""

  thresholds: Sequence[float] = setting(
    [0.85, 0.95, 0.99],
    _THRESHOLDS,
    "The least IoU that pays until 10% of the steps, until 25%, and after that.",
    "reward.iou_thresholds",
  )

  def reward(self, found: Grounding, step: Step) -> float:
    threshold = self.thresholds[(step.progress >= 0.1) + (step.progress >= 0.25)]
    step.metrics["iou_threshold"] = threshold
    return found.matched_iou(threshold)
