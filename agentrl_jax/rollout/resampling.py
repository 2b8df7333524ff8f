"""This module samples single actions after given contexts, without any environment."""

import collections
from collections.abc import Mapping
from concurrent.futures import Future

from agentrl_jax.core.errors import InputError
from agentrl_jax.core.records import Segment
from agentrl_jax.core.seeding import Address, seed_at
from agentrl_jax.inference.engine import Sample
from agentrl_jax.rollout.context import RolloutContext


def sample_actions(context: RolloutContext, after: Mapping[Address, Segment]) -> list[Sample]:
  """This returns a sample for each segment, seeded by its address and within a turn's limits."""
  engine, spec = context.engine, context.worker.spec
  queue, stop = collections.deque(after.items()), context.worker.stop_for(spec.chat)
  requests: list[Future[Sample]] = []
  running: list[Future[Sample]] = []
  while queue or running:
    context.on_progress(len(requests) - len(running))
    while queue and len(running) < engine.capacity:
      address, segment = queue.popleft()
      if (room := spec.budgets.max_tokens - (length := len(segment.all_tokens()))) < 1:
        raise InputError(f"A context of {length} tokens leaves no room. Raise rollout.max_tokens.")
      budget = min(room, spec.budgets.max_turn_tokens)
      requests.append(engine.generate(segment, stop, budget, seed_at(*address), context.sampling))
      running.append(requests[-1])
    engine.step()
    for request in (request for request in running if request.done()):
      engine.release(request.result().action)
    running = [request for request in running if not request.done()]
  return [request.result() for request in requests]
