"""These tests cover what comes between steps, on a scripted engine and a store in memory."""

import contextlib
import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest

from agentrl_jax import Step
from agentrl_jax.core.errors import InputError, StoppedError
from agentrl_jax.core.records import StopReason
from agentrl_jax.core.store import read_rows
from agentrl_jax.envs import Feedback
from agentrl_jax.learner.gradients import LossInputs
from agentrl_jax.learner.optimizer import TrainState
from agentrl_jax.learner.update import Batch
from agentrl_jax.prm.trainer import PrmTrainer
from agentrl_jax.training import console
from agentrl_jax.training.context import RunContext
from agentrl_jax.training.evaluator import Evaluator
from agentrl_jax.training.loop import StepResult
from agentrl_jax.training.measuring import Measurer
from agentrl_jax.training.monitor import Monitor
from agentrl_jax.training.phases import Phase
from agentrl_jax.training.rollouts import HeldOut
from tests import support
from tests.memory_store import MemoryStore
from tests.scripted import ScriptedEngine
from tests.training.test_rollouts import Lottery, scripted_rollouts

STATES = {"policy": TrainState({}, None, 0)}
FINE = support.episode([1], [2])
BROKEN = dataclasses.replace(FINE, stop=StopReason.ERROR, error="it broke")


class NotedCheckpoints:
  """This notes the step of each save, and whether that step had been evaluated by then."""

  def __init__(self, store):
    self.store, self.saves, self.in_background = store, [], contextlib.nullcontext

  def save(self, step, states, memory, score):
    evaluated = [row["step"] for row in read_rows(self.store, "evaluations.jsonl")]
    self.saves.append((step, step in evaluated))


@pytest.fixture
def store():
  return MemoryStore()


@pytest.fixture
def open_monitor(chatml, store):
  def open_monitor(overrides="", first=0, env=None):
    parts = support.parts_of(support.smoke(f"checkpoint.best= log.episodes_every=0 {overrides}"))
    rollouts = scripted_rollouts(chatml, env or Lottery())
    loop = SimpleNamespace(prm_trainer=PrmTrainer(None, None))
    built = SimpleNamespace(
      loop=loop,
      rollouts=rollouts,
      spec=rollouts.worker.spec,
      held_out_pairs=(),
      held_out_for_prm=(),
    )
    phase = Phase(parts, built, parts.spans[0])
    tasks = rollouts.worker.spec.env.tasks("eval")[: parts.eval.tasks]
    sets = {"": HeldOut(tasks, rollouts.worker, rollouts.new_engine)}
    evaluator = Evaluator(parts.eval, sets, Measurer(), shows_progress=False)
    context = RunContext(store, SimpleNamespace(recorded={}), parts.checkpoint, parts.log, None)
    checkpoints, steps = NotedCheckpoints(store), range(first, parts.steps)
    return Monitor([phase], evaluator, context, checkpoints, steps), checkpoints.saves

  return open_monitor


def record(monitor, number, episodes=(FINE,), grad_norm=1.0):
  step = Step(number, metrics={"time/rollout": 1, "time/update": 1, "grad_norm": grad_norm})
  groups, mask = [support.group(*episodes)], np.ones((len(episodes), 1), bool)
  monitor.record(step, StepResult(groups, groups, groups, Batch(episodes, LossInputs(), mask)))


def test_a_save_precedes_its_evaluation_and_resuming_repeats_no_row(open_monitor, store):
  def run(first):
    monitor, saves = open_monitor("steps=7 checkpoint.every=3 eval.every=2", first)
    for number in range(first, 8):
      if number > first:
        record(monitor, number)
      monitor.save_and_evaluate(Step(number), STATES, None)
    return saves, [read_rows(store, f"{name}.jsonl") for name in ("metrics", "evaluations")]

  saves, logs = run(0)
  assert saves == [(0, False), (3, False), (6, False), (7, False)]
  assert [[row["step"] for row in log] for log in logs] == [[*range(1, 8)], [0, 2, 4, 6, 7]]
  assert run(3)[1] == run(6)[1] == logs


def test_a_step_whose_row_is_missing_is_not_saved(open_monitor):
  monitor, saves = open_monitor()
  record(monitor, 1)
  for number in (1, 2):
    monitor.save(Step(number), STATES)
  assert saves == [(1, False)]


def test_an_evaluation_of_ten_tasks_in_four_slots_counts_each_once(open_monitor, store):
  open_monitor("eval.tasks=10")[0].save_and_evaluate(Step(0), STATES, None)
  [row] = read_rows(store, "evaluations.jsonl")
  episodes = read_rows(store, "episodes/eval-00000000.jsonl")
  assert row["episodes"] == len(episodes) == len({episode["task"] for episode in episodes}) == 10
  assert 0 < row["reward"] == pytest.approx(np.mean([e["reward"] for e in episodes]))


