"""This module has a task of many turns, whose states recur and whose length sets its difficulty."""

import dataclasses
import random
from typing import NamedTuple

from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.settings import FRACTION, integer, setting
from agentrl_jax.envs.games.walk import REWARD
from agentrl_jax.envs.protocol import SHAPING, Prompt, Simulator, reply_of
from agentrl_jax.tools.knowledge_graph import NAMES

DOORS = ("A", "B", "C", "D")


class CorridorState(NamedTuple):
  """This state holds the rooms that are still to be crossed, from the current one on."""

  rooms: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Corridor(Simulator[CorridorState]):
  """The policy sees the name of its room and picks a door, and it wins by crossing every room.

  A name has the same right door in every task, and each task draws its rooms anew. A wrong door
  leads back to the same room, unless it is a trap. A trap or an invalid action loses at once. The
  dense reward adds 1 / `length` for each room that is crossed.
  """

  length: int = setting(4, integer(1, 1000), "Rooms to cross.")
  names: int = setting(8, integer(1, len(NAMES)), "Names of rooms, each with its own right door.")
  traps: float = setting(0.15, FRACTION, "The chance that a wrong door is a trap.")
  reward: str = REWARD.field()
  stop_strings = DOORS

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return self.length

  def reset(self, task: Task) -> tuple[CorridorState, Prompt]:
    rooms = random.Random(task.seed).choices(range(self.names), k=self.length)
    return CorridorState(tuple(rooms)), f" {NAMES[rooms[0]]}"

  def step(
    self, state: CorridorState, action: str, rng: random.Random
  ) -> tuple[CorridorState, Feedback]:
    door = reply_of(action)
    valid, is_right = door in DOORS, door == self.oracle(state)
    state = CorridorState(state.rooms[is_right:])
    won, lost = not state.rooms, not valid or (not is_right and rng.random() < self.traps)
    reward = {"goal": float(won)}
    if self.reward == "dense":
      reward[SHAPING] = is_right / self.length
    if won or lost:
      return state, Feedback(reward=reward, done=True, success=won, valid=valid)
    return state, Feedback(f" {NAMES[state.rooms[0]]}", reward, inline=True)

  def progress(self, state: CorridorState) -> float:
    return -len(state.rooms)

  def oracle(self, state: CorridorState) -> str:
    return DOORS[state.rooms[0] % len(DOORS)]

  def random_action(self, state: CorridorState, rng: random.Random) -> str:
    return rng.choice(DOORS)
