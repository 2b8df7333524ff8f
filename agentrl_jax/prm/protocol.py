"""This module defines the interface that a process reward model (PRM) implements."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import numpy as np

from agentrl_jax.algos.prm_losses import PrmTargets
from agentrl_jax.core import aliases
from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Episode, Group, Turn, replaced
from agentrl_jax.models.decoder import Params
from agentrl_jax.prm.scorer import ModelScorer


@aliases.old_fields
class Models(NamedTuple):
  """These are the weights that a PRM can run. Any that are not in its `reads` may be empty."""

  policy: Params  # This is the current policy.
  reference: Params  # This is the policy as it was before RL.
  prm: Params  # These are a learned PRM's own weights.


@aliases.old_fields
class Assessment(NamedTuple):
  """An assessment is a PRM's result for one episode: token rewards and an overall score."""

  rewards: Sequence[float]  # There is one for each of the episode's policy tokens.
  prm_score: float  # This scores the episode so far, on the scale of a chance of success.


@aliases.old_methods
@dataclasses.dataclass(frozen=True)
class ProcessReward(abc.ABC):
  """A process reward model (PRM) gives rewards to the steps of an episode.

  A subclass defines `read`, which runs models over a batch, and `assess`, which turns one episode's
  outputs into rewards. A dataclass field without a default is filled from the `prm` key of its
  name, and one called `gold` gets the environment's `gold` method.
  """

  reader: ModelScorer  # This runs any of the `Models` over episodes.

  reads: ClassVar[tuple[str, ...]] = ("policy",)  # The PRM needs these fields of `Models`.

  @classmethod
  def reads_gold(cls) -> bool:
    """This says whether the PRM reads the task's right answer, which bars it from search."""
    return any(field.name == "gold" for field in dataclasses.fields(cls))

  @abc.abstractmethod
  def read(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    """This does the costly work for a whole batch, and returns a row for each episode, [E, ...]."""

  @abc.abstractmethod
  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    """This turns an episode's row of `read` into rewards. The episode has at least one turn."""

  def statistics(self, outputs: np.ndarray) -> dict[str, float]:
    """This returns metrics to log, given the outputs of `read`. By default there are none."""
    return {}

  def prm_scores(self, models: Models, episodes: Sequence[Episode]) -> list[float]:
    """This reads and assesses the episodes, and returns the `prm_score` of each."""
    rows = zip(self.read(models, episodes), episodes, strict=True)
    return [float(self.assess(row, episode).prm_score) for row, episode in rows]


class Learned(ProcessReward):
  """A learned PRM has weights of its own, `models.prm`, which are trained along with the policy.

  A subclass also defines `loss`, and overrides `gradient` unless `read` returns the scalar head.
  """

  reads: ClassVar[tuple[str, ...]] = ("prm",)

  @staticmethod
  @abc.abstractmethod
  def loss(outputs: jax.Array, targets: PrmTargets, /) -> jax.Array:
    """This returns the scalar loss of what `read` returned for a batch. It runs under `jax.jit`."""

  def examples(self, groups: Sequence[Group]) -> Sequence[Group]:
    """This returns the groups to learn from, which by default are the step's own."""
    return groups

  @aliases.old_keywords
  def gradient(self, params: Params, episodes: Sequence[Episode], cotangents: np.ndarray) -> Params:
    """This backpropagates `cotangents`, and returns the gradient of the PRM's weights.

    The cotangents are the gradients of the loss with respect to what `read` returned.
    """
    return self.reader.head_gradient(params, episodes, cotangents)


def models_read(prm: ProcessReward | type[ProcessReward]) -> tuple[str, ...]:
  """This returns the fields of `Models` that a PRM or its class reads, under today's names."""
  return tuple(map(aliases.current, prm.reads))


def scorable(groups: Sequence[Group]) -> list[Episode]:
  """This returns the episodes that a PRM can score: those that have a turn and did not fail."""
  return [episode for group in groups for episode in group.episodes if _is_scorable(episode)]


def _is_scorable(episode: Episode) -> bool:
  return bool(episode.turns) and not episode.failed


def assessed(prm: ProcessReward, outputs: np.ndarray, groups: Sequence[Group]) -> list[Group]:
  """This returns the groups with each `prm_score` and each turn's `process_rewards` filled in.

  `outputs` are what `prm.read` returned for `scorable(groups)`. No PRM pays for an invalid action:
  its reward is lowered to 0 and to that of its group's worst valid turn.
  """
  rows = iter(outputs)

  def one(episode: Episode) -> Episode:
    if not _is_scorable(episode):
      return episode
    rewards, prm_score = prm.assess(next(rows), episode)
    if len(rewards) != episode.policy_tokens:
      raise InputError(
        f"The PRM gave {len(rewards)} rewards for {episode.policy_tokens} policy tokens. If they "
        "are by turn, pass them through on_turn_ends."
      )
    if not np.isfinite([*rewards, prm_score]).all():
      raise InputError("The PRM's scores are not finite. If it learns, lower prm.learning_rate.")
    parts = np.split(np.asarray(rewards, float), turn_ends(episode) + 1)
    turns = (
      replaced(turn, process_rewards=tuple(part.tolist()))
      for turn, part in zip(episode.turns, parts, strict=False)
    )
    return dataclasses.replace(episode, turns=tuple(turns), prm_score=float(prm_score))

  return [
    dataclasses.replace(group, episodes=_with_invalid_turns_last(tuple(map(one, group.episodes))))
    for group in groups
  ]


def _with_invalid_turns_last(episodes: tuple[Episode, ...]) -> tuple[Episode, ...]:
  turns = [turn for episode in episodes for turn in episode.turns if turn.process_rewards]
  if not any(turn.invalid for turn in turns):
    return episodes
  floor = min([0.0, *(turn.score for turn in turns if not turn.invalid)])

  def lowered(turn: Turn) -> Turn:
    if not turn.invalid or not turn.process_rewards or turn.score <= floor:
      return turn
    return replaced(turn, process_rewards=(0.0,) * (len(turn.process_rewards) - 1) + (floor,))

  return tuple(replaced(e, turns=tuple(map(lowered, e.turns))) for e in episodes)


def targets_of(groups: Sequence[Group], length: int) -> PrmTargets:
  """This returns the targets of the groups' scorable episodes, padded to `length` policy tokens.

  An episode without Monte Carlo labels gets its own outcome at every step, which is an estimate
  from one rollout at no cost.
  """
  episodes = scorable(groups)
  last = np.zeros((len(episodes), length), bool)
  labels = np.full((*last.shape, 2), np.nan, np.float32)
  for row, episode in enumerate(episodes):
    known = episode.labels or (np.clip(episode.unshaped_reward, 0, 1),) * (len(episode.turns) + 1)
    last[row, turn_ends(episode)] = True
    labels[row, turn_starts(episode), 0], labels[row, turn_ends(episode), 1] = known[:-1], known[1:]
  returns = np.array([episode.unshaped_reward for episode in episodes], np.float32)
  group = np.array([i for i, each in enumerate(groups) for _ in scorable([each])], np.int32)
  return PrmTargets(returns, group, last, labels)  # type: ignore[arg-type]


def turn_ends(episode: Episode) -> np.ndarray:
  """This returns the index of each turn's last token among the policy's tokens, [T]."""
  return np.cumsum([len(turn.action.tokens) for turn in episode.turns]) - 1


def turn_starts(episode: Episode) -> np.ndarray:
  """This returns the index of each turn's first token among the policy's tokens, [T]."""
  return np.concatenate([[0], turn_ends(episode)[:-1] + 1])


def on_turn_ends(episode: Episode, steps: Sequence[float] | np.ndarray) -> Sequence[float]:
  """This turns a reward for each turn, [T], into a reward for each policy token.

  A turn's last token gets the turn's reward, and its other tokens get 0.
  """
  rewards = np.zeros(episode.policy_tokens)
  rewards[turn_ends(episode)] = steps
  return rewards.tolist()


def sigmoid(x: np.ndarray) -> np.ndarray:
  """This is the logistic function in float64, computed so that it cannot overflow."""
  return np.exp(-np.logaddexp(0, -np.asarray(x, float)))
