"""This module writes episodes as the rows of messages that `conversations` reads."""

from typing import Any

from agentrl_jax.core.records import Episode, Message, Turn, marked_text
from agentrl_jax.text.calls import Syntax
from agentrl_jax.text.shorten import MARKER

_Json = dict[str, Any]


def rows_of(episode: Episode, syntax: Syntax, *, with_tools: bool = True) -> list[_Json]:
  """This returns a row for each context or branch of an episode whose calls are in `syntax`.

  Each of the policy's replies is trained on in one row. Other replies have the weight 0. Without
  `with_tools` the rows list no tools, as suits a policy that was not shown them. A row with
  `images` has them as `Image`s, for the caller to store.
  """
  paths: list[list[int]] = []  # Each turn has the turns from the start of its context to itself,
  inputs: list[list[_Json]] = []  # and the messages that came just before it.
  path, messages = list[int](), episode.prompt
  for n, turn in enumerate(episode.turns):
    paths.append([*path, n])
    shown = (each for each in messages if with_tools or each.content or not each.tools)
    inputs.append([_untrained(message, with_tools) for message in shown])
    feedback = turn.feedback
    path = [] if feedback.rewrites_context else paths[n - (feedback.follows or 0)]
    messages = feedback.context or _observation(turn, syntax)

  rows, trained, continued = [], set[int](), {n for path in paths for n in path[:-1]}
  for path in (path for path in paths if path[-1] not in continued):
    row: list[_Json] = []
    for n in path:
      if row and inputs[n][0]["role"] == "tool":
        row[-1]["content"] = _without_opening(row[-1]["content"], syntax)
      reply = {"role": "assistant", "content": episode.turns[n].text}
      row += [*inputs[n], reply | {"weight": 0} if n in trained else reply]
    images = [image for entry in row for image in entry.get("images", ())]
    row = [{name: x for name, x in entry.items() if name != "images"} for entry in row]
    rows.append(
      {"task_id": episode.task.id, "messages": row} | ({"images": images} if images else {})
    )
    trained.update(path)
  return rows


def _observation(turn: Turn, syntax: Syntax) -> tuple[Message, ...]:
  """This returns a turn's observation as its tools' whole results, if it holds nothing else.

  The reader writes those in its syntax, perhaps inline, and the cold start shortens them.
  """
  feedback, results = turn.feedback, [call.result for call in turn.feedback.calls]
  written = syntax.write_results(results, after=turn.text)
  start, is_shortened, _ = feedback.observation.partition(MARKER)
  if results and (written.startswith(start) if is_shortened else written == start):
    return tuple(Message("tool", call.result, images=call.images) for call in feedback.calls)
  return (Message(feedback.role, feedback.observation, images=feedback.images),)


def _without_opening(reply: str, syntax: Syntax) -> str:
  """A reply may end with the opening of its results, which the reader would write again."""
  opening = syntax.write_results([""]).removesuffix(syntax.write_results([""], reply)).strip()
  return reply.rstrip().removesuffix(opening).rstrip() if opening else reply


def _untrained(message: Message, with_tools: bool) -> _Json:
  fields = {
    "tool_calls": [dict(call) for call in message.tool_calls],
    "reasoning_content": message.reasoning,
    "tools": [dict(tool) for tool in message.tools if with_tools],
    "images": message.images,
  }
  entry: _Json = {"role": message.role, "content": marked_text(message)}
  entry |= {name: value for name, value in fields.items() if value}
  return entry | {"weight": 0} if message.role == "assistant" else entry
