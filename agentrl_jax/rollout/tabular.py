"""This module has the small learners whose histories Algorithm Distillation imitates.

Each learns one task from observations and rewards alone, and keeps what it learns across episodes.
"""

import collections
import math
import random
from collections.abc import Hashable, Sequence

Situation = tuple[Hashable, bool]  # It is the last observation, and whether the episode has paid.
Transition = tuple[Situation, str, float]  # An action was taken there, and earned a reward.


class Ucb1:
  """UCB1 (Auer et al. 2002) tries each action once, and then maximises mean + sqrt(2 ln t / n).

  It ignores the observations, and multiplies the rewards by `scale` to bring them to [0, 1].
  """

  def __init__(self, actions: Sequence[str], scale: float) -> None:
    self._paid, self._scale = {action: list[float]() for action in actions}, scale

  def act(self, situation: Situation, rng: random.Random) -> str:
    """This returns the action with the highest bound. Ties are broken at random."""
    total = sum(map(len, self._paid.values()))

    def bound(paid: list[float]) -> float:
      n = len(paid)
      return sum(paid) / n + math.sqrt(2 * math.log(total) / n) if n else math.inf

    return max(self._paid, key=lambda action: (bound(self._paid[action]), rng.random()))

  def learn(self, episode: Sequence[Transition], *, ended: bool) -> None:
    """This is called after each turn, with the episode so far."""
    _, action, reward = episode[-1]
    self._paid[action].append(reward * self._scale)


class QLearning:
  """This is epsilon-greedy Q-learning (Watkins 1989), from a table of zeros.

  Q(s, a) += rate (r + gamma max Q(s') - Q(s, a)), where Q(s') is 0 at an episode's end. The updates
  are made then, from the last turn back, so that one success marks its whole path.
  """

  rate, gamma, epsilon = 0.5, 0.9, 0.1

  def __init__(self, actions: Sequence[str]) -> None:
    self._actions = actions
    self.values = collections.defaultdict[Situation, dict[str, float]](
      lambda: dict.fromkeys(actions, 0.0)
    )

  def act(self, situation: Situation, rng: random.Random) -> str:
    """This returns a best action, or with the chance epsilon any action."""
    if rng.random() < self.epsilon:
      return rng.choice(self._actions)
    best = max((values := self.values[situation]).values())
    return rng.choice([action for action, value in values.items() if value == best])

  def learn(self, episode: Sequence[Transition], *, ended: bool) -> None:
    """This is called after each turn, with the episode so far."""
    later = 0.0
    for situation, action, reward in reversed(episode) if ended else ():
      values = self.values[situation]
      values[action] += self.rate * (reward + self.gamma * later - values[action])
      later = max(values.values())
