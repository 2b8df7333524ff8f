"""This module reads demonstrations: rows with a list of messages, or with a prompt and a reply."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.images import ImageFile
from agentrl_jax.core.records import Feedback, Message, marked_text, with_images
from agentrl_jax.data import choices, images, messages, prompts
from agentrl_jax.data.fields import Fields, Row, without_nans
from agentrl_jax.data.messages import Entry, as_text, turn_text, warn_once
from agentrl_jax.data.rows import read_rows
from agentrl_jax.data.tables import structured
from agentrl_jax.text.calls import SYNTAXES, Schema, Syntax
from agentrl_jax.text.native_calls import Native

FIELDS = Fields(
  {
    "messages": ("messages", "conversations", "conversation", "chat"),
    "question": ("prompt", "question", "problem", "instruction", "query", "input"),
    "reply": ("response", "completion", "output", "solution", "answer"),
  },
  needed=[["messages"], ["question", "reply"]],
)
# A row may have these too. xLAM gives the calls that answer its question in place of a reply.
_FIELDS = Fields(
  {
    **FIELDS.names,
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "context": prompts.CONTEXTS,
    "choices": choices.LISTS,
    "calls": ("answers",),
  },
  needed=[*FIELDS.needed, ["question", "tools", "calls"]],
)
METADATA = re.compile(r"(.*_)?(id|idx|index|source|category|subcategory|split|task|type|level)")


@dataclasses.dataclass(frozen=True)
class Conversation:
  """A conversation is a demonstrated episode as text, with its place in a file for messages."""

  place: str
  prompt: tuple[Message, ...]
  exchanges: tuple[tuple[str, Feedback], ...]  # Each is a reply and the feedback on it.
  cut: bool = False  # The last reply ran out of tokens, so it has no end token.
  untrained: frozenset[int] = frozenset()  # These exchanges are context, and get no loss.
  stop_strings: tuple[str, ...] | None = None  # A mixture's member has these in place of the run's.
  images: tuple[ImageFile, ...] = ()  # A row's images wait here until `opened` decodes them.

  def with_files(self, files: tuple[ImageFile, ...]) -> "Conversation":
    """This adds a row's images, whose places the texts mark either all or not at all."""
    shown: list[Message | Feedback] = [*self.prompt, *(feedback for _, feedback in self.exchanges)]
    images.check_marks(self.place, map(marked_text, shown), files)
    return dataclasses.replace(self, images=files) if files else self

  def opened(self) -> "Conversation":
    """This puts the row's images in their places, or else before the prompt's last message."""
    if not self.images:
      return self
    (replies, feedback), count = zip(*self.exchanges, strict=True), len(self.prompt)
    shown: list[Any] = with_images([*self.prompt, *feedback], self.images, count - 1)
    exchanges = tuple(zip(replies, shown[count:], strict=True))
    return dataclasses.replace(self, prompt=tuple(shown[:count]), exchanges=exchanges, images=())


def read_conversations(
  source: str, syntax: Syntax, columns: Mapping[str, str] | None = None, sees: images.Sees = bool
) -> list[Conversation]:
  """This reads a conversation from each row, with tool calls and results written in `syntax`."""
  fields, found = _FIELDS.renamed(columns or {}), []
  reader = images.ImageReader(columns or {}, sees)
  split = [(place, *reader.split(place, row)) for place, row in read_rows(source, fields)]
  rows = _with_prompts(((place, row) for place, row, _ in split), fields)
  for (place, row), (*_, files) in zip(rows, split, strict=True):
    conversation = _conversation(place, row, fields, syntax).with_files(files)
    if len(conversation.untrained) < len(conversation.exchanges):
      found.append(conversation)
    else:
      warn_once(place, "every reply has the weight 0, so the row is left out.")
  if not found:
    raise InputError(f"{source} has no reply to train on. Give some the weight 1.")
  return found


def conversation_of_row(
  place: str, row: Row, syntax: Syntax, columns: Mapping[str, str] | None = None
) -> Conversation:
  """This reads one row as `read_conversations` would."""
  fields = _FIELDS.renamed(columns or {})
  return _conversation(*_with_prompts([(place, row)], fields)[0], fields, syntax)


def _conversation(place: str, row: Row, fields: Fields, syntax: Syntax) -> Conversation:
  entries = _entries(place, row, fields, syntax)
  conversation = of_entries(place, _with_text_calls(place, entries, syntax), syntax)
  if entries[-1].message.role != "assistant":
    warn_once(place, "the messages after the last reply are left out.")
  return conversation


