"""The one loop: sample tasks, roll out and score, estimate advantages, update."""

import dataclasses
import time

from agentrl_jax.algos.advantages import Estimator
from agentrl_jax.learner.optimizer import TrainState
from agentrl_jax.learner.update import Learner
from agentrl_jax.models.transformer import Params
from agentrl_jax.records import Group
from agentrl_jax.rollout.driver import Driver
from agentrl_jax.seeding import seed_at
from agentrl_jax.training.metrics import episodes_of
from agentrl_jax.training.order import batch_at
from agentrl_jax.training.parts import Schedule


@dataclasses.dataclass(frozen=True)
class Loop:
  seed: int
  tasks_per_step: int
  group_size: int
  driver: Driver
  estimator: Estimator
  learner: Learner
  schedule: Schedule

  def step(
    self, step: int, state: TrainState, reference: Params | None
  ) -> tuple[TrainState, list[Group], dict[str, float]]:
    """Step `step`, counted from 1. It consumes `state`, unless the rollout is interrupted."""
    address, learning_rate = (self.seed, "train", step), float(self.schedule(step - 1))
    driver, learner, started = self.driver, self.learner, time.perf_counter()

    tasks = batch_at(driver.env.tasks("train"), step, self.tasks_per_step, (self.seed, "tasks"))
    groups = list(
      driver.roll_out(state.params, tasks, self.group_size, learner.sampling, address, step - 1)
    )
    sampled = time.perf_counter()
    batch = learner.estimate(state.params, reference, groups, self.estimator)
    state, statistics = learner.update(state, batch, learning_rate, seed_at(*address))
    finished = time.perf_counter()

    tokens = sum(episode.policy_tokens for episode in episodes_of(groups))
    statistics |= {
      "learning_rate": learning_rate,
      "time/rollout": sampled - started,
      "time/update": finished - sampled,
      "tokens_per_second": tokens / (finished - started),
    }
    return state, groups, statistics
