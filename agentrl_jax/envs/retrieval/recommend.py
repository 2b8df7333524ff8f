"""This module has the policy give a ranked list, to a user who has several interests."""

import dataclasses
import functools
import random
from collections.abc import Mapping
from typing import NamedTuple

from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.core.settings import FLAG, integer, setting
from agentrl_jax.envs.protocol import Prompt, Simulator, chat_prompt, reply_of
from agentrl_jax.rewards.ranks import discount, ndcg
from agentrl_jax.tools.knowledge_graph import NAMES

ITEMS = tuple(
  "jazz rock folk opera chess poker rugby golf pizza curry sushi salad tulip cedar coral amber "
  "comet atlas robot piano kayak yoga wine film".split()
)
INTERESTS = {"broad": 6, "middling": 3, "narrow": 1}  # A user has so many items in each.


class ListState(NamedTuple):
  """This state holds the user and the list so far, in which any word takes a rank."""

  user: str
  listed: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Recommend(Simulator[ListState]):
  """The prompt names a user, and the policy lists items for them, by default one in each turn.

  Each user's interests never change, and nothing shows them. An item in one of them earns its share
  of the list's NDCG, in a reward part named after that interest, unless it is repeated. A list of
  only such items is a success.
  """

  users: int = setting(16, integer(1, len(NAMES)), "Users, each with three interests.")
  length: int = setting(4, integer(2, sum(INTERESTS.values())), "Items in a list.")
  at_once: bool = setting(False, FLAG, "The whole list is one turn, and not a turn for each item.")
  instructions: bool = True

  @property
  def stop_strings(self) -> tuple[str, ...]:  # type: ignore[override]
    return () if self.at_once else ITEMS

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return 1 if self.at_once else self.length

  def reset(self, task: Task) -> tuple[ListState, Prompt]:
    user = random.Random(task.seed).choice(NAMES[: self.users])
    rules = f"List {self.length} of these that the user likes, best first: {', '.join(ITEMS)}."
    return ListState(user), chat_prompt(user, rules * self.instructions)

  def step(self, state: ListState, action: str, rng: random.Random) -> tuple[ListState, Feedback]:
    count, start = self.length if self.at_once else 1, len(state.listed)
    words = reply_of(action).lower().replace(",", " ").split()
    state = state._replace(listed=state.listed + tuple([*words, *[""] * count][:count]))
    liked, listed = _interests(state.user), state.listed
    served = [liked.get(item) if item not in listed[:n] else None for n, item in enumerate(listed)]
    reward, best = dict.fromkeys(INTERESTS, 0.0), sum(map(discount, range(1, self.length + 1)))
    for rank, interest in enumerate(served[start:], start + 1):
      if interest:
        reward[interest] += discount(rank) / best
    info: dict[str, object] = {
      "candidates": [[float(own == name) for name in INTERESTS] for own in served[start:]],
      "liked": [item for item in listed[start:] if item in liked and listed.count(item) == 1],
    }
    valid = len(words) == count and {*words} <= {*ITEMS}
    if len(listed) < self.length:
      return state, Feedback(",", reward, valid=valid, inline=True, info=info)
    hits, late = list(map(bool, served)), served[self.length // 2 :]
    info |= {"ndcg": ndcg(hits, self.length), "late_hits": sum(map(bool, late)) / len(late)}
    info["coverage"] = len({*served} - {None}) / len(INTERESTS)
    return state, Feedback("", reward, True, all(hits), valid, info=info)

  def oracle(self, state: ListState) -> str:
    """This oracle starts with an item of each interest."""
    liked = _interests(state.user)
    order = [*{interest: item for item, interest in liked.items()}.values(), *liked]
    left = [item for item in dict.fromkeys(order) if item not in state.listed]
    return " ".join(left[: self.length if self.at_once else 1])

  def random_action(self, state: ListState, rng: random.Random) -> str:
    left = [item for item in ITEMS if item not in state.listed]
    return " ".join(rng.sample(left, self.length if self.at_once else 1))


@functools.cache
def _interests(user: str) -> Mapping[str, str]:
  """This maps each item that a user likes to the interest that it belongs to."""
  names = [name for name, count in INTERESTS.items() for _ in range(count)]
  return dict(zip(rng_at("interests", user).sample(ITEMS, len(names)), names, strict=True))
