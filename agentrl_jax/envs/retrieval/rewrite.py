"""This module has the policy rewrite a request as a query for a search engine."""

import dataclasses
import random

from agentrl_jax.core.records import Feedback, Task
from agentrl_jax.envs.protocol import Prompt, chat_prompt, reply_of
from agentrl_jax.envs.retrieval.catalogue import Collection, Need, random_description
from agentrl_jax.envs.tool_use import with_history

_RULES = "Rewrite the last request as one query for a search engine. Reply with the query alone."
_NOT_FOUND = 1000  # A passage that is lower than this, or does not match, is given this rank.


@dataclasses.dataclass(frozen=True, eq=False)
class Rewrite(Collection[Need]):
  """The policy's reply is searched for, and wins if a relevant passage comes first.

  The feedback's info has that passage's `rank`, and its `reciprocal_rank`.
  """

  def reset(self, task: Task) -> tuple[Need, Prompt]:
    need = self.need(task)
    return need, with_history(task, chat_prompt(need.question, _RULES * self.instructions))

  def step(self, state: Need, action: str, rng: random.Random) -> tuple[Need, Feedback]:
    query = reply_of(action)
    rank = min(self.index.rank_of(query, state.relevant), _NOT_FOUND) if query else _NOT_FOUND
    info, won = {"rank": rank, "reciprocal_rank": 1 / rank}, rank == 1
    return state, Feedback(reward=float(won), done=True, success=won, valid=bool(query), info=info)

  def oracle(self, state: Need) -> str:
    passage = self.passages[state.relevant[0]]
    return passage.title if self.splits else passage.text

  def random_action(self, state: Need, rng: random.Random) -> str:
    return rng.choice(self.passages).title or "?" if self.splits else random_description(rng)
