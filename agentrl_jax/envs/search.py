"""This module asks multi-hop questions over a knowledge graph that is new for every task."""

import dataclasses
import functools
import itertools
import random
import re
from collections.abc import Sequence

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Criterion, Task, ToolCall
from agentrl_jax.core.settings import FLAG, integer, setting
from agentrl_jax.envs.protocol import draw_world
from agentrl_jax.envs.tool_use import StatelessToolEnvironment, ToolState
from agentrl_jax.rewards import exact_match
from agentrl_jax.tools.knowledge_graph import NAMES, RELATIONS, KnowledgeGraph
from agentrl_jax.tools.toolbox import Tool


@dataclasses.dataclass(frozen=True)
class _Puzzle:
  """A puzzle is a graph with the path through it that answers the question."""

  graph: KnowledgeGraph
  relations: tuple[str, ...]  # [hops], in the order they are followed.
  chain: tuple[str, ...]  # [hops + 1], from the person asked about to the answer.


@dataclasses.dataclass(frozen=True)
class GraphSearch(StatelessToolEnvironment):
  """This environment asks questions such as "who is the boss of the rival of ada ?".

  Each hop takes one search.
  """

  hops: int = setting(2, integer(1, 8), "Searches that a question needs.")
  entities: int = setting(16, integer(3, len(NAMES)), "People in a graph.")
  relations: int = setting(3, integer(2, len(RELATIONS)), "Facts about each person.")
  syntax: str = "tags"
  instructions: bool = True
  unseen_questions: bool = setting(
    False, FLAG, "About a fifth of the questions are held out. Otherwise only the graphs are new."
  )

  def __post_init__(self) -> None:
    if self.entities <= self.hops + self.relations:
      raise InputError("env.search.entities must exceed env.search.hops + env.search.relations.")

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return self.hops + 1

  def _puzzle(self, task: Task) -> _Puzzle:
    split = task.data.get("split") if self.unseen_questions else None
    return _generate(task.seed, split, self.hops, self.entities, self.relations)

  def question(self, task: Task) -> str:
    puzzle = self._puzzle(task)
    steps = " ".join(f"the {relation} of" for relation in reversed(puzzle.relations))
    return f"who is {steps} {puzzle.chain[0]} ?"

  def tools(self, task: Task) -> Sequence[Tool]:
    return [self._puzzle(task).graph.search]

  def is_correct(self, task: Task, answer: str) -> bool:
    return exact_match(answer, self.gold(task))

  def same_answer(self, task: Task, first: str, second: str) -> bool:
    return exact_match(first, second)

  def gold(self, task: Task) -> str:
    return self._puzzle(task).chain[-1]

  def progress(self, state: ToolState) -> float:
    return self._links(state.task, state.calls)

  def rubric(self, task: Task) -> Sequence[Criterion]:
    puzzle = self._puzzle(task)

    def link(hop: int) -> Criterion:
      text = f"{puzzle.chain[hop]} {puzzle.relations[hop]}"
      return Criterion(text, lambda episode: self._links(task, episode.calls) > hop)

    return [*map(link, range(self.hops)), Criterion("answer", lambda episode: episode.success)]

  def _links(self, task: Task, calls: Sequence[ToolCall]) -> int:
    """This counts the links from the chain's start that the calls have looked up, without a gap."""
    seen = {
      (_first_name(call.arguments), word)
      for call in calls
      for word in call.result.replace(",", " ").split()
    }
    known = [link in seen for link in itertools.pairwise(self._puzzle(task).chain)]
    return [*known, False].index(False)

  def oracle(self, state: ToolState) -> str:
    puzzle = self._puzzle(state.task)
    asked = [call.arguments.get("query") for call in state.calls]
    for name, relation in zip(puzzle.chain, puzzle.relations, strict=False):
      if (query := f"{name} {relation}") not in asked:
        return self.write_call("search", query=query)
    return self.write_answer(puzzle.chain[-1])

  def random_action(self, state: ToolState, rng: random.Random) -> str:
    """This searches once for each hop, along random relations, and answers with the last result."""
    puzzle = self._puzzle(state.task)
    found = [call.result for call in state.calls if call.result in puzzle.graph.facts]
    name = found[-1] if found else puzzle.chain[0]
    if len(found) >= self.hops:
      return self.write_answer(name)
    return self.write_call("search", query=f"{name} {rng.choice(RELATIONS[: self.relations])}")


def _first_name(arguments: object) -> str:
  return next((word for word in re.findall(r"[a-z]+", str(arguments).lower()) if word in NAMES), "")


@functools.lru_cache(maxsize=1024)
def _generate(seed: int, split: str | None, hops: int, entities: int, relations: int) -> _Puzzle:
  """This returns a seed's puzzle. Given a split, it draws until the question belongs to that."""
  draw = functools.partial(_draw, hops, entities, relations)
  if split is None:
    return draw(random.Random(seed))
  task = Task("", seed, {"split": split})
  return draw_world(task, draw, lambda puzzle: " ".join([puzzle.chain[0], *puzzle.relations]))


def _draw(hops: int, entities: int, relations: int, rng: random.Random) -> _Puzzle:
  while True:
    graph = KnowledgeGraph.generate(rng, entities, relations)
    chain, followed = [rng.choice(list(graph.facts))], []
    for _ in range(hops):
      fresh = [r for r in RELATIONS[:relations] if graph.facts[chain[-1]][r] not in chain]
      if not fresh:
        break
      followed.append(rng.choice(fresh))
      chain.append(graph.facts[chain[-1]][followed[-1]])
    else:
      # The answer must not be a fact about an earlier person.
      if all(chain[-1] not in graph.facts[name].values() for name in chain[:-2]):
        return _Puzzle(graph, tuple(followed), tuple(chain))
