"""This module reads tasks from files or a dataset, most often as questions with answers."""

import collections
import contextlib
import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import ImageFile
from agentrl_jax.core.records import Task
from agentrl_jax.data import choices, golds, images, prompts
from agentrl_jax.data.fields import Fields, Row, column_name, without_nans
from agentrl_jax.data.rows import read_any_rows, read_rows
from agentrl_jax.data.tables import is_list_of_text, structured

_log = logging.getLogger(__name__)
_QUESTIONS = ("question", "problem", "prompt", "instruction", "query", "input", "text")
_RARER = ("question_stem", "ctx", "goal", "sentence", "question_content", "description")
_ANSWERS = [name for names in golds.COLUMNS.values() for name in names]
FIELDS = Fields(
  {
    "question": (*_QUESTIONS, "messages", *_RARER),
    "answer": [*_ANSWERS, "solution"],
    "solution": ("solution", "canonical_solution", "code", "rationale"),
    "context": prompts.CONTEXTS,
    "choices": choices.LISTS,
    "id": ("id", "task_id", "question_id"),
    "image": images.COLUMNS,
    "database": ("db_id", "database"),
    "data_source": ("data_source", "dataset"),
  },
  needed=[["question", "answer"]],
)
ROW = "original_row"
_NAME_IT = "Name the column with data.columns.answer (for agentrl data, --column answer=NAME)."
_STILL_WORKED = re.compile(r"answer is\b|\w\W+\\boxed")
_KEPT_WHOLE = "a worked solution is taken whole as the answer. End it with '#### ' and the answer."
_LEFT_OUT = "a row with no answer to check is left out."


def read_questions(
  source: str,
  columns: Mapping[str, str] | None = None,
  gold: str | None = None,
  gold_by_source: Mapping[str, str | None] | None = None,
  sees: images.Sees = bool,
) -> list[Task]:
  """This reads tasks whose data holds `question`, `answers` and `solution`.

  Any of the answers is right, and the solution may be empty. The data may also hold `database`,
  `data_source`, `choices`, and `earlier`, the [role, content] of each message before the question.
  `gold` says that answers are "tests", a "schema", "sql" or a plain "answer", and `gold_by_source`
  says so for the rows of a `data_source`. By default their column's name decides. If the
  policy `sees`, the data also holds the row's `images`.
  """
  columns, by_source = columns or {}, gold_by_source or {}
  fields = {kind: _fields(kind).renamed(columns) for kind in (gold, *by_source.values())}
  of_file = FIELDS.renamed(columns) if len(fields) > 1 else fields[gold]
  reader = _Reader(columns)
  for place, row in read_rows(source, of_file):
    kind = by_source.get(str(of_file.get("data_source", row)), gold) if by_source else gold
    reader.add(place, *images.ImageReader(columns, sees).split(place, row), fields[kind], kind)
  return reader.finish(source)


def _fields(gold: str | None) -> Fields:
  if gold in (None, "answer"):
    return FIELDS
  others = golds.COLUMNS["answer"] if gold == "sql" else ["reward_model"]
  solutions = [*FIELDS.names["solution"], "answer", "output", "response"]
  names = {"answer": [*golds.COLUMNS[str(gold)], *others], "solution": solutions}
  return Fields({**FIELDS.names, **names}, FIELDS.needed)


