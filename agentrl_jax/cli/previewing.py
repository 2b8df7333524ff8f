"""This module gives `agentrl data` the rows of a file, as a run would read them."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.serialization import message_to_json
from agentrl_jax.data import questions, steps
from agentrl_jax.data.fields import Fields
from agentrl_jax.text.calls import SYNTAXES


def tasks(args: Namespace) -> Iterator[dict[str, Any]]:
  """This returns each task's id and data."""
  read = questions.read_tasks if args.own_env else questions.read_questions
  names = _columns(args, questions.FIELDS)
  try:
    found = read(args.file, names, sees=lambda: args.images)
  except InputError as error:
    hint = " For your own environment's tasks, add --own-env, and for pairs --episodes."
    raise InputError(f"{error}{hint * ('Fill in a column' in str(error))}") from error
  return ({"id": task.id, **task.data} for task in found)


def episodes(args: Namespace) -> Iterator[dict[str, Any]]:
  """This yields each episode's messages and reward. A reply without a loss has the weight 0."""
  names = _columns(args, steps.FIELDS)
  for each in steps.read_examples(args.file, SYNTAXES["tags"], names, lambda: args.images):
    shown = each.conversation
    messages = list(map(message_to_json, shown.prompt))
    for turn, (text, feedback) in enumerate(shown.exchanges):
      messages += [
        {"role": "assistant", "content": text} | ({"weight": 0} if turn in shown.untrained else {})
      ]
      messages += [{"role": feedback.role, "content": feedback.observation}]
    yield {
      "id": shown.place,
      "messages": messages[:-1],
      "reward": each.reward,
      "success": each.success,
      **({"images": shown.images} if shown.images else {}),
    }


def _columns(args: Namespace, fields: Fields) -> dict[str, str]:
  names = {field: name for field, _, name in (column.partition("=") for column in args.column)}
  if not all(field in fields.names and name for field, name in names.items()):
    raise InputError(f"Write --column FIELD=NAME, where FIELD is one of {', '.join(fields.names)}.")
  return names
