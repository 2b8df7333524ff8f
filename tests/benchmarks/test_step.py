import json
import math
import statistics

import pytest

from agentrl_jax.core.records import Origin, Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.doctor import limits, synthetic
from agentrl_jax.inference.engine import Stop
from benchmarks import accelerator, run_agentrl, step, trainers, workloads
from benchmarks.step import compare
from benchmarks.trainers import Result
from tests import scripted, support


def result(seconds, peak, **changes):
  work = {"prompt_tokens": 4, "sampled_tokens": 8, "observed_tokens": 2, "tied_groups": 0}
  work |= {"sampling_seconds": 0.5, **changes}
  return Result("", peak, [{"seconds": value, **work} for value in seconds])


def test_the_comparison_skips_warm_up_and_faces_the_fastest_and_the_leanest_peer():
  ours, lean, fast = result([99, 1, 2, 9], 3), result([1, 20], 2), result([99, 6], 4)
  expected = {"speedup": 3, "memory_ratio": 0.75, "leanest_memory_ratio": 1.5}
  assert compare(ours, [lean, fast]) == expected
  assert compare(ours, [lean, fast], result([1, 3], 1)) == expected | {"checkout_speedup": 1.5}


@pytest.mark.parametrize(
  "change", [{"sampled_tokens": 7}, {"observed_tokens": 0}, {"tied_groups": 1}]
)
def test_unequal_work_is_refused(change):
  with pytest.raises(SystemExit, match="same work"):
    compare(result([1, 1], 1, **change), [result([1, 1], 1)])
  with pytest.raises(SystemExit, match="same work"):
    compare(result([1, 1], 1), [], result([1, 1], 1, **change))


def test_another_checkout_runs_its_own_script_on_the_workloads_that_it_has(
  tmp_path, capsys, monkeypatch
):
  (folder := tmp_path / "benchmarks").mkdir()
  (folder / "workloads.py").write_text("WORKLOADS = {'multi_turn': None}")
  (folder / "run_agentrl.py").write_text(f"print({json.dumps(vars(result([9, 6], 1)))!r})")
  run = trainers.run
  monkeypatch.setattr(trainers, "run", lambda *a: run(*a) if tmp_path in a else result([9, 2], 1))
  step.main(["--json", "--trainers=agentrl", f"--against={tmp_path}"])
  summary = json.loads(capsys.readouterr().out.splitlines()[-1])
  assert summary == {"multi_turn": {"checkout_speedup": 3}}
  with pytest.raises(SystemExit):
    step.main([f"--against={folder}"])
  assert "needs the root of a checkout" in capsys.readouterr().err


def test_a_kept_result_serves_only_the_same_settings(tmp_path, monkeypatch):
  jobs = []
  monkeypatch.setattr(trainers, "run", lambda *a: jobs.append(a[1]) or result([1, 1], 1))
  for size in (1, 1, 2):
    monkeypatch.setitem(step._PEERS, "uneven", [step.Peer("trl", f"--micro-batch={size}")])
    step.main(["--trainers=trl", "--workloads=uneven", f"--keep={tmp_path}"])
  assert [job[-1] for job in jobs] == ["--micro-batch=1", "--micro-batch=2"]


def test_only_the_uneven_workload_has_log_normal_lengths():
  single, multi, uneven = workloads.WORKLOADS.values()
  assert (single.episodes, multi.episodes) == ([(64,)] * 16, [(32,) * 4] * 16)
  logs = statistics.NormalDist(math.log(64), 1)
  quantiles = [round(math.exp(logs.inv_cdf((n + 0.5) / 16))) for n in range(16)]
  assert sorted(map(sum, uneven.episodes)) == quantiles
  assert all(len(set(turns)) > 1 and min(turns) > 0 for turns in uneven.episodes)
  with pytest.raises(SystemExit, match="had the lengths"):
    uneven.check([turns[::-1] for turns in uneven.episodes])


def test_each_turn_stops_at_its_length_unless_the_budget_ends_first():
  plain = scripted.ScriptedEngine(scripted.random_tokens(99))
  engine = synthetic.with_fixed_lengths(plain, [(3, 5), (2, 9)])
  contexts, ends = [Segment((1,), Origin.PROMPT)] * 2, []
  for _ in range(2):
    requests = [engine.generate(context, Stop(), 8, 0, Sampling()) for context in contexts]
    while not all(request.done() for request in requests):
      engine.step()
    samples = [request.result() for request in requests]
    ends += [(len(sample.action.tokens), sample.stopped) for sample in samples]
    contexts = [Segment((1,), Origin.OBSERVATION, sample.action) for sample in samples[::-1]]
  assert ends == [(3, True), (2, True), (8, False), (5, True)]


def test_the_least_work_by_hand():
  work = limits.work_of(support.TINY, "float32", [support.episode([1, 2], [3])], slots=1)
  matrices, table, per_key = 2 * 16 * (2 * 32 + 2 * 16 + 3 * 24), 320 * 16, 4 * 2 * 4 * 8
  assert work.read_flops == 2 * 2 * matrices + (1 + 2) * per_key
  assert work.decode_flops == 2 * (matrices + table) + 3 * per_key
  assert work.update_flops == 3 * (work.read_flops + work.decode_flops)


@pytest.mark.parametrize(("slots", "steps"), [(3, 4), (1, 7)])
def test_uneven_episodes_take_as_many_decoding_steps_as_the_longest_or_as_the_slots_need(
  slots, steps
):
  episodes = [support.episode([1, 2], [3] * count) for count in (1, 4, 2)]
  work = limits.work_of(support.TINY, "float32", episodes, slots)
  weights, per_token = 2 * 16 * (2 * 32 + 2 * 16 + 3 * 24) + 320 * 16, 2 * 2 * 2 * 8
  cached = 2 * 7 + (1 + 16 + 4) / 2  # Each token reads its prompt and half of its own action.
  assert work.decode_bytes == 4 * (steps * weights + cached * per_token)


@pytest.mark.slow
@pytest.mark.ci
def test_the_accelerator_benchmark_runs_at_a_tiny_size(capsys, monkeypatch):
  monkeypatch.setattr(limits, "measure", lambda dtype: limits.Limits(1e12, 1e12))
  accelerator.main(["--tiny", "--steps=1", "--micro-batch-tokens=128"])
  assert 0 < json.loads(capsys.readouterr().out.splitlines()[-1])["update_seconds"]


@pytest.mark.slow
@pytest.mark.ci
def test_our_trainer_does_the_stated_work_on_a_tiny_model(tmp_path, capsys, monkeypatch):
  support.write_llama(tmp_path)
  monkeypatch.setattr(workloads, "MODEL", str(tmp_path))
  monkeypatch.setattr(limits, "measure", lambda dtype: limits.Limits(1e12, 1e12))
  workload = workloads.Workload(("ab", "ba"), 2, turn_tokens=5, turns=2, observation="7", sigma=1)
  assert sorted((len(e), sum(e)) for e in workload.episodes) == [(1, 3), (2, 7), (2, 14), (4, 32)]
  run_agentrl.main(workload, "float32", steps=2)
  steps = json.loads(capsys.readouterr().out.splitlines()[-1])["steps"]
  assert [(each["sampled_tokens"], each["observed_tokens"]) for each in steps] == [(56, 5)] * 2
