"""This module reads episodes with their rewards: a run's own, labelled steps, scores or pairs."""

import collections
import dataclasses
import logging
import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import Image, ImageFile, stored_image
from agentrl_jax.core.paths import path_of
from agentrl_jax.core.records import Feedback, Message, StopReason
from agentrl_jax.core.serialization import message_from_json, with_pixels
from agentrl_jax.data import conversations, images, preferences
from agentrl_jax.data.conversations import Conversation
from agentrl_jax.data.fields import Fields, Row
from agentrl_jax.data.messages import Entry, parse
from agentrl_jax.data.rows import read_rows
from agentrl_jax.data.tables import structured
from agentrl_jax.text.calls import Syntax


class _Layouts(Fields):
  """These fields have several layouts, all of which an error mentions."""

  def missing(self, place: str, columns: Collection[str]) -> InputError:
    others = "A pair needs data.columns.chosen and rejected instead, and a scored reply its reward."
    return InputError(f"{super().missing(place, columns)} {others}")


FIELDS = _Layouts(
  {
    "labels": ("labels", "step_labels", "label"),
    "steps": ("completions", "steps"),
    "turns": ("turns",),
    **{name: conversations.FIELDS.names[name] for name in ("messages", "question", "reply")},
    "reward": ("reward", "score"),
    "image": images.COLUMNS,
    **preferences.NAMES,
  },
  needed=[
    *(["labels", "steps", "question"], ["labels", "messages"], ["turns", "question"]),
    *(["reward", "messages"], ["reward", "question", "reply"], ["labels", "question", "reply"]),
    *(["chosen", "rejected"], ["chosen"], ["rejected"]),  # An empty cell has no column.
  ],
)
_NAMED_PAIRS = 20  # A warning names at most this many of the pairs that it leaves out.
_log = logging.getLogger(__name__)
_WORDS = {"true": 1.0, "+": 1.0, "false": 0.0, "-": 0.0, "": math.nan, "none": math.nan}


@dataclasses.dataclass(frozen=True)
class Example:
  """An example is one stored episode, with its reward and any step labels."""

  conversation: Conversation
  # There are no labels, or one for the start and one after each step. An unknown one is NaN.
  labels: tuple[float, ...]
  reward: float
  task: Hashable  # It is equal for examples that may be compared.
  success: bool
  sampled: bool = False  # It is true if a run sampled the episode.
  is_paired: bool = False  # Its reward only says how it compares with the other one of its task.


def read_examples(
  source: str, syntax: Syntax, columns: Mapping[str, str] | None = None, sees: images.Sees = bool
) -> list[Example]:
  """This reads a file, or a run directory's training episodes. It leaves out failed episodes."""
  fields, folder = FIELDS.renamed(columns or {}), path_of(source)
  is_run = (folder / "config.json").exists() or (folder / "episodes").is_dir()
  files = sorted(map(str, folder.glob("episodes/train-*.jsonl"))) if is_run else [source]
  examples, useless = list[Example](), collections.defaultdict[str, list[str]](list)
  rows = [each for file in files for each in read_rows(file, fields)]
  present = frozenset(name for _, row in rows for name in row)
  pairs = preferences.PairReader(present, fields, syntax, columns or {})
  for place, row in rows:
    try:
      if not row.get("error") and row.get("turns") != []:
        row, own = images.ImageReader(columns or {}, sees).split(place, row)
        examples += (_with_files(each, own) for each in _examples(place, row, pairs))
    except preferences.UselessPairError as error:
      useless[str(error)].append(place)
  problems = [_left_out(reason, places) for reason, places in useless.items()]
  if problems and not examples:
    raise InputError(f"No pair shows a preference. {' '.join(problems)}")
  for problem in problems:
    _log.warning(problem)
  if not examples:
    raise InputError(f"{source} holds no episodes. A run saves them if log.episodes_every is set.")
  return examples


def _with_files(example: Example, files: tuple[ImageFile, ...]) -> Example:
  """Rows with one prompt and different images are different tasks."""
  if not files:
    return example
  conversation = example.conversation.with_files(files)
  return dataclasses.replace(example, conversation=conversation, task=(example.task, files))


def _examples(place: str, row: Row, pairs: preferences.PairReader) -> list[Example]:
  fields, syntax = pairs.fields, pairs.syntax
  if "turns" in row:
    return [_saved(place, row)]
  label, score = fields.column("labels", row), fields.column("reward", row)
  is_by_step = label != "label" or isinstance(structured(row["label"]), list)
  if label and (is_by_step or fields.column("steps", row)):
    return [_labelled(place, row, fields, syntax)]
  if preferences.is_pair(row, fields):
    task = object()  # Two pairs with one prompt do not rank each other's replies.
    sides = zip(pairs.read(place, row), (True, False), strict=True)
    return [Example(x, (), float(won), task, won, is_paired=True) for x, won in sides]
  reward = _reward(place, row[score or "label"])
  rest = {name: cell for name, cell in row.items() if name not in ("label", "success", score)}
  conversation = conversations.conversation_of_row(place, rest, syntax, pairs.renamed)
  return [Example(conversation, (), reward, conversation.prompt, _success(place, row, reward))]


