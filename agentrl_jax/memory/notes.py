"""This module defines the notes that a memory holds, and recalls them into a prompt."""

import dataclasses
import functools
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.core.records import Episode, Message, Task
from agentrl_jax.core.seeding import rng_at
from agentrl_jax.rollout.episode import Recall
from agentrl_jax.text import shorten
from agentrl_jax.text.thoughts import without_thoughts
from agentrl_jax.tools.ranking import Index

NOTES = "_notes"  # The step's memory holds them under this name, oldest first.
ARROW = "=>"
MAX_CHARACTERS = 400  # Each half of a longer note loses its middle.


class Note(NamedTuple):
  """A note has a situation, and what to do in it or what came of an action."""

  situation: str
  advice: str

  @classmethod
  def of(cls, situation: str, advice: str) -> "Note":
    """This makes a note that fits on one line of a limited length."""
    halves = (" ".join(text.split()) for text in (situation.replace(ARROW, "->"), advice))
    return cls(*(shorten.to_characters(half, MAX_CHARACTERS) for half in halves))

  def __str__(self) -> str:
    return f"{self.situation} {ARROW} {self.advice}"


def notes_in(memory: Mapping[str, Any]) -> list[Note]:
  """This returns the notes that a step's memory holds."""
  return [Note(*pair) for pair in memory.get(NOTES, ())]


def situation_of(prompt: Sequence[Message]) -> str:
  """This returns the text of a prompt's last message, which says what a task is."""
  return prompt[-1].content if prompt else ""


def case(situation: str, actions: Sequence[str], is_good: bool) -> Note:
  """This writes a task and the actions that were taken in it as a note, marked good or bad."""
  taken = " ".join(without_thoughts(action) for action in actions)
  return Note.of(situation, f"{'good' if is_good else 'bad'}: {taken}")


def case_of(episode: Episode) -> Note:
  """This writes an episode as a note. It is good if it succeeded."""
  return case(situation_of(episode.prompt), [turn.text for turn in episode.turns], episode.success)


def as_hint(notes: Sequence[Note], heading: str = "") -> str:
  """This writes notes as lines for a prompt. No notes give an empty string."""
  return "\n".join([heading] * bool(heading and notes) + list(map(str, notes)))


def shuffled(notes: Sequence[Note], rng: random.Random) -> list[Note]:
  """This deals the advice out anew, so that the notes keep their form and lose their meaning."""
  advice = rng.sample([note.advice for note in notes], len(notes))
  return [Note(note.situation, text) for note, text in zip(notes, advice, strict=True)]


@dataclasses.dataclass(frozen=True)
class Reader:
  """A reader shows all of a memory's notes in each prompt, or those that are nearest to it."""

  heading: str
  is_shuffled: bool
  nearest: int = 0  # 0 shows all.
  encoder: str = "words"

  def __call__(self, memory: Mapping[str, Any]) -> Recall:
    """This returns what recalls the notes as they are now, whatever later steps change."""
    notes = notes_in(memory)[::-1]  # So that the newest of equally near notes is shown.
    index = Index([x.situation for x in notes], self.encoder) if self.nearest and notes else None

    @functools.cache
    def places(situation: str) -> Sequence[int]:
      return index.ranked(situation)[: self.nearest] if index else range(len(notes))

    def recall(task: Task, prompt: Sequence[Message]) -> str:
      known = shuffled(notes, rng_at("shuffled", task.id)) if self.is_shuffled else notes
      return as_hint([known[place] for place in places(situation_of(prompt))], self.heading)

    return recall
