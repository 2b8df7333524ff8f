"""Question-answer tasks."""

import math
from collections.abc import Sequence
from typing import Any

from agentrl_jax.data.rows import Row, read_rows
from agentrl_jax.errors import InputError
from agentrl_jax.records import Task

_QUESTION_KEYS = ("question", "problem", "prompt")
_ANSWER_KEYS = ("answer", "answers", "golden_answers")


def read_questions(source: str) -> list[Task]:
  """Tasks whose data holds `question`, `answers` (any is right) and `solution` (may be empty)."""
  return [_task(index, place, row) for index, (place, row) in enumerate(read_rows(source))]


def _task(index: int, place: str, row: Row) -> Task:
  question = _field(place, row, _QUESTION_KEYS)
  if not isinstance(question, str) or not question.strip():
    raise InputError(f"{place}: the question must be text, not {str(question)[:60]!r}.")
  if isinstance(row.get("body"), str):  # SVAMP keeps the story apart from the question.
    question = f"{row['body'].strip()} {question.strip()}"

  answer, solution = _field(place, row, _ANSWER_KEYS), row.get("solution", "")
  if isinstance(answer, str) and "####" in answer:  # GSM8K: the working, then the answer.
    solution, _, answer = answer.rpartition("####")
  answers = [_answer(place, item) for item in (answer if isinstance(answer, list) else [answer])]
  if not answers:
    raise InputError(f"{place}: the list of answers is empty. Add one, or remove the row.")
  data = {"question": question.strip(), "answers": answers, "solution": str(solution).strip()}
  return Task(id=str(row.get("id", index)), seed=index, data=data)


def _field(place: str, row: Row, keys: Sequence[str]) -> Any:
  for key in keys:
    if key in row:
      return row[key]
  raise InputError(
    f"{place}: no {keys[0]}. Name its field {' or '.join(keys)}; this row has {list(row)[:10]}."
  )


def _answer(place: str, value: Any) -> str:
  if isinstance(value, float) and value.is_integer():
    value = int(value)
  not_a_number = isinstance(value, float) and not math.isfinite(value)  # pandas writes NaN.
  if not isinstance(value, str | int | float) or not_a_number or not str(value).strip():
    raise InputError(f"{place}: an answer must be text or a number, not {str(value)[:60]!r}.")
  return str(value).strip()
