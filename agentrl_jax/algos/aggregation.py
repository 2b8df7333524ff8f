"""Weights that turn token losses into one number: mask and turn, [E, L] each -> weights [E, L].

They are fixed before a minibatch is split, so its gradient does not depend on the split.
"""

from collections.abc import Callable, Mapping

import numpy as np

Aggregation = Callable[[np.ndarray, np.ndarray], np.ndarray]


def token_mean(mask: np.ndarray, turn: np.ndarray) -> np.ndarray:
  return mask / max(mask.sum(), 1)


def seq_mean_token_sum(mask: np.ndarray, turn: np.ndarray) -> np.ndarray:
  return mask / max(mask.any(-1).sum(), 1)


def seq_mean_token_mean(mask: np.ndarray, turn: np.ndarray) -> np.ndarray:
  return seq_mean_token_sum(mask, turn) / np.maximum(mask.sum(-1, keepdims=True), 1)


def constant(mask: np.ndarray, turn: np.ndarray) -> np.ndarray:
  """Divides by L, the most tokens that an episode may sample, as Dr. GRPO does."""
  return seq_mean_token_sum(mask, turn) / mask.shape[1]


def turn_mean(mask: np.ndarray, turn: np.ndarray) -> np.ndarray:
  """The mean over a turn's tokens, then over an episode's turns, then over episodes."""
  lengths = np.zeros(mask.shape)
  np.add.at(lengths, (np.arange(len(mask))[:, None], turn), mask)
  counts = np.take_along_axis(lengths, turn, 1) * (lengths > 0).sum(-1, keepdims=True)
  return seq_mean_token_sum(mask, turn) / np.maximum(counts, 1)


AGGREGATIONS: Mapping[str, Aggregation] = {
  "token-mean": token_mean,
  "seq-mean-token-mean": seq_mean_token_mean,
  "seq-mean-token-sum": seq_mean_token_sum,
  "constant": constant,
  "turn-mean": turn_mean,
}