def cell_messages(role: str, part: Any) -> list[Any]:
  """This returns a cell's own raw messages, or else its text as one message in that role."""
  match structured(part):
    case [{"role": _} | {"from": _, "value": _}, *_] as raw:
      return list(raw)
  return [{"role": role, "content": as_text(part).strip()}]


def of_entries(place: str, entries: Sequence[Entry], syntax: Syntax) -> Conversation:
  """This splits messages into the prompt, and each reply with the feedback that follows it."""
  # These runs alternate between the other roles' messages and the assistant's.
  grouped = itertools.groupby(entries, lambda entry: entry.message.role == "assistant")
  runs = [list(run) for _, run in grouped]
  if len(runs) < 2 or runs[0][0].message.role == "assistant":
    raise InputError(f"{place}: a conversation needs a prompt and then an assistant message.")
  if any(len({entry.trained for entry in run}) > 1 for run in runs[1::2]):
    raise InputError(f"{place}: assistant messages in a row are one turn. Give them one weight.")
  prompt, *rest = ([entry.message for entry in run] for run in runs)
  replies = [turn_text(run, syntax) for run in rest[::2]]
  feedback = [_feedback(run, syntax) for run in rest[1::2][: len(replies) - 1]]
  exchanges = tuple(zip(replies, [*feedback, Feedback(done=True)], strict=True))
  untrained = frozenset(turn for turn, run in enumerate(runs[1::2]) if not run[0].trained)
  return Conversation(place, tuple(prompt), exchanges, untrained=untrained)


def _with_prompts(rows: Iterable[tuple[str, Row]], fields: Fields) -> list[tuple[str, Row]]:
  """This moves each row's context and choices into its question, as they are shown in RL."""
  ready, with_choices = [], []
  for place, row in rows:
    ready.append((place, row := without_nans(row, Fields({}, []))))
    if fields.column("messages", row) or not (asked := fields.column("question", row)):
      continue
    *earlier, last = cell_messages("user", row.pop(asked))
    if isinstance(last, dict) and isinstance(last.get("content"), str):
      context = row.pop(fields.column("context", row) or "", "")
      others: Row = {name: row.pop(name) for name in ("body", "input") if name in row}
      if others or context:
        last["content"] = prompts.assembled(last["content"], others, context)
      reply = fields.column("reply", row)
      found = reply and choices.choices_of(place, row, fields.column("choices", row), reply)
      # Among distractors, a worked reply would itself be shown as a choice.
      if reply and found and (reply == "answer" or "distractor" not in found.columns[0]):
        with_choices.append((row, reply, last, found))
    row[asked] = [*earlier, last]
  if not choices.are_operands([found for *_, found in with_choices]):
    for row, _, last, found in with_choices:
      last["content"] = found.shown_after(last["content"])
      row.update(dict.fromkeys(found.columns, ""))
    # The choices are shown with letters, so a reply that is an index becomes one.
    indexed = [x for x in with_choices if str(x[3].gold).isdigit() and x[3].readings()]
    letters = choices.right_letters([found for *_, found in indexed])
    for (row, reply, _, _), letter in zip(indexed, letters, strict=True):
      row[reply] = letter
  return ready


def _entries(place: str, row: Row, fields: Fields, syntax: Syntax) -> list[Entry]:
  """This gathers a row's messages from all its columns, and warns of any that it leaves out."""
  unread = dict(row)

  def take(field: str) -> Any:
    return unread.pop(fields.column(field, unread) or "", "")

  def reply() -> list[Any]:
    if fields.column("reply", unread):
      *earlier, last = cell_messages("assistant", take("reply"))
      thought = {x: unread.pop(x) for x in messages.REASONING if messages.is_thought(unread.get(x))}
      return [*earlier, thought | last if isinstance(last, dict) else last]
    if not fields.column("calls", unread):
      raise fields.missing(place, unread)
    return [{"role": "assistant", "tool_calls": take("calls")}]

  system = as_text(take("system")).strip().removeprefix("SYSTEM: ")
  if fields.column("messages", row):
    raw = structured(take("messages"))
    is_glaive = isinstance(raw, str) and raw.lstrip().startswith("USER: ")
    entries = messages.parse(place, messages.of_glaive(raw.lstrip()) if is_glaive else raw)
    if entries and entries[-1].message.role != "assistant" and fields.column("reply", unread):
      entries += messages.parse(place, reply())
  elif not fields.column("question", unread):
    raise fields.missing(place, unread)
  else:
    entries = messages.parse(place, _history(place, take("history")) + take("question") + reply())
  entries = _with_system(place, entries, system, _schemas(place, take("tools")), syntax)
  for name in (name for name, cell in unread.items() if cell and not METADATA.fullmatch(name)):
    warn_once(place, f"the column {name!r:.40} is not read. If it matters, put it in a message.")
  return entries