@dataclasses.dataclass
class _Reader:
  """This collects a source's tasks, and settles at the end what no single row can tell."""

  columns: Mapping[str, str]
  tasks: list[Task] = dataclasses.field(default_factory=list)
  with_choices: list[tuple[Task, choices.Choices]] = dataclasses.field(default_factory=list)
  seen: set[str] = dataclasses.field(default_factory=set)  # These are all the rows' columns.
  questions: dict[str, Any] = dataclasses.field(default_factory=dict)  # It has each id's first.
  # Each warning is given once, with the first of its places.
  warnings: dict[str, list[str]] = dataclasses.field(
    default_factory=lambda: collections.defaultdict(list)
  )

  def add(
    self, place: str, row: Row, files: Sequence[ImageFile], fields: Fields, gold: str | None
  ) -> None:
    """This reads one row as a task, or counts why it is left out."""
    self.seen.update([*row, *[column_name(self.columns.get("image"))] * bool(files)])
    row = _in_usual_columns(without_nans(row, fields), fields)
    asked, column, others = _split_columns(row, fields)
    if not column:
      raise fields.missing(place, [name for name in row if name != "query"])
    if row[column] == "" and golds.boxes(str(others.get("solution", ""))) and column == "answer":
      column = "solution"
    is_unboxed = column == "solution" and not golds.split_worked(str(row[column]), column)
    is_unboxed &= "answer" not in self.columns
    if golds.is_unanswerable(row, column) or (is_unboxed and "problem" in row):  # It is a proof.
      return self.warnings[_LEFT_OUT].append(place)
    if is_unboxed:
      raise InputError(f"{place}: no answer, and the solution has no \\boxed{{}}. {_NAME_IT}")
    kind = golds.kind_of(column) if gold in (None, "answer") else str(gold)
    context = fields.column("context", others)
    data = prompts.question_of(place, row[asked], others, others.get(context or "", ""))
    found, listed = None, fields.column("choices", others)
    if kind == "answer" and (listed or any(map(choices.may_be_a_choice, others))):
      found = choices.choices_of(place, others | {column: row[column]}, listed, column)
    data |= _image_data(place, data, files, found.texts if found else ())
    data |= golds.answers_of(place, row, column, kind, fields.get("solution", others, ""))
    if kind == "tests":
      question, [tests, *_] = data["question"], data["answers"]
      data["question"] = prompts.with_interface(question, row, tests, data["solution"])
    for field in ("database", "data_source") if others else ():
      if value := fields.get(field, row):
        data[field] = str(value)
    index = len(self.tasks)
    name = str(fields.get("id", row, index))
    if self.questions.setdefault(name, shown := (data["question"], *files)) != shown:
      name = f"{name}#{index}"  # Methods keep notes by id, and each of Search-R1's sources has a 0.
    self.tasks.append(Task(id=name, seed=index, data=data))
    if found:
      self.with_choices.append((self.tasks[-1], found))
    if others:
      used = (context, *(found.columns if found else ()))
      self._warn_of_hidden(place, prompts.hidden_columns(others, used, data))
    self._warn_of_gold(place, row[column], column, kind, gold)
    if kind == "answer" and not found and _STILL_WORKED.search(data["answers"][0]):
      self.warnings[_KEPT_WHOLE].append(place)

  def _warn_of_hidden(self, place: str, names: list[str]) -> None:
    for name in names:
      self.warnings[
        f"the column {name} looks like part of the question, and the policy is not shown it. To "
        "show it, name it with data.columns.context or data.columns.choices."
      ].append(place)

  def _warn_of_gold(self, place: str, cell: Any, column: str, kind: str, gold: str | None) -> None:
    if gold == "answer" and kind in ("tests", "schema"):
      checker = "unit_tests" if kind == "tests" else "json_schema"
      warning = f"the column {column} is compared as an answer. Set env.qa.checker={checker}."
    elif column == "solution" and len(set(golds.boxes(str(cell)))) > 1:
      warning = "the solution has several boxes, and only the last is taken as the answer."
    elif column == "answer" and isinstance(cell, str) and is_list_of_text(structured(cell)):
      warning = "a list in quotes is one answer. If any item is right, call the column answers."
    elif column in ("answer", "answers_spans") and golds.spans_of(structured(cell)):
      warning = "the spans are the parts of one answer. If any is right, list them under answers."
    else:
      return
    self.warnings[warning].append(place)

  def finish(self, source: str) -> list[Task]:
    """This returns the tasks, and warns of any rows and columns that were left out."""
    if not self.tasks:
      raise InputError(f"{source}: no row has an answer to check. {_NAME_IT}")
    for field in sorted({"context", "choices", "data_source", "image"} & {*self.columns}):
      if column_name(self.columns[field]) not in self.seen:
        self.warnings[f"data.columns.{field} names no column."].append(source)
    if choices.are_operands(rows := [found for _, found in self.with_choices]):
      for found in rows:
        self._warn_of_hidden(found.place, found.columns)
    else:
      right = [found.each_right() for found in rows]
      letters = iter(choices.right_letters([each for several in right for each in several]))
      for (task, found), several in zip(self.with_choices, right, strict=True):
        if len(answers := list(dict.fromkeys(next(letters) for _ in several))) > 1:
          self.warnings["several choices are right, and any one is rewarded."].append(found.place)
        question = found.shown_after(task.data["question"])
        data = {**task.data, "question": question, "answers": answers, "choices": found.texts}
        self.tasks[task.seed] = dataclasses.replace(task, data=data)
    for warning, places in self.warnings.items():
      _log.warning(f"{places[0]}{f' and {len(places) - 1} more' * (len(places) > 1)}: {warning}")
    return self.tasks


