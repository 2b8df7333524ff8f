"""This module declares the memories, in which an agent learns text that its later prompts show."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from agentrl_jax.core.parts import Needs, Part, Slot
from agentrl_jax.core.settings import FLAG, PART, TEXT, Scope, integer, one_of, setting
from agentrl_jax.core.step import Stage, Step
from agentrl_jax.memory import learning, notes, writers
from agentrl_jax.parts.resources import LoopResources
from agentrl_jax.rollout.requests import GroupRequest
from agentrl_jax.tools.ranking import ENCODER

MEMORIES = Slot(
  "none",
  one_of("none", "cases", "lessons", "playbook"),
  "What the agent [learns as text](text_memory.md), which its prompts then show.",
  "memory.name",
  parts={"none": None},
)
WRITERS = Slot(
  "policy",
  PART,
  "Who [writes the notes](text_memory.md#writers): the policy, a script or your function.",
  "memory.writer",
  takes=("instruction", "notes", "episodes"),
  parts={"policy": None},
)
_TEMPLATE_TOKENS = 64  # A chat template may add this many to the writer's prompt.


@WRITERS.register("successes")
class Successes(Part):
  """This script notes the actions of each task's first success."""

  def build(self, resources: Any) -> Any:
    return writers.successes


class Memory(Part):
  """A memory builds the stage that updates its notes. With advantage.name=none, only it learns."""

  section = "memory"
  heading: str = setting(
    "Notes from your earlier tasks:", TEXT, "The line above the notes in a prompt."
  )
  shuffled: bool = setting(
    False, FLAG, "Each note shows another's advice, as a control.", scope=Scope.RL
  )
  size: int = setting(32, integer(1), "The most notes that a memory keeps.")
  nearest: int = setting(
    None,
    integer(0),
    "A prompt shows so many notes, the nearest to it. 0 is all. Unset, it is 8 for `cases`, or 0.",
    derive=lambda values: {"none": None, "cases": 8}.get(values["memory.name"], 0),
  )
  encoder: str = ENCODER.field(default="words")

  def conflicts(self, parts: Any) -> Iterator[str]:
    rollout, plan = parts.rollout, parts.plan
    for choice, is_on in (
      ("phases", parts.stated_phases),
      ("eval.search", parts.eval.search),
      ("rollout.staleness or rollout.partial_tasks", rollout.staleness or rollout.partial),
      ("stored episodes or relic.updates", plan.offline or plan.histories or plan.slices),
      ("hints under guidance", plan.gives_hints),
    ):
      if is_on:
        yield f"memory.name cannot be used with {choice}. Choose one."

  def reader(self) -> notes.Reader:
    """This returns what shows the notes in prompts."""
    return notes.Reader(self.heading, self.shuffled, self.nearest, self.encoder)

  def transform(self) -> Any:
    """This returns the transform that gives each group of a step the notes from before it."""
    reader, cache = self.reader(), dict[int, Any]()
    reader({notes.NOTES: [["a task", "advice"]]})  # Any encoder is loaded before the run.

    def with_recall(request: GroupRequest, step: Step) -> GroupRequest:
      if step.number not in cache:
        cache.clear()
        cache[step.number] = reader(step.memory)
      return dataclasses.replace(request, recall=cache[step.number])

    return with_recall


@MEMORIES.register("cases")
class Cases(Memory):
  """This keeps episodes as good and bad cases, and shows those nearest to a task (Memento)."""

  def build(self, resources: LoopResources) -> Stage:
    return functools.partial(learning.add_cases, self.size)


class _Written(Memory):
  """A writer makes the notes of this memory."""

  writer: Part | None = WRITERS.field()
  writer_tokens: int = setting(512, integer(1), "The most tokens that the policy writes at once.")

  def conflicts(self, parts: Any) -> Iterator[str]:
    yield from super().conflicts(parts)
    if self.writer:
      return
    if parts.model.scratch and not parts.rollout.endpoint:
      yield (
        "A policy from scratch cannot write notes. Set model.source or rollout.endpoint, or "
        "memory.writer=successes."
      )
    elif parts.rollout.max_tokens < 2 * self.writer_tokens:
      yield (
        f"The policy needs room to write. Raise rollout.max_tokens to {4 * self.writer_tokens}, "
        "or lower memory.writer_tokens."
      )

  def build(self, resources: LoopResources) -> Stage:
    return functools.partial(self.load(), self.size, self._writer(resources))

  def _writer(self, resources: LoopResources) -> writers.Writer:
    if self.writer:
      ask = functools.partial(writers.ask_each, resources.limited(self.writer.build(resources)))

      def on_first_host(briefs: Sequence[writers.Brief], step: Step) -> Sequence[str]:
        from agentrl_jax.distributed import hosts

        return hosts.on_first(lambda: ask(briefs))

      return on_first_host
    room = resources.rollout.max_tokens - self.writer_tokens - _TEMPLATE_TOKENS
    reply = functools.partial(resources.reply, self.writer_tokens)
    return writers.ModelWriter(reply, resources.chat.tokenizer, room)


@MEMORIES.register("lessons")
class Lessons(_Written):
  """This draws a lesson from each group whose rewards differ (Training-Free GRPO)."""

  function = "memory.learning:add_lessons"
  needs = Needs(group_size=2)


@MEMORIES.register("playbook")
class Playbook(_Written):
  """This rewrites the environment's rules and a strategy after each step (Cogito, Ergo Ludo)."""

  function = "memory.learning:revise"
