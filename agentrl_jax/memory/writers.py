"""This module holds the writers, which turn episodes into notes: a model, or a plain script."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Episode, Message
from agentrl_jax.core.step import Step
from agentrl_jax.memory.notes import ARROW, Note, as_hint, case_of, situation_of
from agentrl_jax.text import shorten
from agentrl_jax.text.thoughts import without_thoughts
from agentrl_jax.text.tokenizer import Tokenizer

_PATTERN = f"situation {ARROW} advice"
_FORM = f"Write each note on a line of its own, as: {_PATTERN}. Write nothing else."
_LEAST_TOKENS = 96  # An episode in a prompt gets at least this much room.
_BULLET = re.compile(r"\s*(?:[-*\u2022]|\d+[.)])\s+")


class Brief(NamedTuple):
  """A brief asks a writer for notes, given some notes and some episodes."""

  instruction: str
  notes: Sequence[Note]
  episodes: Sequence[Episode] = ()


# A writer replies to each brief with text, in which each line with an arrow is a note.
Writer = Callable[[Sequence[Brief], Step], Sequence[str]]


def read_notes(reply: str) -> list[Note]:
  """This returns the distinct notes in a reply, without a list's marks or an echo of the form."""
  lines = (
    _BULLET.sub("", line, 1) if _BULLET.match(line) else line
    for line in without_thoughts(reply).splitlines()
  )
  notes = (Note.of(*x.split(ARROW, 1)) for x in lines if ARROW in x and _PATTERN not in x.lower())
  return list(dict.fromkeys(note for note in notes if all(note)))


def successes(instruction: str, notes: Sequence[str], episodes: Sequence[Episode]) -> str:
  """This writer needs no model. It keeps a situation's first note, and notes each new success."""
  kept: dict[str, Note] = {}
  for note in (*read_notes("\n".join(notes)), *(case_of(e) for e in episodes if e.success)):
    kept.setdefault(note.situation, note)
  return as_hint(list(kept.values()))


def ask_each(function: Callable[..., str], briefs: Sequence[Brief]) -> list[str]:
  """This gives each brief to a function of an instruction, lines of notes and episodes."""
  replies = [function(x.instruction, list(map(str, x.notes)), list(x.episodes)) for x in briefs]
  for reply in (reply for reply in replies if not isinstance(reply, str)):
    raise InputError(f"memory.writer must return text, not {reply!r:.80}.")
  return replies


@dataclasses.dataclass(frozen=True)
class ModelWriter:
  """This writer prompts a model, with the episodes cut to equal shares of the room that is left.

  If there are too many, it takes evenly spaced ones from the best to the worst.
  """

  reply: Callable[[Sequence[Sequence[Message]], Step], Sequence[str]]
  tokenizer: Tokenizer
  room: int  # The text of a prompt may have this many tokens.

  def __call__(self, briefs: Sequence[Brief], step: Step) -> Sequence[str]:
    return self.reply([[Message("user", self._text(brief))] for brief in briefs], step)

  def _text(self, brief: Brief) -> str:
    notes, request = as_hint(brief.notes, "The notes so far:"), f"{brief.instruction} {_FORM}"
    room = self.room - len(self.tokenizer.encode(notes + request))
    if room < _LEAST_TOKENS * min(len(brief.episodes), 2):
      raise InputError(
        f"The writer's prompt has no room beside {len(brief.notes)} note(s). Raise "
        "rollout.max_tokens, or lower memory.size or memory.writer_tokens."
      )
    ranked = sorted(brief.episodes, key=lambda episode: -episode.reward)
    count = min(len(ranked), room // _LEAST_TOKENS)
    chosen = (ranked[n * (len(ranked) - 1) // max(count - 1, 1)] for n in range(count))
    shown = [shorten.to_tokens(_transcript(e), room // count - 8, self.tokenizer) for e in chosen]
    return "\n\n".join(filter(None, [*shown, notes, request]))


def _transcript(episode: Episode) -> str:
  lines = [f"Task: {situation_of(episode.prompt)}"]
  for turn in episode.turns:
    lines.append(f"Agent: {without_thoughts(turn.text).strip()}")
    lines += [f"Result: {seen}"] if (seen := turn.feedback.observation.strip()) else []
  return "\n".join(
    [*lines, f"Outcome: {'success' if episode.success else 'failure'}, reward {episode.reward:g}"]
  )