def _left_out(reason: str, places: list[str]) -> str:
  file = places[0].rpartition(", ")[0]
  named = ", ".join([places[0], *(x.removeprefix(f"{file}, ") for x in places[1:_NAMED_PAIRS])])
  more = f", and {len(places) - _NAMED_PAIRS} more" * (len(places) > _NAMED_PAIRS)
  return f"Left out {len(places)} pair(s) in which {reason}: {named}{more}."


def _success(place: str, row: Row, reward: float) -> bool:
  if (success := _number(row.get("success", reward > 0.5))) not in (0, 1):
    raise InputError(f"{place}: success must be true or false, not {row['success']!r:.60}.")
  return bool(success)


def conversation_of(place: str, raw: Any, syntax: Syntax) -> Conversation:
  """This parses messages so that each assistant message is a step, even straight after another."""
  entries: list[Entry] = []
  for entry in parse(place, raw):
    if entries and entries[-1].message.role == entry.message.role == "assistant":
      entries.append(Entry(Message("user", "")))
    entries.append(entry)
  return conversations.of_entries(place, entries, syntax)


def _saved(place: str, row: Row) -> Example:
  def image_of(name: str) -> Image:
    try:
      return stored_image(images.folder_of(place).parent, name)
    except ValueError as error:
      raise InputError(f"{place}: {error}. Keep the run's images folder beside it.") from None

  def messages(raw: Any) -> tuple[Message, ...]:
    """They stay as the policy saw them."""
    saved = tuple(message_from_json(x, image_of) for x in structured(raw))
    if not saved or not all(isinstance(x, str) for m in saved for x in (m.role, m.content)):
      raise TypeError("a prompt is a list of messages with text")
    return saved

  def exchange(turn: Row) -> tuple[str, Feedback]:
    context = messages(turn["context"]) if turn.get("context") else None
    names = "valid", "inline", "role", "images"
    form = with_pixels({name: cell for name, cell in turn.items() if name in names}, image_of)
    return str(turn["action"]), Feedback(str(turn["observation"]), context=context, **form)

  try:
    exchanges = tuple(map(exchange, row["turns"]))
    cut = row.get("stop") in (StopReason.MAX_TOKENS, StopReason.MAX_TURN_TOKENS)
    conversation = Conversation(place, messages(row["prompt"]), exchanges, cut)
    labels = _labels(place, row["labels"], len(exchanges) + 1) if row.get("labels") else ()
    reward = _reward(place, row["reward"])
    success = _success(place, row, reward)
    return Example(conversation, labels, reward, str(row["task"]), success, sampled=True)
  except (AttributeError, KeyError, TypeError) as error:
    problem = f"this is not an episode as a run saves it ({error!r:.200})"
    raise InputError(f"{place}: {problem}.") from None


def _labelled(place: str, row: Row, fields: Fields, syntax: Syntax) -> Example:
  if fields.column("messages", row):
    messages = structured(fields.get("messages", row))
  else:
    steps = structured(fields.get("steps", row))
    if not isinstance(steps, list) or not steps or not all(isinstance(x, str) for x in steps):
      raise InputError(f"{place}: the steps must be a list of strings, not {steps!r:.60}.")
    messages = conversations.cell_messages("user", fields.get("question", row))
    messages += [{"role": "assistant", "content": step} for step in steps]
  conversation = conversation_of(place, messages, syntax)
  labels = _labels(place, fields.get("labels", row), len(conversation.exchanges))
  if not (known := [label for label in labels if not math.isnan(label)]):
    raise InputError(f"{place}: no step has a label. Label one, or remove the row.")
  reward = _reward(place, row["reward"]) if row.get("reward", "") != "" else min(known)
  return Example(conversation, (math.nan, *labels), reward, conversation.prompt, reward > 0.5)


def _labels(place: str, raw: Any, count: int) -> tuple[float, ...]:
  raw = structured(raw)
  if not isinstance(raw, list) or len(raw) != count:
    raise InputError(f"{place}: its steps need a list of {count} label(s), not {raw!r:.60}.")
  labels = tuple(map(_number, raw))
  for label, written in zip(labels, raw, strict=True):
    if label < 0 or label > 1:
      raise InputError(
        f"{place}: a label is true, false, null or from 0 to 1, not {written!r:.60}."
      )
  return labels


def _reward(place: str, raw: Any) -> float:
  if not math.isfinite(reward := _number(raw)):
    raise InputError(f"{place}: the reward must be a number, not {raw!r:.60}.")
  return reward


def _number(raw: Any) -> float:
  """This parses a label or a reward. It gives NaN for a blank, and infinity for a non-number."""
  text = str(raw).strip().lower()
  try:
    return _WORDS[text] if text in _WORDS else float(text)
  except ValueError:
    return math.inf
