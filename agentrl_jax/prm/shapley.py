"""This PRM credits a question with the Shapley values of the facts that it obtains (ProMed)."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from agentrl_jax.core.records import Episode, Segment, Task
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.prm.gold import answer_probe
from agentrl_jax.prm.protocol import Assessment, Models, ProcessReward, on_turn_ends
from agentrl_jax.text.chat import ChatFormat

_ORDERS = 50  # With more orders of the facts than this, so many are drawn.
_TEMPERATURE = 2.0
_ANSWER_REWARD = 3.0


def orders_of(count: int, name: str) -> list[Sequence[int]]:
  """This returns all orders of some facts, or a sample of them that depends only on `name`."""
  if math.factorial(count) <= _ORDERS:
    return list(itertools.permutations(range(count)))
  rng = rng_at("shapley", name)
  return [rng.sample(range(count), count) for _ in range(_ORDERS)]


def shapley_values(
  orders: Sequence[Sequence[int]], worth: Mapping[frozenset[int], float]
) -> np.ndarray:
  """This returns each fact's mean gain in the worth of those before it, [facts]."""
  gains = np.zeros(len(orders[0]))
  for order in orders:
    for place, fact in enumerate(order):
      gains[fact] += worth[frozenset(order[: place + 1])] - worth[frozenset(order[:place])]
  return gains / len(orders)


@dataclasses.dataclass(frozen=True)
class ShapleyGain(ProcessReward):
  """A task's facts are the observations that its oracle gets.

  Some facts are worth the policy's mean log-probability of the right answer's tokens after just
  those exchanges. A turn that first obtains a fact earns softmax(Shapley value / 2) (1 + correct)
  for it, and the last turn earns 3 if it is correct.
  """

  chat: ChatFormat
  gold: Callable[[Task], str]
  expert: Callable[[Task], Episode]

  def read(self, models: Models, episodes: Sequence[Episode]) -> np.ndarray:
    """This returns the gain of each of the T turns, [E, T]."""
    tasks = {episode.task.id: episode.task for episode in episodes}
    experts = {name: self.expert(task) for name, task in tasks.items()}
    orders = {name: orders_of(max(len(x.turns) - 1, 0), name) for name, x in experts.items()}
    probes = {
      (name, known): self._probe(experts[name], known)
      for name, own in orders.items()
      for known in dict.fromkeys(frozenset(x[:n]) for x in own for n in range(len(x) + 1))
      if experts[name].turns
    }
    totals = self.reader.logprobs(models.policy, list(probes.values())).sum(-1)
    worth: dict[str, dict[frozenset[int], float]] = {name: {} for name in tasks}
    for ((name, known), probe), total in zip(probes.items(), totals, strict=True):
      worth[name][known] = total / probe.policy_tokens
    odds = {x: np.exp(shapley_values(orders[x], worth[x]) / _TEMPERATURE) for x in tasks}
    gains = np.zeros((len(episodes), max(len(episode.turns) for episode in episodes)))
    for row, episode in zip(gains, episodes, strict=True):
      seen, own = [turn.feedback.observation for turn in episode.turns], odds[episode.task.id]
      for fact, share in zip(experts[episode.task.id].turns, own / own.sum(), strict=False):
        if fact.feedback.observation in seen:
          row[seen.index(fact.feedback.observation)] += share
    return gains

  def assess(self, outputs: np.ndarray, episode: Episode) -> Assessment:
    rewards = outputs[: len(episode.turns)] * (1 + episode.success)
    rewards[-1] += _ANSWER_REWARD * episode.success
    return Assessment(on_turn_ends(episode, rewards), outputs.sum())

  def _probe(self, expert: Episode, known: frozenset[int]) -> Episode:
    """This puts the right answer after the oracle's exchanges with these indices."""
    context: Segment = expert.turns[0].action.path()[-2]
    for index in sorted(known):
      for segment in (expert.turns[index].action, expert.turns[index + 1].action.path()[-2]):
        context = dataclasses.replace(segment, parent=context)
    return answer_probe(self.chat, expert, context, self.gold(expert.task))
