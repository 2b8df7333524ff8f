"""These strategies let a guide, such as the oracle, play the start or the end of some episodes."""

import dataclasses
from collections.abc import Sequence

from agentrl_jax.core.records import Source
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.envs.protocol import Player
from agentrl_jax.rollout.context import RolloutContext
from agentrl_jax.rollout.requests import GroupRequest
from agentrl_jax.rollout.runner import EpisodeRunner


@dataclasses.dataclass(frozen=True)
class Guided:
  """In a share of the groups, the guide first plays the task alone, in n turns.

  With `rolls_in`, the group then starts from one of the n states in which the guide acted (PPO++).
  Otherwise the policy takes 1 to n turns, and the guide finishes (AggreVaTeD). The guide's turns
  are masked.
  """

  guide: Player
  rolls_in: bool
  chance: float
  until: float  # After this share of the run, no group has a guide.

  def __call__(
    self, context: RolloutContext, requests: Sequence[GroupRequest]
  ) -> list[list[EpisodeRunner]]:
    rngs = [rng_at(*request.address, "guide") for request in requests]
    alone = {
      n: context.open(request, len(request.episodes), request.episodes[0])
      for n, request in enumerate(requests)
      if request.progress < self.until and rngs[n].random() < self.chance
    }
    context.run(list(alone.values()), turns=0)
    states: dict[int, list[EpisodeRunner]] = {n: [] for n in alone}
    while live := [n for n, runner in alone.items() if not runner.episode]:
      for n in live:
        states[n].append(context.fork(alone[n], alone[n].address) if self.rolls_in else alone[n])
      context.call_each(EpisodeRunner.play, [(alone[n], self.guide) for n in live])
    groups, own_turns = [], dict[EpisodeRunner, int]()
    for n, request in enumerate(requests):
      indices, turn = range(len(request.episodes)), rngs[n].randrange(len(states.get(n) or [0]))
      if self.rolls_in and turn:
        groups.append([context.fork(states[n][turn], (*request.address, i)) for i in indices])
        for runner in groups[-1]:
          runner.source = Source.ASSISTED
      else:
        groups.append([context.open(request, index) for index in indices])
        own_turns |= dict.fromkeys(
          groups[-1] if states.get(n) and not self.rolls_in else (), turn + 1
        )
    self._roll_out(context, own_turns)
    context.run([runner for group in groups for runner in group if not runner.episode])
    return groups

  def _roll_out(self, context: RolloutContext, own_turns: dict[EpisodeRunner, int]) -> None:
    """This lets the policy take so many turns of each episode, and the guide the rest."""
    for runner in own_turns:  # Those that end early count too, or they would bias `success`.
      runner.source = Source.ASSISTED
    for turn in range(max(own_turns.values(), default=0)):
      context.run([x for x, count in own_turns.items() if turn < count and not x.episode], turns=1)
    while live := [runner for runner in own_turns if not runner.episode]:
      context.call_each(EpisodeRunner.play, [(runner, self.guide) for runner in live])
