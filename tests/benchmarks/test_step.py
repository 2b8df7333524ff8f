import pytest

from benchmarks.step import Result, compare


def result(seconds, peak, sampled_tokens=8, tied_groups=0):
  work = {"prompt_tokens": 4, "sampled_tokens": sampled_tokens, "tied_groups": tied_groups}
  return Result("", peak, [{"seconds": value, **work} for value in seconds])


def test_the_comparison_skips_warm_up_and_faces_the_fastest_peer():
  ours, slow, fast = result([99, 1, 2, 9], 3), result([1, 20], 100), result([99, 6], 4)
  assert compare(ours, [slow, fast]) == {"speedup": 3, "memory_ratio": 0.75}


@pytest.mark.parametrize("change", [{"sampled_tokens": 7}, {"tied_groups": 0.5}])
def test_unequal_work_is_refused(change):
  with pytest.raises(SystemExit, match="same work"):
    compare(result([1, 1], 1, **change), [result([1, 1], 1)])
