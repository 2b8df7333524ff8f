"""This module turns episodes into JSON for the run directory, and into text for a terminal."""

import codecs
import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from agentrl_jax.core.images import Image
from agentrl_jax.core.records import Episode, Group, Segment, Turn
from agentrl_jax.core.roles import role_of
from agentrl_jax.core.serialization import hashes_of, message_to_json
from agentrl_jax.text.terminal import (
  format_message,
  message_text,
  outcome_line,
  printable,
  with_image_words,
)
from agentrl_jax.text.tokenizer import Tokenizer


def of_groups(
  groups: Sequence[Group],
  tokenizer: Tokenizer,
  limit: int,
  advantages: Iterable[Sequence[float]] = (),
) -> list[dict[str, Any]]:
  """This returns the transcripts of the first `limit` episodes, each with its group's index.

  `advantages` is [E, L], with a row for each episode that did not fail. If the episodes are sides
  of matches, their roles share the limit.
  """
  episodes = [(index, episode) for index, group in enumerate(groups) for episode in group.episodes]
  places = collections.defaultdict[str, Iterator[int]](itertools.count)
  ranks = [next(places[role_of(episode.agent)]) for _, episode in episodes]
  chosen = set(sorted(range(len(episodes)), key=ranks.__getitem__)[:limit])
  rows, found = iter(advantages), []
  for n, (index, episode) in enumerate(episodes[: max(chosen, default=-1) + 1]):
    row = () if episode.failed else next(rows, ())
    found += [{"group": index, **to_json(episode, tokenizer, row)}] if n in chosen else []
  return found


def images_of(groups: Sequence[Group]) -> list[Image]:
  """This lists the images that the transcripts of these groups may name."""
  episodes = (x for group in groups for each in group.episodes for x in (each, *each.sides))
  return [image for episode in episodes for image in episode.images]


def to_json(
  episode: Episode, tokenizer: Tokenizer | None, advantages: Sequence[float] = ()
) -> dict[str, Any]:
  """This returns an episode's transcript, which holds its tokens, text and rewards as JSON values.

  If the episode was trained on, `advantages` has one value for each of the policy's tokens.
  Without a tokenizer, the tokens have no text.
  """
  specials = {i: name for name, i in tokenizer.specials.items()} if tokenizer else {}
  remaining = iter(advantages)

  def pieces(segment: Segment | None) -> list[str]:
    if not (segment and tokenizer):
      return []
    if not tokenizer.pieces:  # A server's tokens are not known, so these only stand for its text.
      return [tokenizer.decode([token]) for token in segment.tokens]
    # A character that is split over tokens goes to the last of them.
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    repeats = {x.start + n for x in segment.media for n in range(1, x.length)}  # Of placeholders.
    tokens = (token for n, token in enumerate(segment.tokens) if n not in repeats)
    return [specials.get(token) or decode(tokenizer.pieces[token]) for token in tokens]

  def turn_json(turn: Turn) -> dict[str, Any]:
    action, feedback = turn.action, turn.feedback
    shown = [x.tile.image.sha256 for x in (action.parent or action).media if not x.tile.number]
    return {
      "action": turn.text,
      "input_tokens": action.parent.tokens if action.parent else (),
      "input_text": "".join(pieces(action.parent)),
      **({"input_images": shown} if shown else {}),
      "action_tokens": action.tokens,
      "action_pieces": pieces(action),
      "advantages": [float(f"{a:.4g}") for a in itertools.islice(remaining, len(action.tokens))],
      "observation": feedback.observation,
      **hashes_of(feedback),
      "inline": feedback.inline,
      "role": feedback.role,
      "score": float(f"{turn.score:.4g}") if turn.process_rewards else None,
      "progressed": turn.progressed,
      "reward_parts": dict(feedback.reward_parts),
      "valid": bool(feedback.valid),
      "new_context": feedback.rewrites_context,
      "context": feedback.context and list(map(message_to_json, feedback.context)),
      **({} if feedback.follows is None else {"follows": feedback.follows}),
      **({"info": feedback.info} if feedback.info else {}),
      "calls": [
        {"name": call.name, "arguments": call.arguments, "status": call.status}
        for call in feedback.calls
      ],
    }

  return {
    "task": episode.task.id,
    "success": episode.success,
    "reward": episode.reward,
    "reward_parts": episode.reward_parts,
    "source": episode.source,
    "hint": episode.hint,
    "inherited": episode.inherited,
    "stop": episode.stop,
    "error": episode.error,
    "prompt": list(map(message_to_json, episode.prompt)),
    "turns": [turn_json(turn) for turn in episode.turns],
    # The stored format keeps these two names.
    "pictures": episode.frames,
    "worth": episode.prm_score,
    "labels": [None if math.isnan(label) else label for label in episode.labels],
    **({"agent": episode.agent, "player": episode.player} if episode.agent else {}),
    **({"sides": [to_json(side, tokenizer) for side in episode.sides]} if episode.sides else {}),
  }


def to_text(episode: dict[str, Any]) -> str:
  """This formats a transcript from `to_json` as a dialogue that ends with the outcome.

  A match has a dialogue for each of its sides.
  """
  if not (sides := [episode] * ("agent" in episode) + episode.get("sides", [])):
    return _dialogue(episode, ())
  won = [side["success"] for side in sides]
  titles = (printable(f"{side['agent']}, played by {side['player']}:") for side in sides)
  return "\n".join(f"{title}\n{_dialogue(x, won)}" for title, x in zip(titles, sides, strict=True))


def _dialogue(episode: dict[str, Any], sides: Sequence[bool]) -> str:
  lines = [(message["role"], message_text(message)) for message in episode["prompt"]]
  lines.append(("hint", episode.get("hint", "")))
  for number, turn in enumerate(episode["turns"], 1):
    lines += [("agent", turn["action"]), ("env", with_image_words(turn["observation"], turn))]
    if back := turn.get("follows"):
      lines.append(("note", f"the next turn goes on from turn {number - back}"))
    elif turn.get("context") and (sides or not turn["observation"]):  # Only it shows what is new.
      new = (x for x in turn["context"] if x["role"] != "system" or x not in episode["prompt"])
      lines += [(message["role"], message_text(message)) for message in new]
  outcome = outcome_line(episode["success"], episode["reward"], episode["stop"], sides)
  lines.append(("error", episode["error"]))
  return "\n".join([*(format_message(speaker, text) for speaker, text in lines if text), outcome])
