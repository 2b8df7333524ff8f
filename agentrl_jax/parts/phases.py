"""This module declares the phases of RL, and works out the steps that each of them covers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.core.settings import FLAG, Rule, Setting, integer

PHASES = Setting(
  [],
  Rule(list, "a list of dicts", lambda value: all(isinstance(each, Mapping) for each in value)),
  "[Phases](mixtures.md#phases) of RL, each with its `steps` and other values for some keys.",
  "phases",
)
# A phase has these besides its config keys.
OPTIONS = {
  "steps": integer(1),
  "reset_optimizer": FLAG,
  "reset_reference": FLAG,
  "reset_schedules": FLAG,
}


class Span(NamedTuple):
  """A span says which steps a phase makes, and what it takes over from the phase before it."""

  start: int  # This many steps come before the phase.
  end: int  # This is its last step.
  schedules: range  # Its schedules run from the end of one step to the end of another.
  reference: int = 0  # The weights after this step are its reference model.
  resets_optimizer: bool = False


def spans_of(phases: Sequence[Mapping[str, Any]], steps: int) -> list[Span]:
  """This returns the span of each phase. The last one goes on until the run has made `steps`."""
  starts = [0, *itertools.accumulate(phase["steps"] for phase in phases[:-1])]
  ends, spans = [*starts[1:], max(steps, starts[-1])], list[Span]()
  restarts = [at for at, x in zip(starts, phases, strict=False) if x.get("reset_schedules", True)]
  for start, end, phase in zip(starts, ends, phases, strict=False):
    first = max((at for at in restarts if at <= start), default=0)
    last = min((at for at in restarts if at > start), default=ends[-1])
    reference = start if phase.get("reset_reference") or not spans else spans[-1].reference
    resets_optimizer = phase.get("reset_optimizer", False)
    spans.append(Span(start, end, range(first, last), reference, resets_optimizer))
  return spans
