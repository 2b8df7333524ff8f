"""This module makes its own tasks from text, by masking words or by shuffling sentences."""

import dataclasses
import functools
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import nested
from agentrl_jax.core.records import Task
from agentrl_jax.core.settings import FLAG, integer, setting
from agentrl_jax.envs.protocol import draw_world
from agentrl_jax.envs.tool_use import StatelessToolEnvironment, ToolState
from agentrl_jax.rewards import exact_match
from agentrl_jax.tools.knowledge_graph import NAMES, RELATIONS, KnowledgeGraph
from agentrl_jax.tools.retrieval import CorpusSearchPart
from agentrl_jax.tools.toolbox import Tool

_SALIENT = re.compile(r"(?<=[^.!?]\s)[A-Z]\w+|\b\d+(?:[.,]\d+)*\b")  # These are names and numbers.
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
_PEOPLE, _RELATIONS = NAMES[:16], RELATIONS[:3]


class _Puzzle(NamedTuple):
  """A puzzle is a text with gaps or in disorder, with the searches that solve it."""

  source: str | None  # This is the passage that it was made from, which only one split may have.
  text: str
  answers: Sequence[str]
  queries: Sequence[str] = ()
  tools: Sequence[Tool] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Cloze(StatelessToolEnvironment):
  """The policy fills a text's masked words by searching, or puts its sentences back in order.

  The text is a passage of `tools.search.corpus`, or else a chain of facts from a new knowledge
  graph. An answer has a word or a sentence's number for each place, separated by semicolons, and
  earns the share of them that are right.
  """

  places: int = setting(2, integer(1, 8), "Words that are masked, or sentences that are shuffled.")
  reorder: bool = setting(False, FLAG, "Sentences are shuffled, and there is no search.")
  search: Any = nested(CorpusSearchPart, "tools.search")  # noqa: RUF009
  syntax: str = "tags"
  instructions: bool = True

  def __post_init__(self) -> None:
    if self.reorder and self.places < 2:
      raise InputError("env.cloze.reorder needs env.cloze.places to be 2 or more.")

  @property
  def turns_needed(self) -> int:  # type: ignore[override]
    return 1 if self.reorder else 2 if self._corpus else self.places + 1

  @functools.cached_property
  def _corpus(self) -> Any:
    return self.search.build(None) if self.search and self.search.corpus else None

  @functools.cached_property
  def _usable(self) -> list[str]:
    parts = _SENTENCE_END.split if self.reorder else _SALIENT.findall
    texts = [p.text for p in self._corpus.passages if len({*parts(p.text)}) >= self.places]
    if len(texts) < 10:
      kind = "sentences" if self.reorder else "names or numbers"
      raise InputError(
        f"Only {len(texts)} passage(s) of {self.search.corpus} have {self.places} {kind}. Give it "
        "ten or more, or lower env.cloze.places."
      )
    return texts

  def _puzzle(self, task: Task) -> _Puzzle:
    return _drawn(self, task.seed, task.data.get("split"))

  def draw(self, rng: random.Random) -> _Puzzle:
    """This makes a puzzle of either split."""
    if not self._corpus:
      return self._of_graph(rng)
    text = rng.choice(self._usable)
    if self.reorder:
      return _shuffled(text, list(dict.fromkeys(_SENTENCE_END.split(text)))[: self.places], rng)
    words = list(dict.fromkeys(_SALIENT.findall(text)))
    hidden, masked = sorted(rng.sample(words, self.places), key=words.index), text
    for number, word in enumerate(hidden):  # Letters, since a later word may be a number.
      masked = re.sub(
        rf"(?<![\w_]){re.escape(word)}(?![\w_]|[.,]\d)", f"_{chr(97 + number)}_", masked
      )
    return _Puzzle(text, masked, hidden, [" ".join(masked.split()[:16])], [self._corpus])

  def _of_graph(self, rng: random.Random) -> _Puzzle:
    graph = KnowledgeGraph.generate(rng, len(_PEOPLE), len(_RELATIONS))
    chain, relations = [rng.choice(_PEOPLE)], rng.choices(_RELATIONS, k=self.places)
    for relation in relations:
      chain.append(graph.facts[chain[-1]][relation])
    queries = [f"{name} {relation}" for name, relation in zip(chain, relations, strict=False)]
    if len({*chain}) < len(chain):  # The order would be ambiguous.
      return self._of_graph(rng)
    if self.reorder:
      return _shuffled(
        None, [f"{x} {name}" for x, name in zip(queries, chain[1:], strict=True)], rng
      )
    text = f"{chain[0]} " + " ".join(f"{relation} _" for relation in relations)
    return _Puzzle(None, text, chain[1:], queries, [graph.search])

  def question(self, task: Task) -> str:
    wanted = "the sentences' numbers in their right order" if self.reorder else "the masked words"
    request = f"Give {wanted}, separated by semicolons.\n" * self.instructions
    return request + self._puzzle(task).text

  def tools(self, task: Task) -> Sequence[Tool]:
    return self._puzzle(task).tools

  def gold(self, task: Task) -> str:
    return " ; ".join(self._puzzle(task).answers)

  def is_correct(self, task: Task, answer: str) -> bool:
    return self.rewards(task, answer, False)["correct"] == 1

  def rewards(self, task: Task, answer: str, correct: bool) -> Mapping[str, float]:
    given, wanted = answer.split(";"), self._puzzle(task).answers
    return {"correct": sum(map(exact_match, given, wanted)) / max(len(given), len(wanted))}

  def oracle(self, state: ToolState) -> str:
    if left := self._puzzle(state.task).queries[len(state.calls) :]:
      return self.write_call("search", query=left[0])
    return self.write_answer(self.gold(state.task))

  def random_action(self, state: ToolState, rng: random.Random) -> str:
    """In a graph, this follows random relations. Otherwise it guesses from the text's own words."""
    puzzle, found = self._puzzle(state.task), [call.result for call in state.calls]
    if self.reorder or self._corpus:
      choices = puzzle.answers if self.reorder else re.findall(r"\w+", puzzle.text) * self.places
      return self.write_answer(" ; ".join(rng.sample(choices, self.places)))
    if len(found) < self.places:
      name = found[-1] if found else puzzle.text.split()[0]
      return self.write_call("search", query=f"{name} {rng.choice(_RELATIONS)}")
    return self.write_answer(" ; ".join(found))


@functools.lru_cache(maxsize=1024)
def _drawn(env: Cloze, seed: int, split: str | None) -> _Puzzle:
  return draw_world(Task("", seed, {"split": split}), env.draw, lambda puzzle: puzzle.source)


def _shuffled(source: str | None, sentences: Sequence[str], rng: random.Random) -> _Puzzle:
  shown = rng.sample(sentences, len(sentences))
  text = "\n".join(f"{number} {sentence}" for number, sentence in enumerate(shown, 1))
  return _Puzzle(source, text, [str(shown.index(sentence) + 1) for sentence in sentences])
