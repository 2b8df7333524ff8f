"""This module samples single actions after given contexts, without any environment."""

import collections
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.core.seeding import Address, seed_at
from agentrl_jax.inference.engine import Sample, Stop
from agentrl_jax.rollout.context import RolloutContext
from agentrl_jax.text.stops import STOPPED, THINKING, StopMatcher


class Wanted(NamedTuple):
  """These are the arguments of one request to an engine."""

  context: Segment
  stop: Stop
  budget: int
  seed: int
  begun: Sample | None = None  # The sample starts with these tokens.


def sample_each(
  context: RolloutContext, wanted: Sequence[Wanted], sampling: Sampling, top_logprobs: int = 0
) -> list[Sample]:
  """This returns a sample for each request. One that has begun and cannot go on is its own."""
  engine, queue = context.engine, collections.deque(wanted)
  requests: list[Future[Sample]] = []
  running: list[Future[Sample]] = []
  while queue or running:
    context.on_progress(len(requests) - len(running))
    while queue and len(running) < engine.capacity:
      *inputs, begun = each = queue.popleft()
      if begun and (ended := as_ended(context, begun, each.stop, each.budget)):
        requests.append(Future())
        requests[-1].set_result(ended)
        continue
      requests.append(engine.generate(*inputs, sampling, begun=begun, top_logprobs=top_logprobs))  # type: ignore[arg-type,call-arg]
      running.append(requests[-1])
    if running:
      engine.step()
    for request in (request for request in running if request.done()):
      engine.release(request.result().action)
    running = [request for request in running if not request.done()]
  return [request.result() for request in requests]


def as_ended(context: RolloutContext, begun: Sample, stop: Stop, budget: int) -> Sample | None:
  """This returns tokens as a finished sample if they reach a stop or the budget, or else None."""
  action, pieces = begun.action, context.worker.spec.chat.pieces
  thinks = stop.open_thought and action.parent and stop.open_thought(action.parent.tokens)
  matcher = StopMatcher(pieces, stop.strings, stop.tokens)
  stopped = matcher.read(THINKING if thinks else 0, action.tokens)[0] == STOPPED
  return begun._replace(stopped=stopped) if stopped or len(action.tokens) >= budget else None


def sample_actions(
  context: RolloutContext, after: Mapping[Address, Segment], most: int = 0
) -> list[Sample]:
  """This returns a sample for each segment, seeded by its address and within a turn's limits.

  With `most`, a sample is free text, which only an end token or so many tokens end.
  """
  spec, wanted = context.worker.spec, []
  stop = Stop((), spec.chat.end_tokens) if most else context.worker.stop_for(spec.chat)
  for address, segment in after.items():
    if (room := spec.budgets.max_tokens - (length := len(segment.all_tokens()))) < 1:
      raise InputError(f"A context of {length} tokens leaves no room. Raise rollout.max_tokens.")
    budget = min(room, most or spec.budgets.max_turn_tokens)
    wanted.append(Wanted(segment, stop, budget, seed_at(*address)))
  return sample_each(context, wanted, context.sampling)
