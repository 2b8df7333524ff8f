"""In this environment the policy must find a number from the hints "higher" and "lower".

agentrl launch --config=examples/own_environment.py
"""

import random

from ml_collections import ConfigDict

from agentrl_jax import default_config
from agentrl_jax.envs import Environment, Feedback, Task


class GuessTheNumber(Environment[int]):
  def reset(self, task: Task) -> tuple[int, str]:
    return random.Random(task.seed).randint(1, 7), "guess a number from 1 to 7"

  def step(self, secret: int, action: str, rng: random.Random) -> tuple[int, Feedback]:
    if (action := action.strip()) not in list("1234567"):
      return secret, Feedback("invalid", valid=False)
    if int(action) == secret:
      return secret, Feedback(reward=1.0, done=True, success=True)
    return secret, Feedback("higher" if secret > int(action) else "lower")

  def random_action(self, secret: int, rng: random.Random) -> str:
    return str(rng.randint(1, 7))


def get_config() -> ConfigDict:
  config = default_config()
  config.env.name = GuessTheNumber
  config.steps = 60
  config.cold_start.steps = 40
  config.cold_start.expert_rate = 0.0  # There is no oracle: random guesses teach the format.
  config.rollout.max_turns = 3
  return config
