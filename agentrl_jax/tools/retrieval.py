"""This module has tools that search a user's corpus, or query Search-R1's retrieval server."""

from collections.abc import Iterable
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.parts import Part
from agentrl_jax.core.settings import TEXT, Setting, integer, setting
from agentrl_jax.data.passages import Passage, read_passages
from agentrl_jax.tools import http
from agentrl_jax.tools.ranking import Index, Ranking, words_of

_RESULTS = Setting(3, integer(1), "Passages that a search returns.")


def _format_hits(passages: Iterable[Passage]) -> str:
  """This formats the passages as Search-R1 does."""
  hits = (f"Doc {rank}(Title: {p.title}) {p.text}" for rank, p in enumerate(passages, 1))
  return "\n".join(hits) or "nothing found"


class CorpusSearch:
  """Searches a collection of documents by keywords."""

  __name__ = "search"

  def __init__(
    self,
    corpus: str,
    results: int = 3,
    encoder: str = "bm25",
    reranker: str = "",
    candidates: int = 50,
  ) -> None:
    if not corpus:
      raise InputError("The search tool needs a file of passages. Set tools.search.corpus.")
    self.passages, self._results = read_passages(corpus), results
    texts = [f"{passage.title} {passage.text}" for passage in self.passages]
    if not any(map(words_of, texts)):
      raise InputError(f"{corpus} has no words to search for.")
    self._index = Index(texts, encoder, reranker, candidates)

  def __call__(self, query: str) -> str:
    return _format_hits(self.passages[n] for n in self._index.ranked(query)[: self._results])


class Retriever:
  """Searches a collection of documents."""

  __name__ = "search"

  def __init__(self, url: str, results: int = 3, seconds: float = 60.0) -> None:
    self._server = http.Server("tools.retriever.url", url, seconds, retries=True)
    self._results = results

  def __call__(self, query: str) -> str:
    def read(reply: Any) -> str:
      return _format_hits(Passage.of(hit["document"]["contents"]) for hit in reply["result"][0])

    body = {"queries": [query], "topk": self._results, "return_scores": True}
    return self._server.post("/retrieve", body, read)


class CorpusSearchPart(Ranking):
  """This part declares the keys under `tools.search`, and builds a search from them."""

  corpus: str = setting("", TEXT, "A file of passages to search.")
  results: int = _RESULTS.field()

  def build(self, resources: Any) -> CorpusSearch:
    return CorpusSearch(**vars(self))


class RetrieverPart(Part):
  """This part declares the keys under `tools.retriever`, and builds the server's client."""

  url: str = http.URL.field(meaning="The address of a Search-R1 retrieval server.")
  results: int = _RESULTS.field()
  seconds: float = http.TIMEOUT.field()

  def build(self, resources: Any) -> Retriever:
    return Retriever(**vars(self))
