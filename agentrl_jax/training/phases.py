"""A stretch of updates before RL, which logs, saves and can be interrupted."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from agentrl_jax.learner.optimizer import TrainState
from agentrl_jax.training import hosts
from agentrl_jax.training.interrupts import Interrupted
from agentrl_jax.training.output.checkpoints import Checkpoints
from agentrl_jax.training.output.logs import MetricsLog, progress_bar

Update = Callable[[int, TrainState], tuple[TrainState, dict[str, float]]]  # Steps count from 1.


@dataclasses.dataclass(frozen=True)
class Phase:
  name: str  # Of its log, and of its folder of checkpoints.
  label: str
  loss: str  # The metric that its progress bar shows.

  def unfinished(self, workdir: Path) -> Checkpoints:
    return Checkpoints(workdir / "checkpoints" / self.name, keep=1)

  def run(
    self,
    config: ConfigDict,
    workdir: Path,
    check_signals: Callable[[], None],
    steps: range,
    state: TrainState,
    update: Update,
  ) -> TrainState:
    """`steps` are those that are left."""
    checkpoints, done, last = self.unfinished(workdir), steps.start - 1, steps.stop - 1
    with (
      contextlib.closing(MetricsLog(workdir, self.name, done)) as log,
      progress_bar(self.label, done, last, show=config.log.progress) as bar,
    ):
      for step in steps:
        state, statistics = update(step, state)
        log.write(step, statistics)
        bar.set_postfix(loss=f"{statistics.get(self.loss, math.nan):.3f}", refresh=False)
        bar.update()
        try:
          hosts.each(check_signals)
        except Interrupted:
          checkpoints.save(step, state)
          raise
        if config.checkpoint.every and step % config.checkpoint.every == 0 and step < last:
          checkpoints.save(step, state)
    return state
