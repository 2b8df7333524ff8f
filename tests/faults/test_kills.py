import random
import signal
import time

import pytest

from experiments.survey_configs import TRIALS
from tests.faults.support import command, finish, lines_in, result, start, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.faults]

STEPS, COLD_STEPS = 60, 60
SETTINGS = f"steps={STEPS} checkpoint.every=3 eval.every=4 log.keep=8 checkpoint.best="
METHODS = {
  "grpo": ("loss.kl_coef=0.02", 13),
  "ppo": ("learner.epochs=2 learner.minibatches=2", 13),
  "oprl": ("", 12),
  "replay_grpo": ("curriculum.pool=8", 12),
  # Each of these keeps a state of its own kind, or samples in its own way.
  "dpo": ("", 10),
  "archer": ("replay.groups=16 critic.updates=1 critic.batch_size=8", 10),
  "reward_model": ("", 10),
  "league": ("", 10),
  "pixels": ("", 10),
  "deepeyes": ("", 10),
  "dw_grpo": ("reward.dynamic_window=4", 10),
  "snapshot": ("", 10),
  "latr": ("", 10),
  "rex_rag": ("", 10),
  "hard_focus": ("curriculum.focus=[4,2] curriculum.pool=16", 10),
  "c3po": ("loss.token_budget=64", 10),
  "muon_clip": ("", 10),
  "toolbox": ("", 10),
  "playbook": ("", 10),
}
SMALL = f"cold_start.steps={COLD_STEPS} cold_start.batch_size=8 cold_start.learning_rate=2e-2"
SMALL += " model.layers=1 model.width=32 model.mlp_width=64 rollout.tasks=4 eval.tasks=8"


def command_of(method, workdir):
  settings = f"{SETTINGS} method={method} {METHODS[method][0]}"
  if method not in TRIALS:
    return command(workdir, settings)
  trial = TRIALS[method]
  own = " ".join(f"{key}={value}" for key, value in trial.settings.items())
  return command(workdir, f"{own} {SMALL} {settings}", trial.config)


def unfinished(workdir):
  folders = (workdir / "checkpoints", workdir / "checkpoints/cold_start")
  return [path for folder in folders for path in folder.glob("*.orbax-checkpoint-tmp")]


def images_and_notes(workdir):
  paths = [*workdir.glob("images/*"), *workdir.glob("notes.txt")]
  return {path.name: path.read_bytes() for path in paths}


def kill(words, workdir, rng, progress, kind):
  """Before `progress` updates are logged, or just after, or in the next save."""

  def reached():
    return lines_in(workdir / "cold_start.jsonl") + lines_in(workdir / "metrics.jsonl") >= progress

  with start(words) as process:
    try:
      while not process.stderr.readline().startswith(("Training in", "Resuming")):
        assert process.poll() is None
      early = time.monotonic() + rng.uniform(0, 3) if kind == "early" else float("inf")
      wait_until(lambda: reached() or time.monotonic() > early, process)
      if kind == "save":
        wait_until(lambda: not unfinished(workdir), process)  # An earlier kill may have left one.
        wait_until(lambda: unfinished(workdir), process)
      time.sleep(rng.uniform(0, 0.05))
    finally:
      process.kill()
  assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("method", METHODS)
def test_a_run_that_is_killed_again_and_again_ends_like_an_unbroken_one(method, tmp_path, count):
  kills, rng, workdir = METHODS[method][1], random.Random(method), tmp_path / "killed"
  message, status = finish(command_of(method, tmp_path / "unbroken"))
  assert status == 0, message
  in_saves = 0
  moments = [*rng.sample(range(1, COLD_STEPS), 3), *rng.sample(range(COLD_STEPS, 108), kills - 3)]
  # Kinds that were drawn one by one could leave a run with hardly a kill in a save.
  kinds = rng.sample((["save", "early", "step"] * kills)[:kills], kills)
  for progress, kind in zip(sorted(moments), kinds, strict=True):
    saves = unfinished(workdir)
    before = {(path, path.stat().st_mtime_ns) for path in saves}
    kill(command_of(method, workdir), workdir, rng, progress, kind)
    in_saves += any((path, path.stat().st_mtime_ns) not in before for path in unfinished(workdir))
  message, status = finish(command_of(method, workdir))
  assert status == 0 and "damaged" not in message and in_saves
  summary, logs = result(workdir)
  assert (summary, logs) == result(tmp_path / "unbroken")
  assert [row["step"] for row in logs["metrics.jsonl"]] == list(range(1, STEPS + 1))
  snapshots = {"10", "20", "30", "40", "50"} if method == "league" else set()
  assert {path.name for path in workdir.glob("checkpoints/*")} == {"0", "57", "60", *snapshots}
  assert not list(workdir.rglob("*.partial"))
  assert images_and_notes(workdir) == images_and_notes(tmp_path / "unbroken")
  if method == "replay_grpo":
    assert any("replay/episodes" in row for row in logs["metrics.jsonl"])
  count(
    f"{method}: {kills} kills, {in_saves} in a save; the same weights and {STEPS} metrics lines"
  )
