"""This module extracts the final answer from a reply, and compares text answers."""

import collections
import functools
import re
import string
import unicodedata
from collections.abc import Iterable

from agentrl_jax.rewards import numerals

_HEADING = re.compile(r"(?i)\W*(?:step \d.*|(?:final )?answer|solution|explanation|conclusion)?\W*")
_ANSWER_HEADING = re.compile(r"(?i)\W*(?:final )?answer\W*")
_TITLE = re.compile(r"[ *]*(?:\d[.)] )?[ *]*[A-Z][a-z]\D*")
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u2014\u2018\u2019\u201c\u201d", "---''\"\"")
# The group matches punctuation that is part of a value, and the rest matches any other.
_PUNCTUATION = re.compile(
  r"((?<=\d)[-./:*]+(?=\d)"  # 3.5, 1/2 and 1:30.
  r"|(?<![\w.])(?:-(?=[$.]?\d)|\.(?=\d))"  # -3 and .5.
  r"|(?<=\w)(?:\++|#)|(?<=\b[a-z])-(?!\S)|(?<=\bab)-(?!\S)"  # C++, C# and B-.
  r"|[<>]=?(?= ?-?\d)|(?<=\w)\^)"
  rf"|[{re.escape(string.punctuation)}]"
)


def extract_answer(text: str) -> str | None:
  r"""This returns the answer marked by `<answer>` tags, else by `\boxed{}`, else by `####`.

  It returns None if there is no mark. It returns "", which is always wrong, if a mark is unclosed
  or the marks disagree, so that guessing twice never beats answering once.
  """
  tagged = [_before(block, "</answer>") for block in text.split("<answer>")[1:]]
  marked = tagged or boxes(text) or _after_hashes(text)
  if not marked:
    return None
  answers = {answer.strip() for answer in marked}
  is_one = len(answers) == 1 or (len(answers) < 8 and len(set(map(_value, answers))) == 1)
  return marked[-1].strip() if is_one else ""


def _value(answer: str) -> object:
  """This returns the value of a plain number, and any other answer as it is."""
  number = len(answer) < 100 and ":" not in answer and numerals.read(numerals.respell(answer))
  return number.value if number else answer


def unmarked(text: str) -> str:
  """This returns the marked answer without its marks, or the whole text if it has none."""
  for _ in range(2):  # A box may sit inside answer tags.
    marked = extract_answer(text)
    text = text if marked is None else marked
  return text.strip()


def boxes(text: str) -> list[str]:
  r"""This returns the content of each `\boxed{}`, with "" for one that is not closed."""
  return [_balanced(block) for block in re.split(r"\\boxed\s*\{", text)[1:]]


def _after_hashes(text: str) -> list[str]:
  """This returns the rest of each line after `####`, or the text under the heading "Answer".

  A Markdown heading is no rival answer, and nor is any title over some text a rival to a number.
  """
  blocks = [block.partition("\n")[::2] for block in re.split("#{4,}", text)[1:]]
  marked = [(line, body) for line, body in blocks if not _HEADING.fullmatch(line[:100])]
  kept = [line for line, body in marked if not (body.strip() and _TITLE.fullmatch(line[:100]))]
  kept = kept or [body for line, body in blocks if _ANSWER_HEADING.fullmatch(line[:100])]
  if re.search(r"\d" if marked else r"\S", "".join(kept)):
    return kept
  return [line for line, _ in marked or blocks]


def _before(text: str, closer: str) -> str:
  body, closed, _ = text.partition(closer)
  return body if closed else ""


def _balanced(text: str) -> str:
  depth = 1
  for brace in re.finditer(r"\\.|[{}]", text):
    depth += {"{": 1, "}": -1}.get(brace[0], 0)
    if depth == 0:
      return text[: brace.start()]
  return ""


def exact_match(answer: str | None, golds: str | Iterable[str]) -> bool:
  """This says whether the answer equals any gold answer, after SQuAD's normalization.

  That ignores case, punctuation, articles and spacing. Unlike SQuAD's, it keeps what is part of a
  value, as in "-3", "3.5", "C++" and "vitamin A".
  """
  if answer is None or not answer.strip():
    return False
  golds = [golds] if isinstance(golds, str) else golds
  same = _same_short_text if len(answer) < 100 else _same_text
  return any(same(answer, gold) for gold in golds)


def _same_text(answer: str, gold: str) -> bool:
  signs = [set(text) & set("$%") for text in (answer, gold)]
  if all(signs) and signs[0] != signs[1]:
    return False
  return any(_normalize(answer, hyphen) == _normalize(gold, hyphen) for hyphen in ("", " "))


_same_short_text = functools.lru_cache(1024)(_same_text)  # A group often repeats an answer.


def word_f1(answer: str, gold: str) -> float:
  """This returns the word-level F1 of an answer against a gold, normalized as in `exact_match`."""
  given, wanted = (collections.Counter(_normalize(text).split()) for text in (answer, gold))
  return 2 * (given & wanted).total() / max(given.total() + wanted.total(), 1)


def _normalize(text: str, hyphen: str = "") -> str:
  """This normalizes text, and puts `hyphen` in place of a hyphen that joins two words."""
  plain = " ".join(unicodedata.normalize("NFC", text).lower().translate(_TYPOGRAPHY).split())
  plain = re.sub(r"\\(?:boxed|text|textbf|mathrm)(?=\{)", "", plain)
  plain = re.sub(r"(?<=\d),(?!\d{3}\b)", " ", re.sub(r"(?<=\d) - (?=\d)", "-", plain))
  plain = re.sub(r"(?<=[^\W\d])-(?=\w)|(?<=\d)-(?=[^\W\d])", hyphen, plain)
  words = _PUNCTUATION.sub(r"\1", plain).split()
  kept = [word for word in words if word not in ("a", "an", "the")]
  # A gold such as "The The" or "A" must not match everything that normalises to nothing.
  return " ".join([*kept, "a"] if kept and words[-1] == "a" else kept or words or [text])
