"""This module splits questions so that the variants of one story stay in the same part."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from agentrl_jax.core.seeding import seed_at

# More similar texts are variants. At 0.4, chains join over a hundred of SVAMP's problems in one.
MAX_SIMILARITY = 0.45


def similarities(texts: Sequence[str]) -> np.ndarray:
  """This returns the cosines [n, n] between the texts' sets of words, each weighted by its IDF.

  Numbers and the order of sentences play no part, since those differ between variants.
  """
  words = [set(_words(text)) for text in texts]
  columns = {word: column for column, word in enumerate(sorted(set().union(*words)))}
  vectors = np.zeros((len(texts), len(columns)))
  for vector, own in zip(vectors, words, strict=True):
    vector[[columns[word] for word in own]] = 1
  vectors *= np.log(len(texts) / vectors.sum(0))
  vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)
  return vectors @ vectors.T


def stories_of(texts: Sequence[str]) -> list[list[int]]:
  """This returns the indices in each story, which is all that a chain of similar texts connects.

  The stories come in a shuffled order, which does not depend on the order of the texts.
  """
  labels = np.arange(len(texts))
  for index, is_similar in enumerate(similarities(texts) > MAX_SIMILARITY):
    labels[np.isin(labels, labels[is_similar])] = labels[index]
  stories = [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]
  return sorted(stories, key=lambda story: seed_at(*min(_words(texts[index]) for index in story)))


def split(stories: Sequence[list[int]], shares: Mapping[str, float]) -> dict[str, list[list[int]]]:
  """This gives each part whole stories until it has its share, and leaves the rest for training.

  A story of over three times the mean size is never held out, since it would dominate its part.
  """
  total = sum(map(len, stories))
  large = [story for story in stories if len(story) > 3 * total / len(stories)]
  left = [story for story in stories if story not in large]
  parts: dict[str, list[list[int]]] = {name: [] for name in shares}
  for name, share in shares.items():
    while left and sum(map(len, parts[name])) < share * total:
      parts[name].append(left.pop())
  return parts | {"train": left + large}


def _words(text: str) -> list[str]:
  return re.findall(r"[^\W\d_]+", text.lower())
