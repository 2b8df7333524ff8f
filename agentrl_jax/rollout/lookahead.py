"""This strategy grows a group as a tree, which branches where two tokens are likely (LATR)."""

import dataclasses
import math
from collections.abc import Sequence

from agentrl_jax.core.records import Source
from agentrl_jax.core.sampling import Sampling
from agentrl_jax.inference.engine import Sample
from agentrl_jax.rollout.context import RolloutContext
from agentrl_jax.rollout.requests import GroupRequest
from agentrl_jax.rollout.resampling import Wanted, sample_each
from agentrl_jax.rollout.runner import EpisodeRunner


@dataclasses.dataclass(eq=False)
class _Path:
  """A path is an episode of the tree, with the action that it would take next."""

  runner: EpisodeRunner
  sample: Sample
  checked: int = 0  # It has no branch left to try before this token.


@dataclasses.dataclass(eq=False)
class _Tree:
  """A tree holds one group's episodes, of which `size` may come from its branches."""

  request: GroupRequest
  size: int
  runners: list[EpisodeRunner]
  paths: list[_Path] = dataclasses.field(default_factory=list)  # These are of the current turn.

  @property
  def is_full(self) -> bool:
    """This says whether the tree has as many branches as its group needs."""
    return len(self.runners) >= self.size


@dataclasses.dataclass(frozen=True)
class Lookahead:
  """Each path takes its likeliest token, and a child takes the runner-up where that is close.

  A child stays only if it then differs from its parent. Once a tree is full, its paths are finished
  by sampling, and the rest of the group is sampled as usual.
  """

  until: float  # The tree's share of a group falls from 1 to 0 over this share of the run.
  least: float  # The runner-up's probability must be above this,
  gap: float  # and less than this below the likeliest token's.
  window: int  # A child and its parent are compared over so many tokens from the branch,
  distance: float  # and must have at least this edit distance for each.

  def __call__(
    self, context: RolloutContext, requests: Sequence[GroupRequest]
  ) -> list[list[EpisodeRunner]]:
    trees = []
    for request in requests:
      size = round(max(1 - request.progress / self.until, 0) * len(request.episodes))
      trees.append(_Tree(request, size, [context.open(request, 0)]))
    context.run([tree.runners[0] for tree in trees], turns=0)
    while growing := [t for t in trees if not t.is_full and not all(x.episode for x in t.runners)]:
      self._take_turn(context, growing)
    for tree in trees:
      indices = range(len(tree.runners), len(tree.request.episodes))
      tree.runners += [context.open(tree.request, index) for index in indices]
    context.run([runner for tree in trees for runner in tree.runners if not runner.episode])
    return [tree.runners for tree in trees]

  def branch_at(self, sample: Sample, start: int) -> int | None:
    """This returns the first position from `start` at which the runner-up is close enough."""
    for position, likeliest in enumerate(sample.top_logprobs[start:], start):
      first, second, *_ = [math.exp(logprob) for _, logprob in likeliest] + [0, 0]
      if second > self.least and first - second < self.gap:
        return position
    return None

  def differs(self, parent: Sequence[int], child: Sequence[int]) -> bool:
    """This compares the tokens from a branch on. If either ends within the window, it is true."""
    from rapidfuzz.distance import Levenshtein

    if min(len(parent), len(child)) < self.window:
      return True
    edits = Levenshtein.distance(parent[: self.window], child[: self.window])
    return edits / self.window >= self.distance

  def _take_turn(self, context: RolloutContext, trees: Sequence[_Tree]) -> None:
    """This branches each live path's next action, and then takes it or leaves it begun."""
    live = [(tree, runner) for tree in trees for runner in tree.runners if not runner.episode]
    samples = _greedy(context, [(runner, None) for _, runner in live])
    for tree in trees:
      tree.paths = []
    for (tree, runner), sample in zip(live, samples, strict=True):
      tree.paths.append(_Path(runner, sample))
    while branches := [found for tree in trees if (found := self._next_branch(tree))]:
      begun = [(path.runner, _runner_up(path.sample, at)) for _, path, at in branches]
      for (tree, parent, at), child in zip(branches, _greedy(context, begun), strict=True):
        parent.checked = at + 1
        if self.differs(parent.sample.action.tokens[at:], child.action.tokens[at:]):
          tree.runners.append(
            context.fork(parent.runner, (*tree.request.address, len(tree.runners)))
          )
          tree.runners[-1].source = Source.RUNNER_UP
          tree.paths.append(_Path(tree.runners[-1], child, at + 1))
    whole = []
    for tree in trees:
      length = max(path.checked for path in tree.paths) - 1 + self.window
      for path in (path for path in tree.paths if not path.runner.episode):
        sample = path.sample if context.sampling == Sampling() else _without_logprobs(path.sample)
        if tree.is_full and len(sample.action.tokens) > length:
          path.runner.begun = sample.first(length)
        else:
          whole.append((path.runner, sample))
    context.call_each(EpisodeRunner.step, whole)

  def _next_branch(self, tree: _Tree) -> tuple[_Tree, _Path, int] | None:
    """This finds the earliest branch that has not been tried, as a tree grown by token would."""
    places = ((path, self.branch_at(path.sample, path.checked)) for path in tree.paths)
    found = [(tree, path, at) for path, at in places if at is not None and not tree.is_full]
    return min(found, key=lambda each: each[2], default=None)


def _runner_up(sample: Sample, position: int) -> Sample:
  """This returns a sample's tokens up to a position, with the second likeliest one there."""
  begun, (token, logprob) = sample.first(position + 1), sample.top_logprobs[position][1]
  tokens, logprobs = (*begun.action.tokens[:-1], token), (*begun.action.logprobs[:-1], logprob)
  return begun._replace(action=dataclasses.replace(begun.action, tokens=tokens, logprobs=logprobs))


def _greedy(
  context: RolloutContext, starts: Sequence[tuple[EpisodeRunner, Sample | None]]
) -> list[Sample]:
  """This continues each runner's next action greedily, from any tokens that it has begun with."""
  stop = context.worker.stop_for(context.worker.spec.chat)
  wanted = [
    Wanted(x.builder.context, x.turn_stop(stop), x.turn_budget, x.turn_seed, begun)
    for x, begun in starts
  ]
  return sample_each(context, wanted, Sampling(0.0), top_logprobs=2)


def _without_logprobs(sample: Sample) -> Sample:
  """Greedy decoding reports raw probabilities, which are not those of the run's sampling."""
  action = sample.action
  return sample._replace(
    action=dataclasses.replace(action, logprobs=(math.nan,) * len(action.tokens))
  )
