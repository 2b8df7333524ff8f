"""These tests cover a run's logs, mostly on a store in memory."""

import io
import math
import time

import pytest

from agentrl_jax import InputError
from agentrl_jax.core.saved_steps import held_out_scores
from agentrl_jax.core.store import RunStore, read_rows
from agentrl_jax.runs.logs import EpisodeLog, MetricsLog
from tests.memory_store import MemoryStore

ONE, TWO, THREE = (b'{"step": %d, "a": %d}\n' % (step, 10 * step) for step in (1, 2, 3))


def test_a_value_that_is_not_finite_is_null_and_has_no_score():
  log = MetricsLog(store := MemoryStore(), "evaluations", 0)
  assert log.first == log.last == {}
  for step, value in enumerate([0.5, math.nan, math.inf, 0.0]):
    log.write(step, {"a": value})
  rows = read_rows(store, "evaluations.jsonl")
  assert [row["a"] for row in rows] == [0.5, None, None, 0]
  assert (log.first, log.last) == (rows[0], rows[-1])
  assert held_out_scores(store, "a") == {0: 0.5, 3: 0} and held_out_scores(store, "b") == {}


@pytest.mark.parametrize(
  ("content", "kept"),
  [
    (ONE + TWO, ONE + TWO),
    (ONE + TWO + THREE, ONE + TWO),
    (ONE + TWO + THREE[:7], ONE + TWO),
    (ONE + TWO + b"\0\0\n" + THREE, ONE + TWO),
    (ONE + TWO[:-1], ONE),  # A row is whole only with its newline.
  ],
)
def test_resuming_drops_later_and_unfinished_rows(content, kept):
  log = MetricsLog(store := MemoryStore(files={"metrics.jsonl": content}), "metrics", 2)
  assert (log.first["a"], log.last["step"]) == (10, kept.count(b"\n"))
  log.write(3, {"a": 30})
  assert store.files["metrics.jsonl"] == kept + THREE


def test_damage_before_a_row_that_stays_is_reported_and_left_alone():
  store = MemoryStore(files={"metrics.jsonl": (content := ONE + b"{\n" + TWO)})
  with pytest.raises(InputError, match=r"metrics\.jsonl.*line 2"):
    MetricsLog(store, "metrics", 2)
  assert store.files == {"metrics.jsonl": content}


def test_each_split_keeps_its_first_and_newest_transcripts_and_resuming_drops_later_ones():
  def kept(split):
    return [step for step in range(12) if log.read(split, step) == [{"at": step}]]

  log = EpisodeLog(store := MemoryStore(), 0, keep=2)
  for split, steps in {"eval": (0, 5), "train": range(1, 12)}.items():
    for step in steps:
      log.write(split, step, [{"at": step}])
  assert (kept("eval"), kept("train")) == ([0, 5], [1, 10, 11])
  log = EpisodeLog(store, 10, keep=2)
  assert (kept("eval"), kept("train")) == ([0, 5], [1, 10]) and len(store.files) == 4


def test_resuming_deletes_what_a_kill_left_of_a_transcript_or_an_image(tmp_path):
  store = RunStore(tmp_path)
  for name in ("images/ab.png", "images/.cd.png.7.partial", "episodes/.eval-0.jsonl.7.partial"):
    store.write_atomic(name, b"")
  EpisodeLog(store, 0, keep=2)
  assert store.list("*/*") == ["images/ab.png"]


def test_tensorboardx_reads_the_events_and_agrees_with_their_checksums():
  from tensorboardX.crc32c import crc32c
  from tensorboardX.proto.event_pb2 import Event, SessionLog

  def checked(size):
    part, crc = file.read(size), int.from_bytes(file.read(4), "little")
    unmasked = (crc - 0xA282EAD8) % 2**32
    assert (unmasked >> 17 | unmasked << 15) % 2**32 == crc32c(part)
    return part

  log = MetricsLog(store := MemoryStore(), "metrics", 299)
  log.write(300, {"é/" * 99: -0.5, "count": 3, "zero": 0.0, "huge": 1e300, "none": math.nan})
  [name] = store.list("tensorboard/metrics/events.out.tfevents.*")
  file = io.BytesIO(store.read(name))
  version, restart, step = (
    Event.FromString(checked(int.from_bytes(checked(8), "little"))) for _ in range(3)
  )
  assert not file.read() and version.file_version == "brain.Event:2"
  assert (restart.step, restart.session_log.status) == (300, SessionLog.START)
  assert step.step == 300 and step.wall_time == pytest.approx(time.time(), abs=600)
  values = {value.tag: value.simple_value for value in step.summary.value}
  assert values == {"é/" * 99: -0.5, "count": 3, "zero": 0, "huge": math.inf}
