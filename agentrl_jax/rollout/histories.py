"""This module records a tabular learner's history on a task, and cuts it into blocks to imitate.

That is the data of Algorithm Distillation (Laskin et al. 2022). LHF (Chen et al. 2025) resamples
a task's histories, in favour of those that improve steadily.
"""

import dataclasses
import itertools
import random
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.data.conversations import Conversation
from agentrl_jax.envs import checked
from agentrl_jax.envs.bandit import Bandit
from agentrl_jax.envs.mixture import member_for
from agentrl_jax.envs.protocol import Environment
from agentrl_jax.envs.wrappers import Wrapper
from agentrl_jax.rollout.tabular import QLearning, Transition, Ucb1


class Recorded(NamedTuple):
  """This is one episode of a history. The same actions and seed make it happen again."""

  actions: tuple[str, ...]
  seed: int
  reward: float


History = tuple[Recorded, ...]


def usefulness(returns: Sequence[float], best: float, stability: float) -> float:
  """This is LHF's score of a history, from its episodes' returns R and the best possible, R*.

  U = (mean R + max R - min R) / (2 R*) + stability (1 - D / R*), where D is the mean of the falls
  from one episode to the next, or 0 if there is none.
  """
  falls = [before - after for before, after in itertools.pairwise(returns) if after < before]
  improvement = (statistics.fmean(returns) + max(returns) - min(returns)) / (2 * best)
  return improvement + stability * (1 - statistics.fmean(falls or [0]) / best)


def resampled(scores: Sequence[float], rng: random.Random) -> list[int]:
  """This draws as many indices as there are scores, each in proportion to U - min U.

  That is what accepting each draw with the chance (U - min U) / (max U - min U) comes to. If all
  scores tie, every index is kept.
  """
  indices, weights = range(len(scores)), [score - min(scores) for score in scores]
  return rng.choices(indices, weights, k=len(scores)) if any(weights) else list(indices)


def _reward_scale(env: Environment[Any]) -> int:
  """The built-in bandit divides each payout by its pulls, and this undoes that."""
  while isinstance(env, Wrapper):
    env = env.env
  return env.pulls if isinstance(env, Bandit) else 1


@dataclasses.dataclass(frozen=True)
class Recorder:
  """A recorder plays histories in an environment of blocks, and turns them into conversations.

  Each recorded episode is the first of a new block, so it is played like any other.
  """

  env: Environment[Any]
  max_turns: int

  def record(self, task: Task, player: str, episodes: int, rng: random.Random) -> History:
    """This lets a new player learn the task. It is "ucb1", "q_learning", "oracle" or "random"."""
    member: Any = member_for(self.env, task)
    learner: Ucb1 | QLearning | None = None
    if player == "ucb1":
      learner = Ucb1(member.actions, _reward_scale(member))
    elif player == "q_learning":
      learner = QLearning(member.actions)

    def episode(seed: int) -> Recorded:
      (state, prompt), luck = checked.reset(self.env, task), random.Random(seed)
      seen, total, turns = (prompt[-1].content, *prompt[-1].images), 0.0, list[Transition]()
      try:
        for _ in range(self.max_turns):
          if learner:
            action = learner.act((seen, total > 0), rng)
          elif player == "oracle":
            action = self.env.oracle(state)
          else:
            action = self.env.random_action(state, rng)
          state, feedback = checked.step(self.env, state, action, luck)
          reward = sum(feedback.reward_parts.values()) * member.episodes
          turns.append(((seen, total > 0), action, reward))
          seen, total = (feedback.observation, *feedback.images), total + reward
          if learner:
            learner.learn(turns, ended=feedback.boundary)
          if feedback.boundary:
            return Recorded(tuple(action for _, action, _ in turns), seed, total)
      finally:
        self.env.close(state)
      raise InputError(
        f"An episode of a learning history outlasted rollout.max_turns={self.max_turns}. Raise "
        "that, or set env.block.turns."
      )

    return tuple(episode(rng.getrandbits(32)) for _ in range(episodes))

  def best_return(self, task: Task) -> float:
    """This returns the oracle's expected return in one episode, which is LHF's R*."""
    state, _ = checked.reset(self.env, task)
    try:
      best = self.env.optimal_value(state)
    finally:
      self.env.close(state)
    if not best > 0:
      raise InputError(
        f"histories.filter divides by the best return, which is {best} on task {task.id}. Make "
        "the rewards positive, or turn the filter off."
      )
    return best

  def block(self, task: Task, episodes: Sequence[Recorded]) -> Conversation:
    """This plays recorded episodes again in a row, as one block."""
    (state, prompt), exchanges = checked.reset(self.env, task), list[tuple[str, Feedback]]()
    try:
      for episode in episodes:
        luck = random.Random(episode.seed)
        for turn, action in enumerate(episode.actions, 1):
          state, feedback = checked.step(self.env, state, action, luck)
          exchanges.append((action, feedback))
          if feedback.boundary != (turn == len(episode.actions)):
            raise InputError(
              f"The same actions gave another episode of task {task.id}. Learning histories need "
              "an environment that draws only from the task's seed and from `step`'s rng."
            )
    finally:
      self.env.close(state)
    stops = tuple(member_for(self.env, task).stop_strings)
    return Conversation(task.id, prompt, tuple(exchanges), stop_strings=stops)
