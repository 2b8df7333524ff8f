"""This module turns episodes into arrays of E episodes by L policy tokens.

The arrays leave out prompts and observations.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from agentrl_jax.algos.experience import Experience
from agentrl_jax.core import trees
from agentrl_jax.core.records import Episode, StopReason, Turn


def policy_mask(episodes: Sequence[Episode], shape: tuple[int, int]) -> np.ndarray:
  """This returns an [E, L] mask of the policy's tokens. Rows past the last episode are false."""
  lengths = np.zeros(shape[0], int)
  lengths[: len(episodes)] = [episode.policy_tokens for episode in episodes]
  return np.arange(shape[1]) < lengths[:, None]


def per_token(
  episodes: Sequence[Episode], length: int, read: Callable[[int, Turn], Sequence[float]]
) -> np.ndarray:
  """This returns an [E, L] float32 array of the values that `read` gives for each turn's tokens.

  `read` takes the turn's index and the turn.
  """
  values: list[float] = []
  ends = [0]
  for episode in episodes:
    for index, turn in enumerate(episode.turns):
      values.extend(read(index, turn))
    ends.append(len(values))
  array = np.zeros((len(episodes), length), np.float32)
  array[np.arange(length) < np.diff(ends)[:, None]] = values
  return array


def token_rewards(episodes: Sequence[Episode], length: int) -> np.ndarray:
  """This returns [E, L] float32 rewards, each on the last policy token sampled before it."""
  rewards = np.zeros((len(episodes), length), np.float32)
  for row, episode in zip(rewards, episodes, strict=True):
    end = 0
    for turn in episode.turns:
      end += len(turn.action.tokens)
      if end and (reward := sum(turn.feedback.reward_parts.values())):
        row[end - 1] += reward
    if end and (reward := sum(episode.final_rewards.values()) + sum(episode.shaping.values())):
      row[end - 1] += reward
  return rewards


def _on_last(turn: Turn, value: float) -> list[float]:
  count = len(turn.action.tokens)
  return [0.0] * (count - 1) + [value] * (count > 0)


def turn_indices(episodes: Sequence[Episode], shape: tuple[int, int]) -> np.ndarray:
  """This returns the index of each token's turn, [E, L] int32. Rows past the last episode are 0."""
  turns, indices = np.zeros(shape, np.int32), [i for e in episodes for i in range(len(e.turns))]
  counts = np.array([len(turn.action.tokens) for e in episodes for turn in e.turns], int)
  rows = np.repeat(np.arange(len(episodes)), [len(episode.turns) for episode in episodes])
  lengths = np.bincount(rows, counts, shape[0])
  turns[np.arange(shape[1]) < lengths[:, None]] = np.repeat(indices, counts)
  return turns


def unmasked(episodes: Sequence[Episode], length: int) -> np.ndarray:
  """This returns an [E, L] mask of the policy's tokens that no filter has masked."""
  if not any(turn.masked for episode in episodes for turn in episode.turns):
    return policy_mask(episodes, (len(episodes), length))

  def read(_: int, turn: Turn) -> Sequence[float]:
    return [not masked for masked in turn.masked] or [True] * len(turn.action.tokens)

  return per_token(episodes, length, read) > 0


def as_sampled(episodes: Sequence[Episode], length: int, field: str) -> np.ndarray:
  """This returns the sampler's "logprobs" or "entropies", [E, L], with NaN where it kept none."""

  def read(_: int, turn: Turn) -> Sequence[float]:
    return getattr(turn.action, field) or [np.nan] * len(turn.action.tokens)

  return per_token(episodes, length, read)


def _states(episodes: Sequence[Episode], groups: Sequence[int], turn: np.ndarray) -> np.ndarray:
  """This numbers the distinct observations that a group's turns start from, [E, L] int32."""
  numbers: dict[tuple[int, Hashable], int] = {}
  by_turn = np.zeros_like(turn)
  for row, episode, group in zip(by_turn, episodes, groups, strict=True):
    seen = _seen_before_turns(episode)
    row[: len(seen)] = [numbers.setdefault((group, shown), len(numbers)) for shown in seen]
  return np.take_along_axis(by_turn, turn, 1)


def _seen_before_turns(episode: Episode) -> list[Hashable]:
  """This returns the observation that each turn starts from, or None for the prompt.

  In a tree, that may not be the observation of the turn before, which answers that turn's action.
  """
  seen: list[Hashable] = [None] * bool(episode.turns)
  after = trees.successors(episode)
  for n, turn in enumerate(episode.turns[:-1]):
    last = trees.last_observations((feedback := turn.feedback).context or ())
    images = (image for each in last for image in each.images)
    if not feedback.context or (feedback.rewrites_context and after.get(n) == n + 1):
      seen.append((feedback.observation, *feedback.images, *images))
    elif feedback.rewrites_context and feedback.context == episode.prompt:
      seen.append(None)
    else:
      seen.append(("\n".join(each.content for each in last), *images))
  return seen


def _is_truncated(episode: Episode) -> bool:
  """An agent that was refused its next call has still returned its final reward."""
  if any(turn.feedback.done and turn.feedback.context for turn in episode.turns[-1:]):
    return episode.turns[-1].feedback.truncated
  return episode.stop not in (StopReason.DONE, StopReason.VOID_TURN)


def experience(
  episodes: Sequence[Episode], groups: Sequence[int], length: int, values: np.ndarray | None = None
) -> Experience:
  """This builds an estimator's input on the device. `groups` has each episode's group number."""
  turn = turn_indices(episodes, (len(episodes), length))
  turns = [each for episode in episodes for each in episode.turns]
  boundary, process_rewards = np.zeros((2, *turn.shape), np.float32)
  if any(each.feedback.boundary for each in turns):
    boundary = per_token(episodes, length, lambda _, turn: _on_last(turn, turn.feedback.boundary))
  if any(each.process_rewards for each in turns):
    process_rewards = per_token(episodes, length, lambda _, turn: turn.process_rewards)
  arrays: dict[str, Any] = {
    "mask": policy_mask(episodes, turn.shape),
    "rewards": token_rewards(episodes, length),
    "returns": np.array([episode.reward for episode in episodes], np.float32),
    "group": np.array(groups, np.int32),
    "turn": turn,
    "boundary": boundary > 0,
    "state": _states(episodes, groups, turn),
    "tool_calls": np.array([episode.tool_calls for episode in episodes], np.int32),
    "truncated": np.array(list(map(_is_truncated, episodes)), bool),
    "logprobs": as_sampled(episodes, length, "logprobs"),
    "entropies": as_sampled(episodes, length, "entropies"),
    "process_rewards": process_rewards,
    "values": values,
  }
  return jax.device_put(Experience(**arrays))
