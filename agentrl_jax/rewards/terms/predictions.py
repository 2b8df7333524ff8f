"""This reward term pays a policy for predicting how its own solutions will turn out (MASA)."""

import random
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from agentrl_jax.core.records import Episode, Group, Source
from agentrl_jax.core.step import Step
from agentrl_jax.rewards.answers import unmarked
from agentrl_jax.rewards.terms import Term, outcome
from agentrl_jax.text.thoughts import without_thoughts

REQUEST = (
  "Do not solve this. Reply on one line with three things, separated by semicolons: from 0 to 8, "
  "how many of 8 attempts you would get right; the tokens in a right attempt; and the concepts "
  "that it needs, separated by commas."
)
_ATTEMPTS = 8


class Masa(Term):
  """A group's closed-book half predicts how the rest does, and earns the mean of three scores.

  They are 0.01^|error in the pass rate|, 1 for a length within the successes' range, and the share
  of its concepts that more successes than failures mention.
  """

  replaces_reward = True

  def conflicts(self, parts: Any) -> Iterator[str]:
    if not parts.plan.closed_book:
      yield "reward.weights.masa pays the half of a group that predicts. Set guidance.closed_book."

  def __call__(self, group: Group, step: Step) -> list[float]:
    solutions = [e for e in group.episodes if e.source is not Source.CLOSED_BOOK]

    def value(episode: Episode) -> float:
      if episode.source is not Source.CLOSED_BOOK:
        return 0
      reply = unmarked(without_thoughts(episode.turns[-1].text))
      return (prediction_reward(reply, solutions) if solutions else 0) - outcome(episode)

    return list(map(value, group.episodes))


def random_prediction(state: Any, rng: random.Random) -> str:
  """This player shows a policy from scratch the form of a prediction."""
  return f"{rng.randint(0, _ATTEMPTS)} ; {rng.randint(1, 9)}"


def prediction_reward(reply: str, solutions: Sequence[Episode]) -> float:
  """This scores a reply like "6 ; 120 ; ratios, primes". A part that is missing scores 0."""
  passes, length, concepts = [part.strip() for part in f"{reply};;".split(";")[:3]]
  lengths = [episode.policy_tokens for episode in solutions if episode.success]
  texts = [(" ".join(turn.text for turn in e.turns).casefold(), e.success) for e in solutions]
  named = {concept.strip() for concept in concepts.casefold().split(",")} - {""}

  def helps(concept: str) -> bool:
    return sum(1 if won else -1 for text, won in texts if concept in text) > 0

  scores = [0.0, 0.0, statistics.fmean(map(helps, named)) if named else 0.0]
  if re.fullmatch("[0-8]", passes):
    scores[0] = 0.01 ** abs(int(passes) / _ATTEMPTS - len(lengths) / len(solutions))
  if lengths and re.fullmatch("[0-9]{1,9}", length):
    scores[1] = min(lengths) <= int(length) <= max(lengths)
  return statistics.fmean(scores)
