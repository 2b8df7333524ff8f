import numpy as np

from agentrl_jax.models import merging

BASE = {"a": np.float32([1, 1, 1]), "b": np.float32([[1, 1]])}
FIRST = {"a": np.float32([3, 2, 1 + 1e-6]), "b": np.float32([[5, 1]])}
SECOND = {"a": np.float32([5, 1, 1]), "b": np.float32([[1, 2]])}


def flat(model):
  return np.concatenate([x.ravel() for x in model.values()])


def test_ram_averages_shared_changes_and_keeps_the_others_whole():
  np.testing.assert_allclose(flat(merging.average([FIRST, SECOND])), [4, 1.5, 1, 3, 1.5], 1e-6)
  assert flat(merging.ram(BASE, [FIRST, SECOND])).tolist() == [4, 2, 1, 5, 2]
  # The first shares one change and has two alone, so its factor is 1.1. The second's is 1.2.
  np.testing.assert_allclose(
    flat(merging.ram(BASE, [FIRST, SECOND], 1.2)), [4, 2.1, 1, 5.4, 2.2], 1e-6
  )


def test_where_every_model_changes_everything_ram_is_the_mean():
  models = [{name: x + change for name, x in BASE.items()} for change in (1, -4, 9)]
  np.testing.assert_allclose(flat(merging.ram(BASE, models, 1.2)), flat(merging.average(models)))
