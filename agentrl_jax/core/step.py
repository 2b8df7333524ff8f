"""This module defines `Step`, which tells a method's parts about the current RL step.

It also holds all that they keep from one step to the next.
"""

import contextlib
import dataclasses
import json
import numbers
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Group, Task
from agentrl_jax.core.seeding import rng_at, seed_at

MAX_TASKS = 100_000  # By default, `Step.note` remembers this many tasks under one name.


class MissingModelError(InputError, KeyError):
  """This is raised for a name that `Step.models` lacks."""

  __str__ = InputError.__str__  # A `KeyError` would put its message in quotes.


@dataclasses.dataclass(frozen=True)
class Step:
  """A step gives reward terms, filters and hooks the current RL step's number, seed and memory.

  These parts hold no state of their own, so one checkpoint of `memory` resumes them all.
  """

  number: int = 1  # Counted from 1.
  total: int = 1  # Schedules last for this many steps.
  seed: int = 0  # The run's seed.
  # JSON values that last between steps. The keys of built-in parts start with an underscore.
  memory: dict[str, Any] = dataclasses.field(default_factory=dict)
  metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # Logged with this step.
  tasks_recur: bool = True  # If tasks never repeat, `note` stores nothing.
  phase: int = 0  # The index of the phase that makes the step.
  start: int = 0  # Schedules began after so many steps, since a phase can restart them.
  # These are the run's `prm.NamedModel`s: "policy", any "reference", and each part's `ModelCopy`.
  models: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

  @property
  def elapsed(self) -> int:
    """This is the number of steps that were made before this one, since schedules began."""
    return self.number - 1 - self.start

  @property
  def progress(self) -> float:
    """This is the fraction of the schedules that was complete before this step, from 0 to 1."""
    return min(self.elapsed / self.total, 1)

  def rng(self, *name: int | str) -> random.Random:
    """This returns a random generator that depends only on the run's seed, the step and `name`."""
    return rng_at(self.seed, "parts", self.number, *name)

  def recall(self, name: str, task: Task, default: Any = None) -> Any:
    """This returns the value that `note` last stored for the task under `name`, or `default`."""
    return self.memory.get(name, {}).get(str(task.id), default)

  def note(self, name: str, task: Task, value: Any, limit: int = MAX_TASKS) -> None:
    """This stores a JSON value for the task in `memory[name]`, for `recall` to read later.

    Beyond `limit` tasks, the one that was noted longest ago is forgotten.
    """
    if not self.tasks_recur:
      return
    notes = self.memory.setdefault(name, {})
    notes.pop(str(task.id), None)
    notes[str(task.id)] = value
    if len(notes) > limit:
      del notes[next(iter(notes))]


Stage = Callable[[Sequence[Group], Step], Sequence[Group]]


@contextlib.contextmanager
def scoped(step: Step, kind: str, name: str) -> Iterator[Step]:
  """This gives the parts a step with a separate memory and seed, for one role or one player.

  Its metrics are logged as KIND/NAME/METRIC. Without a name it is `step` itself.
  """
  if not name:
    yield step
    return
  memory, seed = step.memory.setdefault(f"_{kind}/{name}", {}), seed_at(step.seed, kind, name)
  yield (own := dataclasses.replace(step, seed=seed, memory=memory, metrics={}))
  step.metrics.update({f"{kind}/{name}/{metric}": x for metric, x in own.metrics.items()})


def next_step(step: Step) -> Step:
  """This returns the next step, with no metrics and a copy of the memory.

  The copy passes through JSON, so it is exactly what a resumed run would read.
  """
  memory = json.loads(to_json(step.memory))
  return dataclasses.replace(step, number=step.number + 1, memory=memory, metrics={})


def check_memory_and_metrics(step: Step, taken: Collection[str]) -> None:
  """This validates what a user's part put in `memory` and `metrics`, and makes the metrics floats.

  It raises `InputError` if saving would change a value in memory, if a metric is not one number, or
  if a metric's name is in `taken`.
  """
  for name, value in step.memory.items():
    if not isinstance(name, str) or not _is_json(value):
      raise InputError(
        f"step.memory[{name!r}] must be JSON: numbers, text, lists, and dicts with text as keys."
      )
  for name, value in step.metrics.items():
    if not isinstance(name, str) or name in taken:
      raise InputError(f"step.metrics[{name!r}]: name it with text that no built-in metric has.")
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
      raise InputError(f"step.metrics[{name!r}] must be one number, not {value!r:.80}.")
    step.metrics[name] = float(value)


def _is_json(value: Any) -> bool:
  if isinstance(value, dict):
    return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
  if isinstance(value, list | tuple):
    return all(map(_is_json, value))
  return isinstance(value, str | int | float | None) or hasattr(value, "tolist")


def to_json(value: Any) -> str:
  """This encodes a value as JSON, in which NumPy and JAX arrays become lists."""
  return json.dumps(value, default=lambda x: dict(x) if isinstance(x, Mapping) else x.tolist())
