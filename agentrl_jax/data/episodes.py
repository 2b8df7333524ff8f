"""This module writes episodes as the rows of messages that `conversations` reads."""

from collections.abc import Sequence
from typing import Any

from agentrl_jax.core.records import Episode, Message, Turn
from agentrl_jax.text.calls import Syntax
from agentrl_jax.text.shorten import MARKER

_Json = dict[str, Any]


def rows_of(episode: Episode, syntax: Syntax) -> list[_Json]:
  """This returns a row for each context of an episode whose tools' results are in `syntax`.

  Each of the policy's replies is trained on in one row. Other replies have the weight 0.
  """
  rows: list[list[_Json]] = []
  context, row = _untrained(episode.prompt), list[_Json]()
  for turn in episode.turns:
    text, results = _exchange(turn, syntax)
    if not row:
      rows.append(row)
    row += [*context, {"role": "assistant", "content": text}]
    context = results
    if turn.feedback.context is not None:
      context, row = _untrained(turn.feedback.context), []
  return [{"task_id": episode.task.id, "messages": row} for row in rows]


def _exchange(turn: Turn, syntax: Syntax) -> tuple[str, list[_Json]]:
  """This returns a turn's reply, and its observation as messages.

  The reader writes tools' results in its syntax, perhaps inline, and shortens them to its limit.
  """
  feedback, results = turn.feedback, [call.result for call in turn.feedback.calls]
  written = syntax.write_results(results, after=turn.text)
  start, is_shortened, _ = feedback.observation.partition(MARKER)
  if not results or not (written.startswith(start) if is_shortened else written == start):
    return turn.text, [{"role": feedback.role, "content": feedback.observation}]
  # The reply may end with the results' opening, which the reader would write again.
  opening = syntax.write_results(results).removesuffix(written).strip()
  text = turn.text.rstrip().removesuffix(opening).rstrip() if opening else turn.text
  return text, [{"role": "tool", "content": result} for result in results]


def _untrained(messages: Sequence[Message]) -> list[_Json]:
  written = []
  for message in messages:
    fields = {
      "tool_calls": [dict(call) for call in message.tool_calls],
      "reasoning_content": message.reasoning,
      "tools": [dict(tool) for tool in message.tools],
    }
    entry: _Json = {"role": message.role, "content": message.content}
    entry |= {name: value for name, value in fields.items() if value}
    written.append(entry | {"weight": 0} if message.role == "assistant" else entry)
  return written
