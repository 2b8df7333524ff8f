"""This module has a small catalogue, whose users ask for things in other words than its own."""

import dataclasses
import functools
import itertools
import logging
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import nested
from agentrl_jax.core.records import Task
from agentrl_jax.data.passages import Passage, read_passages
from agentrl_jax.envs.diagnostics.lookup import KEYS
from agentrl_jax.envs.protocol import Simulator, State, draw_world
from agentrl_jax.tools.ranking import Index
from agentrl_jax.tools.retrieval import CorpusSearchPart

# Each attribute maps the catalogue's words to the users'.
ATTRIBUTES = (
  {"red": "ruby", "blue": "azure", "green": "jade", "black": "ebony"},
  {"wood": "oak", "steel": "iron", "glass": "crystal", "clay": "ceramic"},
  {"lamp": "light", "chair": "seat", "cup": "mug", "box": "crate"},
)
_ITEMS = list(itertools.product(*ATTRIBUTES))
PASSAGES = [Passage(name, " ".join(words)) for name, words in zip(KEYS, _ITEMS, strict=True)]


def request_for(item: int) -> str:
  """This describes an item in its users' words."""
  return " ".join(own[word] for own, word in zip(ATTRIBUTES, _ITEMS[item], strict=True))


def random_description(rng: random.Random) -> str:
  """This describes a random item in the catalogue's words."""
  return rng.choice(PASSAGES).text


def requested_item(task: Task) -> int:
  """This returns the item that a task asks for. A fifth of the items are only held out."""
  return draw_world(task, lambda rng: rng.randrange(len(PASSAGES)), request_for)


class Need(NamedTuple):
  """A need is a user's question, with the indices of the passages that are relevant to it."""

  question: str
  relevant: Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Collection(Simulator[State]):
  """This is the base of environments over the catalogue, or over a user's corpus and questions.

  A question's answers are then the titles of its relevant passages.
  """

  search: Any = nested(CorpusSearchPart, "tools.search")  # noqa: RUF009
  splits: Mapping[str, Sequence[Task]] | None = dataclasses.field(default=None, repr=False)
  instructions: bool = True

  def __post_init__(self) -> None:
    tasks = [task for own in (self.splits or {}).values() for task in own]
    for task in tasks:
      if not self.need(task).relevant:
        raise InputError(
          f"Task {task.id} has the answers {list(task.data['answers'])!r:.80}, and no passage of "
          f"{self.search.corpus} has such a title. Give the titles of its relevant passages."
        )
    answers = (answer for task in tasks for answer in task.data["answers"])
    if unknown := [*dict.fromkeys(x for x in answers if _plain(x) not in self._by_title)]:
      logging.getLogger(__name__).warning(
        f"{len(unknown)} answer(s), such as {unknown[0]!r:.60}, are the title of no passage of "
        f"{self.search.corpus}, so they make none relevant. Check their spelling."
      )

  def tasks(self, split: str) -> Sequence[Task]:
    return self.splits[split] if self.splits else super().tasks(split)

  @functools.cached_property
  def passages(self) -> Sequence[Passage]:
    """These are the passages of `tools.search.corpus`, or else the catalogue's."""
    return read_passages(self.search.corpus) if self.splits else PASSAGES

  @functools.cached_property
  def index(self) -> Index:
    """This ranks the passages. The catalogue's all have three words, so BM25 would add nothing."""
    texts = [f"{p.title} {p.text}" if self.splits else p.text for p in self.passages]
    ranking = self.search or CorpusSearchPart()
    is_plain = not self.splits and ranking.encoder == "bm25"
    return (dataclasses.replace(ranking, encoder="words") if is_plain else ranking).index(texts)

  @functools.cached_property
  def _by_title(self) -> Mapping[str, Sequence[int]]:
    found: dict[str, list[int]] = {}
    for index, passage in enumerate(self.passages):
      found.setdefault(_plain(passage.title), []).append(index)
    return found

  def need(self, task: Task) -> Need:
    """This returns what a task asks for."""
    if not self.splits:
      return Need(request_for(item := requested_item(task)), [item])
    titles = dict.fromkeys(map(_plain, task.data["answers"]))
    return Need(task.data["question"], [n for x in titles for n in self._by_title.get(x, ())])


def _plain(title: str) -> str:
  return title.strip().strip('"').casefold()
