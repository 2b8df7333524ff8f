"""Episodes kept for later steps, as text that a checkpoint can hold."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from agentrl_jax.faults import if_possible
from agentrl_jax.records import (
  CallStatus,
  Episode,
  Feedback,
  Group,
  Message,
  Origin,
  Segment,
  Source,
  StopReason,
  Task,
  ToolCall,
  Turn,
)
from agentrl_jax.step import Step, to_json


def stored(episode: Episode) -> str:
  """Without its task, and without what a PRM or a filter added."""
  segments = list(dict.fromkeys(s for turn in episode.turns for s in turn.action.path()))
  places = {segment: place for place, segment in enumerate(segments)}

  def feedback_json(feedback: Feedback) -> dict[str, Any]:
    return dataclasses.asdict(dataclasses.replace(feedback, reward=dict(feedback.reward_parts)))

  return to_json(
    {
      "prompt": [dataclasses.astuple(message) for message in episode.prompt],
      "segments": [[s.tokens, s.origin, s.parent and places[s.parent]] for s in segments],
      "turns": [[places[t.action], t.text, feedback_json(t.feedback)] for t in episode.turns],
      "stop": episode.stop,
      "final_rewards": dict(episode.final_rewards),
    }
  )


def recalled(text: str, task: Task) -> Episode:
  """It has no sampling log-probabilities, so nothing corrects for its age."""
  saved, segments = json.loads(text), list[Segment]()
  for tokens, origin, place in saved["segments"]:
    parent = None if place is None else segments[place]
    segments.append(Segment(tuple(tokens), Origin(origin), parent))

  def feedback_of(fields: dict[str, Any]) -> Feedback:
    calls = (ToolCall(**call | {"status": CallStatus(call["status"])}) for call in fields["calls"])
    context = fields["context"] and tuple(Message(**message) for message in fields["context"])
    return dataclasses.replace(Feedback(**fields), calls=tuple(calls), context=context)

  turns = (Turn(segments[at], text, feedback_of(fields)) for at, text, fields in saved["turns"])
  prompt, stop = tuple(Message(*pair) for pair in saved["prompt"]), StopReason(saved["stop"])
  return Episode(task, prompt, tuple(turns), stop, saved["final_rewards"], source=Source.REPLAY)


@dataclasses.dataclass(frozen=True)
class ReplaySuccesses:
  """A group with no success gains an earlier one of its task (Lu et al. 2025)."""

  per_task: int  # The newest are kept,
  capacity: int  # of the tasks that were solved last.
  expert: Callable[[Task], Episode] | None = None  # For a task that has none (DART).

  def __call__(self, groups: Sequence[Group], step: Step) -> list[Group]:
    return [self._helped(index, group, step) for index, group in enumerate(groups)]

  def _helped(self, index: int, group: Group, step: Step) -> Group:
    task, kept = group.task, step.recall("_replay", group.task, [])
    won = [e for e in group.scored if e.success and e.source is not Source.CLOSED_BOOK]
    stuck = bool(group.scored) and not any(episode.success for episode in group.scored)
    if stuck and not kept and self.expert:
      shown = if_possible(functools.partial(self.expert, task), step.metrics)
      won = [shown] if shown and shown.success else []
    if won:
      kept = [*kept, *map(stored, won[-self.per_task :])][-self.per_task :]
      step.note("_replay", task, kept, self.capacity // self.per_task)
    if not stuck or not kept:
      return group
    earlier = recalled(step.rng("replay", index).choice(kept), task)
    return dataclasses.replace(group, episodes=(*group.episodes, earlier))
