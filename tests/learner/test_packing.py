import dataclasses
import random

import numpy as np
import pytest

from agentrl_jax.learner import batches, packing
from tests.support import context_of, episode


def random_episodes(rng, count):
  """Over two token values, so that prefixes are often shared and siblings sometimes equal."""

  def tokens(low=1):
    return rng.choices([0, 1], k=rng.choice([low, 2, 3, 60]))

  prompts, episodes = [tokens() for _ in range(3)], []
  for _ in range(count):
    parts = [tokens(1 - index % 2) for index in range(rng.choice([0, 1, 3, 7]))]
    new = episode(rng.choice(prompts), *parts)
    if episodes and rng.random() < 0.2:  # A context edit: the later turns have another root.
      new = dataclasses.replace(new, turns=new.turns + episode(tokens(), tokens()).turns)
    episodes.append(new)
  return episodes


@pytest.mark.parametrize("seed", range(30))
def test_every_policy_token_is_predicted_once_from_exactly_its_context(seed):
  rng = random.Random(seed)
  episodes, rows = random_episodes(rng, 12), rng.choice([1, 2, 4])
  packed = packing.pack(episodes, (12, 320), rows, limit=rng.choice([64, 320]))
  for index, one in enumerate(episodes):
    holders = [batch for batch in packed if (batch.slots[index] >= 0).any()]
    assert len(holders) == bool(one.turns)
    expected = [
      context_of(turn) + list(turn.action.tokens[: n + 1])
      for turn in one.turns
      for n in range(len(turn.action.tokens))
    ]
    for batch in holders:
      assert (batch.slots[index] >= 0).sum() == len(expected) and len(batch.tokens) == rows
      for slot, sequence in zip(batch.slots[index], expected, strict=False):
        row, column = divmod(slot, batch.targets.shape[1])
        j = batch.predictors[row, column]
        [seen] = np.nonzero(batch.subtree_end[row, : j + 1] > j)
        assert [*batch.tokens[row, seen], batch.targets[row, column]] == sequence
        assert batch.positions[row, seen].tolist() == list(range(len(seen)))
        assert column < batch.target_count


def test_a_shared_prefix_is_stored_once():
  episodes = [episode([1, 2], [3], [4], [5]), episode([1, 2], [6]), episode([1, 2], [3], [4], [7])]
  [batch] = packing.pack(episodes, (3, 2), rows=1, limit=256)
  assert batch.tokens[0, :8].tolist() == [1, 2, 3, 4, 5, 7, 6, 0]
  assert batch.subtree_end[0, :8].tolist() == [7, 7, 6, 6, 5, 6, 7, 8]
  assert batch.slots.tolist() == [[0, 1], [3, -1], [0, 2]]


def test_episodes_longer_than_the_limit_still_share_their_prompt():
  [batch] = packing.pack([episode([1] * 300, [n]) for n in range(8)], (8, 1), rows=1, limit=256)
  assert batch.tokens.shape == (1, 512)


def test_row_lengths_come_in_a_few_buckets():
  lengths = {needed: packing.row_length(needed, 1024) for needed in range(1, 5000)}
  assert set(lengths.values()) == {256, 512, 768, 1024, 2048, 4096, 8192}
  assert all(needed <= length for needed, length in lengths.items())


def test_rewards_land_on_the_last_policy_token_of_their_turn():
  full = episode([1], [2, 3], [4, 4, 4], [5], rewards=[0.5, {"a": 1.0, "b": 2.0}])
  episodes = [dataclasses.replace(e, final_rewards={"c": 4.0}) for e in (full, episode([1]))]
  experience = batches.experience(episodes, [0, 0], 4, None)
  assert experience.rewards.tolist() == [[0, 0.5, 7, 0], [0, 0, 0, 0]]
  assert experience.mask.sum(-1).tolist() == [3, 0]
  assert experience.turn[0, :3].tolist() == [0, 0, 1]
