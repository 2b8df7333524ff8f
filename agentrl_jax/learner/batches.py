"""Episodes as [episodes, policy tokens] arrays. Observations have no place in them."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from agentrl_jax.algos.advantages import Experience
from agentrl_jax.records import Episode, Turn


def policy_mask(episodes: Sequence[Episode], shape: tuple[int, int]) -> np.ndarray:
  """[E, L] bool. Rows past the last episode are empty."""
  lengths = np.zeros(shape[0], int)
  lengths[: len(episodes)] = [episode.policy_tokens for episode in episodes]
  return np.arange(shape[1]) < lengths[:, None]


def per_token(
  episodes: Sequence[Episode], length: int, read: Callable[[int, Turn], Sequence[float]]
) -> np.ndarray:
  """[E, L] float32, from a function of a turn's index and the turn."""
  array = np.zeros((len(episodes), length), np.float32)
  for row, episode in zip(array, episodes, strict=True):
    values = [value for index, turn in enumerate(episode.turns) for value in read(index, turn)]
    row[: len(values)] = values
  return array


def token_rewards(episodes: Sequence[Episode], length: int) -> np.ndarray:
  """[E, L] float32, with each reward on the last policy token sampled before it."""
  rewards = np.zeros((len(episodes), length), np.float32)
  for row, episode in zip(rewards, episodes, strict=True):
    end = 0
    for turn in episode.turns:
      end += len(turn.action.tokens)
      if end:
        row[end - 1] += sum(turn.feedback.reward_parts.values())
    if end:
      row[end - 1] += sum(episode.final_rewards.values())
  return rewards


def _on_last(turn: Turn, value: float) -> list[float]:
  count = len(turn.action.tokens)
  return [value * (index == count - 1) for index in range(count)]


def experience(
  episodes: Sequence[Episode], groups: Sequence[int], length: int, values: np.ndarray | None
) -> Experience:
  turn = per_token(episodes, length, lambda index, turn: [index] * len(turn.action.tokens))
  boundary = per_token(episodes, length, lambda _, turn: _on_last(turn, turn.feedback.boundary))
  return Experience(
    mask=jnp.array(policy_mask(episodes, (len(episodes), length))),
    rewards=jnp.array(token_rewards(episodes, length)),
    returns=jnp.array(np.array([episode.reward for episode in episodes], np.float32)),
    group=jnp.array(np.array(groups, np.int32)),
    turn=jnp.array(turn.astype(np.int32)),
    boundary=jnp.array(boundary > 0),
    values=None if values is None else jnp.array(values),
    process_rewards=jnp.array(per_token(episodes, length, lambda _, turn: turn.process_rewards)),
  )
