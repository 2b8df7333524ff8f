"""These stages update a memory's notes from a step's episodes, and leave the groups as they are."""

from collections.abc import Sequence

from agentrl_jax.core.records import Group
from agentrl_jax.core.step import Step
from agentrl_jax.memory.notes import NOTES, Note, case_of, notes_in
from agentrl_jax.memory.writers import Brief, Writer, read_notes

_CONTRAST = (
  "These are attempts at one task. Compare the better ones with the worse, and write one short "
  "lesson that would help in other tasks too."
)
_MERGE = (
  "Rewrite these notes as a list of at most {size}. Merge those that say the same, and drop any "
  "that a later one contradicts."
)
_REVISE = (
  "From these episodes, work out the rules of the environment and a winning strategy. Rewrite the "
  "notes as a list of at most {size}: keep what held, correct what did not, and add what is new."
)


def add_cases(size: int, groups: Sequence[Group], step: Step) -> Sequence[Group]:
  """This adds each distinct episode as a case, and keeps the `size` that were added last."""
  new = [case_of(episode) for group in groups for episode in group.scored if episode.turns]
  _keep(list(dict.fromkeys([*notes_in(step.memory), *new]))[-size:], step)
  return groups


def add_lessons(size: int, write: Writer, groups: Sequence[Group], step: Step) -> Sequence[Group]:
  """This asks for one lesson from each group whose rewards differ, and then for the merged list."""
  mixed = [group.scored for group in groups if len({e.reward for e in group.scored}) > 1]
  replies = write([Brief(_CONTRAST, (), episodes) for episodes in mixed], step) if mixed else ()
  lessons = [note for reply in replies for note in read_notes(reply)[:1]]
  notes = list(dict.fromkeys([*notes_in(step.memory), *lessons]))
  if lessons:
    notes = read_notes(write([Brief(_MERGE.format(size=size), notes)], step)[0])[:size] or notes
  step.metrics["memory/unusable_replies"] = len(replies) - len(lessons)
  _keep(notes[-size:], step)
  return groups


def revise(size: int, write: Writer, groups: Sequence[Group], step: Step) -> Sequence[Group]:
  """This has all the notes rewritten after a step's episodes. A reply without any changes none."""
  notes, episodes = notes_in(step.memory), [e for group in groups for e in group.scored]
  if episodes:
    revised = read_notes(write([Brief(_REVISE.format(size=size), notes, episodes)], step)[0])
    step.metrics["memory/unusable_replies"], notes = int(not revised), revised[:size] or notes
  _keep(notes, step)
  return groups


def _keep(notes: Sequence[Note], step: Step) -> None:
  new = {*notes} - {*notes_in(step.memory)}
  step.metrics.update({"memory/notes": len(notes), "memory/new_notes": len(new)})
  step.memory[NOTES] = list(map(list, notes))
