"""This file holds the environment and the config of docs/tutorial.md."""

import dataclasses
import random
from typing import NamedTuple

from ml_collections import ConfigDict

from agentrl_jax import default_config
from agentrl_jax.envs import Environment, Feedback, Task
from agentrl_jax.parts import integer, setting


class State(NamedTuple):
  secret: int
  low: int  # The hints so far leave the numbers from `low` to `high`.
  high: int


@dataclasses.dataclass(frozen=True)
class Guess(Environment[State]):
  """The policy must find a secret number from the hints "higher" and "lower"."""

  largest: int = setting(7, integer(2, 9), "The secret is a number from 1 to this.")

  def reset(self, task: Task) -> tuple[State, str]:
    secret = random.Random(task.seed).randint(1, self.largest)
    return State(secret, 1, self.largest), f"guess a number from 1 to {self.largest}"

  def step(self, state: State, action: str, rng: random.Random) -> tuple[State, Feedback]:
    if (action := action.strip()) not in list("123456789"):
      return state, Feedback("invalid", valid=False)
    if (guess := int(action)) == state.secret:
      return state, Feedback(reward=1.0, done=True, success=True)
    if guess < state.secret:
      return state._replace(low=max(state.low, guess + 1)), Feedback("higher")
    return state._replace(high=min(state.high, guess - 1)), Feedback("lower")

  def oracle(self, state: State) -> str:
    return str((state.low + state.high) // 2)

  def random_action(self, state: State, rng: random.Random) -> str:
    return str(rng.randint(1, self.largest))


def get_config() -> ConfigDict:
  config = default_config()
  config.env.name = Guess
  config.model.layers = 2
  config.cold_start.steps = 150
  config.cold_start.expert_rate = 0.3  # The other demonstrations are random.
  config.rollout.tasks = 8
  config.rollout.max_turns = 3
  config.rollout.max_turn_tokens = 4
  config.rollout.max_tokens = 64
  config.learner.micro_batch_tokens = 256
  config.steps = 40
  config.eval.every = 10
  config.eval.tasks = 256
  return config
