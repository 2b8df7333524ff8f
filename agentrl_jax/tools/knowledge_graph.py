"""This module generates a small random knowledge graph, with a tool that searches it."""

import dataclasses
import random
import re
from collections.abc import Mapping

NAMES = tuple(
  "ada ben cai dev eli fay gus hal ivy jon kim lou max ned oda pia quin ray sam tom una val wes "
  "xia yan zoe abe bea cal dot ed flo".split()
)
CITIES = ("rome", "oslo", "lima", "cairo", "delhi", "tokyo", "paris", "quito")
RELATIONS = ("boss", "friend", "rival", "tutor", "doctor", "lawyer")
_WORD = re.compile("[a-z]+")


@dataclasses.dataclass(frozen=True)
class KnowledgeGraph:
  """A knowledge graph relates people to one another. Its `search` method is a tool."""

  facts: Mapping[str, Mapping[str, str]]  # entity -> relation -> entity

  @classmethod
  def generate(cls, rng: random.Random, entities: int, relations: int) -> "KnowledgeGraph":
    """This draws a graph in which each entity's relations lead to distinct other entities."""
    names, facts = NAMES[:entities], {}
    for index, name in enumerate(names):
      others = rng.sample(names[:index] + names[index + 1 :], relations)
      facts[name] = dict(zip(RELATIONS, others, strict=False))
    return cls(facts)

  def search(self, query: str) -> str:
    """Looks up a fact. "ada boss" gives the name of ada's boss; "ada" gives all about her."""
    words = _WORD.findall(query.lower())
    facts = next((self.facts[word] for word in words if word in self.facts), None)
    if facts is None:
      return "nothing found"
    asked = next((word for word in words if word in facts), None)
    return facts[asked] if asked else ", ".join(f"{key} {name}" for key, name in facts.items())
