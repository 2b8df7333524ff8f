"""Where a step's episodes are played. A strategy chooses them, in one wave or several."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from agentrl_jax.models.distribution import Sampling
from agentrl_jax.records import Group
from agentrl_jax.rollout.decoding import Weights
from agentrl_jax.rollout.driver import Attend, Driver, Stint
from agentrl_jax.rollout.orders import Member, Order
from agentrl_jax.rollout.play import Play
from agentrl_jax.seeding import Address


class Field(contextlib.ExitStack):
  """It closes every play that it has opened."""

  def __init__(
    self, driver: Driver, weights: Weights, sampling: Sampling, version: int, attend: Attend
  ) -> None:
    super().__init__()
    self.driver, self.weights, self.sampling = driver, weights, sampling
    self.version, self.attend = version, attend
    self.watch: Callable[[Play], None] = lambda play: None  # Sees each play before each turn.

  def open(self, order: Order, index: int, member: Member | None = None) -> Play:
    member = member or order.members[index]
    rules = dataclasses.replace(self.driver.rules, budgets=member.budgets)
    play = Play(rules, order.task, (*order.address, index), member.source, member.hint)
    return self.enter_context(contextlib.closing(play))

  def fork(self, play: Play, address: Address) -> Play:
    return self.enter_context(contextlib.closing(play.fork(address)))

  def run(
    self, plays: Sequence[Play], branch: Callable[[Play], Play | None] = lambda play: None
  ) -> None:
    """To their ends, with any forks that `branch` gives before a turn."""

    def before_turn(play: Play) -> Play | None:
      self.watch(play)
      return branch(play)

    if plays:
      stint = Stint(self.version, self.driver.sampler.prompt_rows > 0, before_turn)
      self.driver.advance(self.weights, plays, self.sampling, stint, self.attend)


Strategy = Callable[[Field, Sequence[Order]], list[list[Play]]]  # Each order's, all finished.


def independent(field: Field, orders: Sequence[Order]) -> list[list[Play]]:
  groups = [[field.open(order, i) for i in range(len(order.members))] for order in orders]
  field.run([play for plays in groups for play in plays])
  return groups


def as_groups(orders: Sequence[Order], played: Sequence[Sequence[Play]]) -> list[Group]:
  return [
    Group(order.task, tuple(play.so_far() for play in plays))
    for order, plays in zip(orders, played, strict=True)
  ]