def _image_data(
  place: str, data: Row, files: Sequence[ImageFile], listed: Sequence[str] = ()
) -> Row:
  texts = [*(text for _, text in data.get("earlier", ())), str(data.get("question", "")), *listed]
  images.check_marks(place, texts, files)
  return {"images": files} if files else {}


def _in_usual_columns(row: Row, fields: Fields) -> Row:
  """This moves what some datasets nest, or hold twice, to the columns that are read."""
  match asked := fields.column("question", row), row.get(asked or ""):
    case _, {"stem": stem, "choices": listed}:  # The original files of ARC and CommonsenseQA
      return row | {str(asked): stem, "choices": listed}
    case "messages", [*messages, {"role": "assistant", "content": reply}]:
      return {"solution": reply} | row | {"messages": messages}
  is_free = "prompt" in row and asked != "prompt" and "prompt" in fields.names["question"]
  if is_free and prompts.is_chat(row["prompt"]):  # Search-R1 keeps the bare question too.
    return {name: cell for name, cell in row.items() if name != asked}
  return row


def read_tasks(
  source: str,
  columns: Mapping[str, str] | None = None,
  *,
  keep_rows: bool = False,
  sees: images.Sees = bool,
) -> list[Task]:
  """This reads the tasks of a user's own environment, which need no particular column.

  A task's data holds its row's columns, under their own names. It also holds `question`, `answers`
  and `solution`, each if the row has a usual column for it. Showing choices is left to the user.
  Those three may replace columns, so with `keep_rows` it also holds the row as it was, under `ROW`.
  If the policy `sees`, `images` takes the place of the image column.
  """
  usual = {"question": _QUESTIONS, "answer": _ANSWERS, "context": ["context"]}
  fields, tasks = Fields({**FIELDS.names, **usual}, FIELDS.needed).renamed(columns or {}), []
  for index, (place, data) in enumerate(read_any_rows(source, fields)):
    data, files = images.ImageReader(columns or {}, sees).split(place, data)
    row = without_nans({column_name(name): value for name, value in data.items()}, fields)
    kept = {ROW: dict(data)} if keep_rows else {}
    for field in {"question", "answer"} & {*(columns or {})}:
      if not fields.column(field, row):
        raise InputError(f"{place}: data.columns.{field} names no column among {list(data)[:10]}.")
    asked, column, others = _split_columns(row, fields)
    with contextlib.suppress(InputError):  # A column such as `input` or `target` can hold anything.
      data |= prompts.question_of(place, row.get(asked), others, fields.get("context", others, ""))
    if solution := fields.get("solution", others, ""):
      data["solution"] = solution
    with contextlib.suppress(InputError):
      found = column and golds.answers_of(place, row, column, golds.kind_of(column), solution)
      data |= {name: value for name, value in (found or {}).items() if value}
    data |= _image_data(place, data, files)
    tasks.append(Task(id=str(fields.get("id", row, index)), seed=index, data=data | kept))
  return tasks


def _split_columns(row: Row, fields: Fields) -> tuple[str, str, Row]:
  """This returns the question's column and the answer's, or "" for none, and the other cells."""
  asked = fields.column("question", row) or ""
  column = fields.column("answer", [name for name in row if name != asked]) or ""
  return asked, column, {name: value for name, value in row.items() if name not in (asked, column)}