def _history(place: str, cell: Any) -> list[Any]:
  """This reads Alpaca's earlier turns, which are pairs of a question and a reply."""
  turns = structured(cell) or []
  raw: list[Any] = []
  for turn in turns if isinstance(turns, list) else [None]:
    match turn:
      case [str(question), reply]:
        raw += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
      case {"role": _} | {"from": _, "value": _}:
        raw.append(turn)
      case _:
        warn_once(place, "history is not [question, reply] pairs or messages, so it is not read.")
        return []
  return raw


def _schemas(place: str, cell: Any) -> list[Schema]:
  """This reads a row's tools. xLAM lists the parameters without the object around them."""
  schemas: list[Schema] = []
  keep = () if messages.is_padded(place) and isinstance(cell, list) else ("default", "const")
  try:
    for tool in messages.without_nulls(structured(cell) or [], keep):
      tool = tool.get("function", tool)
      parameters = structured(tool.get("parameters") or tool.get("input_schema") or {})
      if parameters.get("type") not in ("object", "dict"):
        parameters = {"type": "object", "properties": parameters}
      name, description = tool["name"].strip(), tool.get("description", "")
      schemas.append({"name": name, "description": description, "parameters": parameters})
    SYNTAXES["tags"].instructions(schemas)  # It reads each parameter, so it finds a malformed one.
  except (AttributeError, LookupError, TypeError):
    warn_once(place, "tools is not a list of JSON schemas with names, so it is not read.")
    return []
  return schemas


def _with_system(
  place: str, entries: list[Entry], text: str, tools: Sequence[Schema], syntax: Syntax
) -> list[Entry]:
  """This adds a row's system text and its tools to the system message, unless that has them."""
  has_own = bool(entries) and entries[0].message.role == "system"
  own = entries[0].message.content if has_own else ""
  tools = [*tools, *(_schemas(place, entries[0].message.tools) if has_own else ())]
  text = own if text in own else "\n\n".join(filter(None, [text, own]))
  if not all(re.search(f"[\"'<`]{re.escape(tool['name'])}\\b", text) for tool in tools):
    if isinstance(syntax, Native):
      return [Entry(Message("system", text, tools=tuple(tools))), *entries[has_own:]]
    text = "\n".join(filter(None, [syntax.instructions(tools), text]))
  return [Entry(Message("system", text)), *entries[has_own:]] if text else entries


def _with_text_calls(place: str, entries: list[Entry], syntax: Syntax) -> list[Entry]:
  """This parses the calls that Hermes writes into a reply, if their results go in another syntax.

  Without tool messages the text may be meant for the user's own environment, so it stays.
  """

  def parsed(entry: Entry) -> Entry:
    thought, closer, text = entry.message.content.rpartition("</think>")
    if "<tool_call>" not in text or entry.message.role not in ("system", "assistant"):
      return entry
    requests = SYNTAXES["hermes"].parse(text, [])
    is_whole = all(isinstance(each.arguments, dict) and not each.problem for each in requests)
    if not has_results or not is_whole or entry.message.role == "system":
      warn_once(place, "a <tool_call> stays as it is written, which is not env.syntax.")
      return entry
    calls = tuple({"name": each.name, "arguments": each.arguments} for each in requests)
    text = text.partition("<tool_call>")[0].rstrip() + text.rpartition("</tool_call>")[2].rstrip()
    content, every = thought + closer + text, entry.message.tool_calls + calls
    message = dataclasses.replace(entry.message, content=content, tool_calls=every)
    return dataclasses.replace(entry, message=message)

  has_results = any(entry.message.role == "tool" for entry in entries)
  is_hermes = syntax.write_call("f", {}) == SYNTAXES["hermes"].write_call("f", {})
  return entries if is_hermes else list(map(parsed, entries))


def _feedback(run: list[Message], syntax: Syntax) -> Feedback:
  results = [message.content for message in run if message.role == "tool"]
  others = [message.content for message in run if message.role != "tool"]
  shown = [syntax.write_results(results)] if results else []
  role = "user" if others else syntax.role
  return Feedback("\n".join(shown + others), inline=syntax.inline and not others, role=role)
