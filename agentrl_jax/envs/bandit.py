"""A Bernoulli bandit whose best arm must be found anew in every episode."""

import dataclasses
import random
import string

from agentrl_jax.envs.protocol import Environment, Prompt, opening
from agentrl_jax.records import Feedback, Task


@dataclasses.dataclass(frozen=True)
class BanditState:
  odds: dict[str, float]  # Each arm's chance of paying.
  best: str
  pulled: int = 0


@dataclasses.dataclass(frozen=True)
class Bandit(Environment[BanditState]):
  """One arm pays with chance 0.8 to 1, the others 0 to 0.2.

  The return is the share of pulls that paid. Success is ending on the best arm.
  """

  arms: int = 3
  pulls: int = 6
  instructions: bool = True

  def reset(self, task: Task) -> tuple[BanditState, Prompt]:
    rng = random.Random(task.seed)
    names = string.ascii_lowercase[: self.arms]
    best = rng.choice(names)
    odds = {name: rng.uniform(0, 0.2) + 0.8 * (name == best) for name in names}
    rules = f"One arm pays far more often than the others. You have {self.pulls} pulls. "
    rules += "Reply with the letter of an arm and nothing else."
    text = f"arms {' '.join(names)}"
    return BanditState(odds, best), opening(text, rules if self.instructions else None)

  def step(
    self, state: BanditState, action: str, rng: random.Random
  ) -> tuple[BanditState, Feedback]:
    arm = action.strip().lower().rstrip(".")
    valid = arm in state.odds
    paid = valid and rng.random() < state.odds[arm]
    state = dataclasses.replace(state, pulled=state.pulled + 1)
    done = state.pulled == self.pulls
    return state, Feedback(
      "win" if paid else "loss" if valid else "invalid",
      reward={"payout": paid / self.pulls},
      done=done,
      success=done and arm == state.best,
      valid=valid,
    )

  def fork(self, state: BanditState) -> BanditState:
    return state

  def oracle(self, state: BanditState) -> str:
    return state.best

  def random_action(self, state: BanditState, rng: random.Random) -> str:
    return rng.choice(list(state.odds))
