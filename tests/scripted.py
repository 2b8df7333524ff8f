"""This module has an inference engine without a model, for the tests of host logic."""

import random
from concurrent.futures import Future
from typing import NamedTuple

from agentrl_jax.core.records import Origin, Segment
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference.engine import Engine, Sample, Stop


class Request(NamedTuple):
  context: Segment
  budget: int
  seed: int
  stop: Stop
  sampling: Sampling
  top_logprobs: int
  ad_hoc: bool


def random_tokens(least, most=None):
  """This returns a script whose replies are `least` to `most` random ids of the test tokenizer."""
  return lambda context, rng: rng.choices(range(300), k=rng.randint(least, most or least))


def versions_of(action):
  return action.versions or (action.version,) * len(action.tokens)


class ScriptedEngine(Engine):
  """It replies with `script(context, rng)`, cut to the budget, and checks how it is called.

  Each step decodes until the first pending reply ends, so episodes go at different paces. It
  records every request in `requests`. A token's log-probability is -1 minus its version, and
  the likeliest tokens are itself and the next ids, each less likely by 1. A sequence has one page.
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

  @property
  def pages_in_use(self):
    return len(self.pending) + len(self.idle)

  def generate(
    self,
    context,
    stop,
    budget,
    seed,
    sampling,
    *,
    replaces=None,
    begun=None,
    top_logprobs=0,
    ad_hoc=False,
  ):
    if replaces or context.parent in self.idle:
      self.idle.remove(replaces or context.parent)
    return self._submit(Request(context, budget, seed, stop, sampling, top_logprobs, ad_hoc), begun)

  def step(self, waiting=0, *, max_tokens=None):
    steps = min(self.left.values())
    self.decoding_steps += (steps := min(steps, max_tokens or steps))
    for future, (_, sample) in list(self.pending.items()):
      self.left[future] -= steps
      if not self.left[future]:
        del self.pending[future], self.left[future]
        self.idle.add(sample.action)
        future.set_result(sample)

  def peek(self, request):
    whole = self.pending[request][1]
    action, count = whole.action, len(whole.action.tokens) - self.left[request]
    so_far = self._action(action.parent, action.tokens[:count], versions_of(action))
    return Sample(so_far, False, top_logprobs=whole.top_logprobs[:count])

  def cancel(self, request):
    sample = self.peek(request)
    del self.pending[request], self.left[request]
    request.cancel()
    return sample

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
    top = tuple(
      tuple((token + n, logprob - n) for n in range(request.top_logprobs))
      for token, logprob in zip(tokens, action.logprobs, strict=True)
      if request.top_logprobs
    )
    sample = Sample(action, len(reply) <= request.budget, top_logprobs=top)
    self.pending[future := Future()] = request, sample
    self.left[future] = len(tokens) - len(earlier)
    return future
