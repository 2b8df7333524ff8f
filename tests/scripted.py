"""This module has an inference engine without a model, for the tests of host logic."""

import random
from concurrent.futures import Future
from typing import NamedTuple

from agentrl_jax.core.records import Origin, Segment
from agentrl_jax.inference.engine import Engine, Sample


class Request(NamedTuple):
  context: Segment
  budget: int
  seed: int


def random_tokens(least, most=None):
  """This returns a script whose replies are `least` to `most` random ids of the test tokenizer."""
  return lambda context, rng: rng.choices(range(300), k=rng.randint(least, most or least))


def versions_of(action):
  return action.versions or (action.version,) * len(action.tokens)


class ScriptedEngine(Engine):
  """It replies with `script(context, rng)`, cut to the budget, and checks how it is called.

  Each step decodes until the first pending reply ends, so episodes go at different paces. It
  records every request in `requests`. A token's log-probability is -1 minus its version.
  """

  def __init__(self, script, capacity=4):
    self.script, self.capacity, self.requests = script, capacity, []
    self.decoding_steps = 0
    self.load({}, version=0)

  def load(self, params, version, *, copy=False):
    self.version, self.copied = version, copy
    self.free_cache()

  def free_cache(self):
    self.pending, self.left, self.idle = {}, {}, set()

  def generate(self, context, stop, budget, seed, sampling, *, replaces=None, begun=None):
    if replaces or context.parent in self.idle:
      self.idle.remove(replaces or context.parent)
    return self._submit(Request(context, budget, seed), begun)

  def step(self, waiting=0):
    self.decoding_steps += (steps := min(self.left.values()))
    for future, (_, sample) in list(self.pending.items()):
      self.left[future] -= steps
      if not self.left[future]:
        del self.pending[future], self.left[future]
        self.idle.add(sample.action)
        future.set_result(sample)

  def cancel(self, request):
    action = self.pending.pop(request)[1].action
    count = len(action.tokens) - self.left.pop(request)
    request.cancel()
    return Sample(self._action(action.parent, action.tokens[:count], versions_of(action)), False)

  def release(self, context):
    self.idle.remove(context)

  def _action(self, context, tokens, earlier):
    versions = (*earlier, *[self.version] * len(tokens))[: len(tokens)]
    logprobs, entropies = tuple(-1.0 - version for version in versions), (1.0,) * len(tokens)
    oldest, each = min(versions, default=self.version), versions * (len(set(versions)) > 1)
    return Segment(tokens, Origin.POLICY, context, logprobs, entropies, oldest, each)

  def _submit(self, request, begun=None):
    assert len(self.pending) + len(self.idle) < self.capacity and request.budget > 0
    reply = self.script(request.context, random.Random(request.seed))
    tokens = tuple(reply[: request.budget])
    earlier = versions_of(begun.action) if begun else ()
    if begun:
      assert begun.action.parent is request.context and len(earlier) < len(tokens)
      assert begun.action.tokens == tokens[: len(earlier)]
      assert begun.action.logprobs == tuple(-1.0 - version for version in earlier)
    action = self._action(request.context, tokens, earlier)
    self.requests.append(request)
    self.pending[future := Future()] = request, Sample(action, len(reply) <= request.budget)
    self.left[future] = len(tokens) - len(earlier)
    return future
