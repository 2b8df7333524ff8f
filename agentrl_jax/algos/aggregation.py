"""Weights that turn token losses into one number: mask [E, L] bool -> weights [E, L].

They are fixed before a minibatch is split, so its gradient does not depend on the split.
"""

from collections.abc import Callable, Mapping

import numpy as np

Aggregation = Callable[[np.ndarray], np.ndarray]


def token_mean(mask: np.ndarray) -> np.ndarray:
  return mask / max(mask.sum(), 1)


def seq_mean_token_sum(mask: np.ndarray) -> np.ndarray:
  return mask / max(mask.any(-1).sum(), 1)


def seq_mean_token_mean(mask: np.ndarray) -> np.ndarray:
  return seq_mean_token_sum(mask) / np.maximum(mask.sum(-1, keepdims=True), 1)


AGGREGATIONS: Mapping[str, Aggregation] = {
  "token-mean": token_mean,
  "seq-mean-token-mean": seq_mean_token_mean,
  "seq-mean-token-sum": seq_mean_token_sum,
}
