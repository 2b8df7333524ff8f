"""This module has a walk on a fixed graph, in which every move's reward is paid at the end."""

import dataclasses
import random
from typing import NamedTuple

from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.envs.protocol import Prompt, Simulator, reply_of
from agentrl_jax.tools.knowledge_graph import NAMES

ROADS = "north", "south", "east", "west"
PRICES = {"sand": 0, "wool": 1, "gold": 3}
_MOVES = 20
_DETOUR = 0.5  # A road leads to a random trader with this chance.
_SUCCESS = 2 / 3  # An episode with this reward or more is a success.


def _roads_from(trader: str) -> dict[str, tuple[str, str]]:
  """This draws the good that each road yields, and the trader to whom it leads."""
  rng, others = rng_at("trade", trader), [name for name in NAMES if name != trader]
  goods = rng.sample(["sand", *PRICES], len(ROADS))
  return dict(zip(ROADS, zip(goods, rng.sample(others, len(ROADS)), strict=True), strict=True))


MAP = {trader: _roads_from(trader) for trader in NAMES}


class Journey(NamedTuple):
  """This state holds the trader whom the agent has reached, and the prices of its goods so far."""

  trader: str
  prices: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Trade(Simulator[Journey]):
  """The agent takes twenty roads on a fixed map of traders, and each road yields its own good.

  A road leads to its own trader half of the time, and otherwise to a random one. The agent sees
  the good and the trader, but never a price. The only reward comes at the end, and is the goods'
  mean price as a share of the top price. An invalid action yields sand, and the agent stays.
  """

  stop_strings = ROADS
  turns_needed = _MOVES

  def reset(self, task: Task) -> tuple[Journey, Prompt]:
    trader = random.Random(task.seed).choice(NAMES)
    return Journey(trader), trader

  def step(self, state: Journey, action: str, rng: random.Random) -> tuple[Journey, Feedback]:
    valid = (road := reply_of(action)) in ROADS
    good, trader = MAP[state.trader][road] if valid else ("sand", state.trader)
    if valid and rng.random() < _DETOUR:
      trader = rng.choice(NAMES)
    state = Journey(trader, (*state.prices, PRICES[good]))
    if len(state.prices) < _MOVES:
      return state, Feedback(f" {good} {trader}", valid=valid, inline=True)
    reward = sum(state.prices) / (_MOVES * PRICES["gold"])
    return state, Feedback(reward=reward, done=True, success=reward >= _SUCCESS, valid=valid)

  def progress(self, state: Journey) -> float:
    return state.prices.count(PRICES["gold"])

  def oracle(self, state: Journey) -> str:
    return next(road for road, (good, _) in MAP[state.trader].items() if good == "gold")

  def random_action(self, state: Journey, rng: random.Random) -> str:
    return rng.choice(ROADS)
