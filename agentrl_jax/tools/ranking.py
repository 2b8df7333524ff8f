"""This module ranks texts for a query by BM25, shared words or embeddings, and reranks them."""

import collections
import functools
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from agentrl_jax.core import plugins
from agentrl_jax.core.parts import Part
from agentrl_jax.core.settings import TEXT, Setting, integer, setting
from agentrl_jax.tools.encoders import load_encoder, load_reranker

Scorer = Callable[[str], np.ndarray]  # It gives each text's score for a query. -inf is no match.

ENCODER = Setting(
  "bm25",
  TEXT,
  "Texts are [ranked](tools.md#dense-retrieval-and-reranking) by `bm25`, by the cosine of their "
  "`words`, or by this embedding model.",
)


def words_of(text: str) -> list[str]:
  """This splits text into words, without case or accents.

  Chinese and Japanese have no spaces, so each of their characters is a word.
  """
  plain = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
  return re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", plain)


def _bm25(texts: Sequence[str]) -> Scorer:
  vocabulary: dict[str, int] = {}
  ids = [[vocabulary.setdefault(word, len(vocabulary)) for word in words_of(x)] for x in texts]
  index = plugins.optional("bm25s", "search").BM25(k1=0.9, b=0.4, method="lucene")
  logging.getLogger("bm25s").setLevel(logging.WARNING)  # Importing it turns on debug messages.
  if vocabulary:
    index.index((ids, dict(vocabulary)), show_progress=False)

  def scores(query: str) -> np.ndarray:
    known = [vocabulary[word] for word in words_of(query) if word in vocabulary]
    found = index.get_scores(known) if known else np.zeros(len(texts))
    return np.where(found > 0, found, -np.inf)

  return scores


def _word_cosines(texts: Sequence[str]) -> Scorer:
  def vector(text: str) -> dict[str, float]:
    counts = collections.Counter(words_of(text))
    length = math.hypot(*counts.values())
    return {word: count / length for word, count in counts.items()}

  postings: dict[str, dict[int, float]] = {}
  for index, text in enumerate(texts):
    for word, weight in vector(text).items():
      postings.setdefault(word, {})[index] = weight

  def scores(query: str) -> np.ndarray:
    found = np.zeros(len(texts))
    for word, weight in vector(query).items():
      own = postings.get(word, {})
      found[list(own)] += weight * np.array(list(own.values()))
    return np.where(found > 0, found.round(9), -np.inf)

  return scores


def _embedding_cosines(source: str, texts: Sequence[str]) -> Scorer:
  encoder = load_encoder(source)
  embeddings = encoder.embed(texts)
  return lambda query: embeddings @ encoder.embed([query])[0]


class Index:
  """An index ranks its texts for a query. A reranker then orders the first `candidates` again."""

  def __init__(
    self, texts: Sequence[str], encoder: str = "bm25", reranker: str = "", candidates: int = 50
  ) -> None:
    by_model = functools.partial(_embedding_cosines, encoder)
    self._scores = {"bm25": _bm25, "words": _word_cosines}.get(encoder, by_model)(texts)
    self._reranker = load_reranker(reranker) if reranker else None
    self._texts, self._candidates = texts, candidates

  def ranked(self, query: str) -> list[int]:
    """This returns the indices of the texts that match, best first. Ties keep their order."""
    return self._ranked(query)[0].tolist()

  def rank_of(self, query: str, wanted: Sequence[int]) -> float:
    """This returns the best rank of some texts, from 1, or infinity if none of them matches.

    A text counts as below all others that tie with it, so that a vague query gains nothing by luck.
    """
    order, scores = self._ranked(query)
    if not len(places := np.flatnonzero(np.isin(order, wanted))):
      return math.inf
    last = np.flatnonzero((scores == scores[places[0]]).all(-1))[-1]
    return int(last - (places <= last).sum()) + 2

  def _ranked(self, query: str) -> tuple[np.ndarray, np.ndarray]:
    """This returns the matches in order, [n], and their scores in both stages, [n, 2]."""
    own = self._scores(query)
    found = np.flatnonzero(own > -np.inf)
    order, again = found[np.argsort(-own[found], kind="stable")], np.zeros(len(own))
    if self._reranker and len(first := order[: self._candidates]):
      again[first] = self._reranker.scores(query, [self._texts[index] for index in first])
      order[: len(first)] = first[np.argsort(-again[first], kind="stable")]
    return order, np.stack([own[order], again[order]], -1)


class Ranking(Part):
  """These settings say how a search ranks its texts."""

  encoder: str = ENCODER.field()
  reranker: str = setting("", TEXT, "A cross-encoder that orders the best texts again.")
  candidates: int = setting(50, integer(1), "The texts that the reranker reads for a query.")

  def index(self, texts: Sequence[str]) -> Index:
    """This indexes some texts."""
    return Index(texts, self.encoder, self.reranker, self.candidates)