class Verbatim(Lottery):
  """The reply "best" wins on two tasks in four, and any other on one in four."""

  breaks, steps = False, 0

  def reset(self, task):
    return task.seed // 2 % 4, "ab"

  def step(self, state, action, rng):
    self.steps += 1
    if (is_greedy := action == "best") and self.breaks:
      raise RuntimeError("it broke")
    return state, Feedback(done=True, success=state < 1 + is_greedy)


@pytest.fixture
def env(chatml, monkeypatch):
  generate = ScriptedEngine.generate

  def by_temperature(self, context, stop, budget, seed, sampling, **options):
    self.script = lambda context, rng: chatml.encode("any" if sampling.temperature else "best")
    return generate(self, context, stop, budget, seed, sampling, **options)

  monkeypatch.setattr(ScriptedEngine, "generate", by_temperature)
  return Verbatim()


@pytest.fixture
def played(open_monitor, env, store):
  def played(last, first=0, overrides=""):
    """This runs to the step `last`, and returns the summary and greedy success by step."""
    monitor, _ = open_monitor(f"steps={last} eval.every=2 eval.tasks=8 {overrides}", first, env)
    for number in range(first, last + 1):
      if number > first:
        record(monitor, number)
      monitor.save_and_evaluate(Step(number), STATES, None)
    rows = read_rows(store, "evaluations.jsonl")
    greedy = {row["step"]: row["greedy_success"] for row in rows if "greedy_success" in row}
    return monitor.summary({}), greedy

  return played


@pytest.mark.parametrize(
  ("temperature", "success", "steps", "passes", "line"),
  [
    (1, 0.25, [0, 4], 5, "With greedy decoding: 50.0% before RL, 50.0% after."),
    (0, 0.5, [0, 2, 4], 3, "That is with greedy decoding"),
  ],
)
def test_greedy_success_costs_a_pass_at_each_end_unless_evaluation_is_greedy(
  temperature, success, steps, passes, line, played, env, store, capsys
):
  summary, greedy = played(4, overrides=(override := f"eval.temperature={temperature}"))
  assert greedy == dict.fromkeys(steps, 0.5) and env.steps == 8 * passes
  assert summary["success_before"] == summary["success_after"] == success
  assert summary["greedy_before"] == summary["greedy_after"] == 0.5
  console.closing(store, summary, [], support.parts_of(support.smoke(override)))
  assert line in capsys.readouterr().out


def test_a_run_that_is_extended_or_cut_short_has_greedy_success_at_its_new_end(played, store):
  short, logged = played(4), store.read("evaluations.jsonl")
  assert played(6, first=4)[1] == {0: 0.5, 6: 0.5}
  assert played(4, first=4) == short and store.read("evaluations.jsonl") == logged


def test_a_run_from_before_greedy_success_keeps_its_scores(played, store):
  row = b'{"step": %d, "success": 0.9, "episodes": 8, "failed_episodes": 0, "entropy": null}\n'
  store.write_atomic("evaluations.jsonl", row % 0 + row % 2)
  summary, greedy = played(2, first=2)
  assert (summary["success_before"], summary["success_after"]) == (0.9, 0.9)
  assert (summary["greedy_before"], summary["greedy_after"], greedy) == (None, 0.5, {2: 0.5})


def test_greedy_episodes_that_fail_leave_the_score_unknown_and_the_run_going(played, env, caplog):
  env.breaks = True
  summary, greedy = played(2)
  assert summary["success_after"] == 0.25 and greedy == {0: None, 2: None}
  assert "Greedy success at step 0 is unknown: 8 of 8 episodes failed" in caplog.text


def test_the_best_checkpoint_needs_its_metric_from_every_evaluation():
  support.parts_of(support.smoke("checkpoint.best=greedy_success eval.temperature=0"))
  with pytest.raises(InputError, match=r"Set eval\.temperature=0"):
    support.parts_of(support.smoke("checkpoint.best=greedy_success"))


@pytest.mark.parametrize(
  ("fault", "limit", "message"),
  [
    ({"grad_norm": math.nan}, 10, "10 steps whose gradient was not finite"),
    ({"episodes": (BROKEN, BROKEN, FINE)}, 3, "3 steps in which 2 of 3 episodes failed.*it broke"),
  ],
)
def test_only_bad_steps_in_a_row_stop_a_run(fault, limit, message, open_monitor, store):
  monitor, _ = open_monitor()
  for number in range(1, 2 * limit):
    # Half of the episodes may fail, so the step in the middle is sound.
    record(monitor, number, **{"episodes": (BROKEN, FINE)} if number == limit else fault)
  with pytest.raises(StoppedError, match=message):
    record(monitor, 2 * limit, **fault)
  assert len(read_rows(store, "metrics.jsonl")) == 2 * limit
