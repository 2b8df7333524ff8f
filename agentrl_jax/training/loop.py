"""The one loop: sample tasks, roll out and score, estimate advantages, update."""

import dataclasses
import time
from collections.abc import Sequence

import numpy as np

from agentrl_jax.algos.advantages import Estimator
from agentrl_jax.learner.optimizer import TrainState
from agentrl_jax.learner.update import Learner
from agentrl_jax.models.decoder import Params
from agentrl_jax.records import Group
from agentrl_jax.seeding import seed_at
from agentrl_jax.training.metrics import episodes_of
from agentrl_jax.training.parts import Schedule
from agentrl_jax.training.rollouts import Rollouts
from agentrl_jax.training.supervision import Supervisor


@dataclasses.dataclass(frozen=True)
class Outcome:
  groups: Sequence[Group]
  advantages: np.ndarray  # [E, L], of the episodes that did not fail.
  statistics: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Loop:
  seed: int
  rollouts: Rollouts
  supervisor: Supervisor
  estimator: Estimator
  learner: Learner
  schedule: Schedule

  def step(self, step: int, state: TrainState, start: Params | None) -> tuple[TrainState, Outcome]:
    """Step `step`, counted from 1. It consumes `state`, unless the rollout is interrupted.

    `start` is the policy before RL, if any part reads it.
    """
    learning_rate, seed = float(self.schedule(step - 1)), seed_at(self.seed, "train", step)

    started = time.perf_counter()
    groups = self.rollouts.for_step(step, state.policy, start)
    sampled = time.perf_counter()
    review = self.supervisor.review(state, start, groups)
    estimator = self.supervisor.estimator(self.estimator, step)
    batch = self.learner.estimate(state.policy, start, review.groups, estimator)
    state, of_prm = self.supervisor.learn(state, start, review, step)
    state, statistics = self.learner.update(state, batch, learning_rate, seed)
    statistics |= of_prm | self.rollouts.curriculum.observe(groups)
    finished = time.perf_counter()

    actions = [turn.action for episode in episodes_of(groups) for turn in episode.turns]
    statistics |= {
      "learning_rate": learning_rate,
      "staleness": max((step - 1 - action.version for action in actions), default=0),
      "time/rollout": sampled - started,
      "time/update": finished - sampled,
      "tokens_per_second": sum(len(action.tokens) for action in actions) / (finished - started),
    }
    return state, Outcome(review.groups, np.asarray(batch.targets.advantages), statistics)
