"""This module has the policy score passages one at a time, which then ranks them."""

import dataclasses
import random
from typing import NamedTuple

from agentrl_jax.core.records import Feedback, Message, Task
from agentrl_jax.core.settings import integer, setting
from agentrl_jax.envs.protocol import Prompt, chat_prompt
from agentrl_jax.envs.retrieval.catalogue import Collection, Need
from agentrl_jax.rewards.ranks import ndcg, relevance_score

_RULES = "Score how relevant the passage is to the query, from 0 to 10. Reply with the score alone."


class RerankState(NamedTuple):
  """This state holds a question, the passages to score for it, and their scores so far."""

  need: Need
  candidates: tuple[int, ...]
  scores: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Rerank(Collection[RerankState]):
  """Each turn shows the query and one passage, in a new context, and the policy scores that.

  The reward is the NDCG of the resulting order, in which a relevant passage comes after any that
  tie with it. The episode is a success if a relevant one is first. The irrelevant passages are the
  search's best for the question, filled up with random ones.
  """

  candidates: int = setting(4, integer(2, 100), "Passages to score, of which some are relevant.")

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return self.candidates

  def reset(self, task: Task) -> tuple[RerankState, Prompt]:
    need, rng, count = self.need(task), random.Random(task.seed), len(self.passages)
    found = [*need.relevant[: self.candidates - 1], *self.index.ranked(need.question)]
    found += rng.sample(range(count), min(self.candidates, count))
    chosen = list(dict.fromkeys(found))[: self.candidates]
    state = RerankState(need, tuple(rng.sample(chosen, len(chosen))))
    return state, self._shown(state)

  def step(
    self, state: RerankState, action: str, rng: random.Random
  ) -> tuple[RerankState, Feedback]:
    score = relevance_score(action)
    info = {} if score is None else {"score": score, "relevant": self._is_relevant(state)}
    state = state._replace(scores=(*state.scores, -1 if score is None else score))
    if len(state.scores) < len(state.candidates):
      return state, Feedback(valid=bool(info), context=self._shown(state), info=info)
    pairs = zip(state.scores, state.candidates, strict=True)
    order = [hit for _, hit in sorted((-x, each in state.need.relevant) for x, each in pairs)]
    gain = ndcg(order, sum(order))
    return state, Feedback("", {"ndcg": gain}, True, order[0], bool(info), info=info)

  def oracle(self, state: RerankState) -> str:
    return "9" if self._is_relevant(state) else "0"

  def random_action(self, state: RerankState, rng: random.Random) -> str:
    return str(rng.randrange(10))

  def _is_relevant(self, state: RerankState) -> bool:
    return state.candidates[len(state.scores)] in state.need.relevant

  def _shown(self, state: RerankState) -> tuple[Message, ...]:
    question, passage = state.need.question, self.passages[state.candidates[len(state.scores)]]
    text = f"{passage.title}\n{passage.text}".strip() if self.splits else passage.text
    if not self.instructions:
      return chat_prompt(f"{question} ? {text}", None)
    return chat_prompt(f"Query: {question}\nPassage: {text}", _RULES)
